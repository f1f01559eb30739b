//! Mappings, which stand in for a heap.

use core::ffi::{CStr, c_char, c_void};
use core::ptr::null_mut;
use core::sync::atomic::AtomicU64;

use rustix::fs::OFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use super::{Result, open};

fn zeros(bytes: usize) -> Result<*mut c_void> {
    // SAFETY: the kernel chooses an address that is not in use.
    Ok(unsafe { mmap_anonymous(null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) }?)
}

/// A whole file, for good.
pub fn map_file(path: &CStr) -> Result<&'static [u8]> {
    let file = open(path, OFlags::RDONLY)?;
    let len = rustix::fs::fstat(&file)?.st_size as usize;
    // SAFETY: the mapping is new, read-only and never undone, and nobody changes the agent's own files.
    unsafe {
        let start = mmap(null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE, &file, 0)?;
        Ok(core::slice::from_raw_parts(start.cast(), len))
    }
}

/// So many zeros, for good. They take memory only once they are touched.
pub fn bytes(count: usize) -> Result<&'static mut [u8]> {
    // SAFETY: the mapping is new, zeroed, large enough and never undone.
    zeros(count).map(|start| unsafe { core::slice::from_raw_parts_mut(start.cast(), count) })
}

/// A list as `execve` takes it, for good.
pub fn pointers_to<'a, I: Iterator<Item = &'a CStr>>(strings: impl Fn() -> I) -> &'static mut [*const c_char] {
    let count = strings().count() + 1;
    let start = zeros(count * size_of::<usize>()).expect("there must be memory for a command");
    // SAFETY: as for `bytes`.
    let pointers = unsafe { core::slice::from_raw_parts_mut(start.cast(), count) };
    pointers.iter_mut().zip(strings()).for_each(|(pointer, string)| *pointer = string.as_ptr());
    pointers
}

/// Anonymous memory, which goes back to the kernel when this is dropped.
pub struct Words(&'static [AtomicU64]);

impl Words {
    pub fn new(bytes: usize) -> Result<Self> {
        let start = zeros(bytes)?;
        // SAFETY: the mapping is new and large enough, and `get` lends it out no longer than it lasts.
        Ok(Self(unsafe { core::slice::from_raw_parts(start.cast(), bytes / size_of::<AtomicU64>()) }))
    }

    pub fn get(&self) -> &[AtomicU64] {
        self.0
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and no loan of it is left.
        let _ = unsafe { munmap(self.0.as_ptr().cast_mut().cast(), size_of_val(self.0)) };
    }
}
