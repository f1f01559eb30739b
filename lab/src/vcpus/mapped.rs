//! Memory files, and the baseline in which the host kernel pages one in.

// Wraps mmap, munmap, madvise and mincore.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;

use guest_mm::ByteSize;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};
use vm_memory::VolatileSlice;

use crate::program::PAGE;

/// A memfd that reads as zeros.
pub(crate) fn memory_file(size: ByteSize) -> io::Result<File> {
    let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC)?);
    file.set_len(size.bytes()).map(|()| file)
}

/// A private mapping of a whole file, which must not shrink meanwhile.
pub(crate) struct Mapped {
    start: usize,
    len: usize,
}

impl Mapped {
    pub(crate) fn new(file: &File) -> io::Result<Self> {
        Self::with(file, ProtFlags::READ | ProtFlags::WRITE, MapFlags::NORESERVE)
    }

    /// For reading only, and with every page mapped.
    pub(crate) fn populated(file: &File) -> io::Result<Self> {
        Self::with(file, ProtFlags::READ, MapFlags::POPULATE)
    }

    fn with(file: &File, access: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        let len = file.metadata()?.len() as usize;
        // SAFETY: a new mapping at an address that the kernel picks affects no other memory.
        let start = unsafe { mmap(std::ptr::null_mut(), len, access, MapFlags::PRIVATE | flags, file, 0) }?;
        Ok(Self { start: start.expose_provenance(), len })
    }

    fn at(&self, offset: usize) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    pub(crate) fn page(&self, address: u64) -> &[AtomicU64; 512] {
        assert!(address < self.len as u64);
        // SAFETY: the page is mapped until `self` is dropped, and is only used as atomics.
        unsafe { &*self.at((address & !(PAGE - 1)) as usize).cast() }
    }

    /// All of it, for reading.
    pub(crate) fn volatile(&self) -> VolatileSlice<'_> {
        // SAFETY: it is mapped until `self` is dropped, and no plain reference covers it.
        unsafe { VolatileSlice::new(self.at(0).cast(), self.len) }
    }

    /// Has the host put the first `size` of it into swap.
    pub(crate) fn page_out(&self, size: ByteSize) -> io::Result<()> {
        // SAFETY: the range is part of the mapping, and the advice changes no content.
        Ok(unsafe { madvise(self.at(0), self.len.min(size.bytes() as usize), Advice::LinuxPageOut) }?)
    }

    /// How much of the file is in the page cache.
    pub(crate) fn cached(&self) -> io::Result<ByteSize> {
        let mut flags = vec![0u8; self.len.div_ceil(PAGE as usize)];
        // SAFETY: `flags` has a byte for each page of the mapping.
        if unsafe { libc::mincore(self.at(0), self.len, flags.as_mut_ptr()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(ByteSize::from_pages(flags.iter().filter(|&flag| flag & 1 == 1).count() as u64))
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: `with` mapped this, and every page that was handed out borrows `self`.
        let _ = unsafe { munmap(self.at(0), self.len) };
    }
}
