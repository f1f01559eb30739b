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

/// So many null pointers, for good.
pub fn pointers(count: usize) -> Result<&'static mut [*const c_char]> {
    let start = zeros(count * size_of::<usize>())?;
    // SAFETY: the mapping is new, zeroed, large enough and never undone.
    Ok(unsafe { core::slice::from_raw_parts_mut(start.cast(), count) })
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
