//! Private host memory, and the system calls that act on it.

// Wraps mmap, mremap, madvise, mprotect, mbind, mincore, pread and pwrite.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use vm_memory::VolatileSlice;

use super::HostNode;
use crate::ByteSize;

pub(crate) const PAGE: usize = ByteSize::PAGE.bytes() as usize;
pub(crate) const BLOCK: usize = ByteSize::BLOCK.bytes() as usize;
const HUGETLB: libc::c_int = libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;

/// Memory that starts on a 2 MiB boundary, reserves no swap, and is left out of
/// forks and core dumps. No Rust reference ever covers it.
#[derive(Debug)]
pub(crate) struct Mapping {
    reserved: usize,
    len: usize,
}

/// Succeeds if the hugetlb pool could set a page aside, which it is given back at once.
pub(super) fn probe_hugetlb_pool() -> io::Result<()> {
    // The block that every mapping has to spare is the one that is reserved.
    Mapping::inaccessible(0, HUGETLB).map(drop)
}

impl Mapping {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        Self::accessible(len, 0)
    }

    /// Addresses alone, which cannot be touched yet.
    pub(crate) fn closed(len: usize) -> io::Result<Self> {
        Self::inaccessible(len, libc::MAP_NORESERVE)
    }

    /// A block to copy zeros from. Every page of it is the host's shared zero page, so it takes no memory.
    pub(crate) fn zeros() -> io::Result<Self> {
        let zeros = Self::new(BLOCK)?;
        zeros.all().protect(Protection::Read)?;
        // Both only save time and memory, and older hosts lack them.
        let _ = zeros.all().advise(Advice::SmallPages);
        let _ = zeros.all().advise(Advice::PopulateRead);
        Ok(zeros)
    }

    /// Whole blocks, each of which takes a page from the hugetlb pool when it is touched.
    pub(crate) fn hugetlb(len: usize) -> io::Result<Self> {
        Self::accessible(len, HUGETLB)
    }

    fn inaccessible(len: usize, flags: libc::c_int) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags;
        // SAFETY: a new mapping at an address that the kernel picks affects no other memory.
        let reserved = unsafe { libc::mmap(std::ptr::null_mut(), len + BLOCK, libc::PROT_NONE, flags, -1, 0) };
        if reserved == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { reserved: reserved.expose_provenance(), len })
    }

    /// A copy-on-write view of `file` from `offset` on.
    pub(crate) fn of_file(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        let mapping = Self::inaccessible(len, libc::MAP_NORESERVE)?;
        mapping.all().map_file(file, offset).map(|()| mapping)
    }

    /// All of `file`, for writing to it.
    pub(crate) fn shared(file: &File, len: usize) -> io::Result<Self> {
        let mapping = Self::inaccessible(len, libc::MAP_NORESERVE)?;
        mapping.all().share_file(file, Protection::ReadWrite).map(|()| mapping)
    }

    fn accessible(len: usize, flags: libc::c_int) -> io::Result<Self> {
        let mapping = Self::inaccessible(len, libc::MAP_NORESERVE | flags)?;
        mapping.all().protect(Protection::ReadWrite)?;
        mapping.all().keep_private().map(|()| mapping)
    }

    pub(crate) fn all(&self) -> Span<'_> {
        let address = self.reserved.next_multiple_of(BLOCK);
        Span { address, len: self.len, _mapping: std::marker::PhantomData }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `inaccessible` mapped, and every `Span` borrows `self`.
        unsafe { libc::munmap(self.reserved as *mut _, self.len + BLOCK) };
    }
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Advice {
    DontNeed = libc::MADV_DONTNEED,
    /// Of a shared mapping: frees the file's pages, in every process that maps them.
    Remove = libc::MADV_REMOVE,
    DontFork = libc::MADV_DONTFORK,
    WipeOnFork = libc::MADV_WIPEONFORK,
    DontDump = libc::MADV_DONTDUMP,
    HugePages = libc::MADV_HUGEPAGE,
    SmallPages = libc::MADV_NOHUGEPAGE,
    /// On part of a huge page, splits it at once.
    Cold = libc::MADV_COLD,
    /// What khugepaged does, at once.
    Collapse = linux_raw_sys::general::MADV_COLLAPSE as i32,
    PopulateRead = libc::MADV_POPULATE_READ,
    PopulateWrite = libc::MADV_POPULATE_WRITE,
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Protection {
    None = libc::PROT_NONE,
    Read = libc::PROT_READ,
    ReadWrite = libc::PROT_READ | libc::PROT_WRITE,
}

/// A part of a live [`Mapping`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span<'m> {
    address: usize,
    len: usize,
    _mapping: std::marker::PhantomData<&'m Mapping>,
}

/// Memory that the kernel may only read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes<'b> {
    pub(super) address: usize,
    pub(super) len: usize,
    _memory: std::marker::PhantomData<&'b [u8]>,
}

impl<'b> From<&'b [u8]> for Bytes<'b> {
    fn from(bytes: &'b [u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len(), _memory: std::marker::PhantomData }
    }
}

impl<'b> From<Span<'b>> for Bytes<'b> {
    fn from(span: Span<'b>) -> Self {
        Self { address: span.address, len: span.len, _memory: std::marker::PhantomData }
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl<'m> Span<'m> {
    pub(crate) fn address(self) -> usize {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "outside the mapping");
        Self { address: self.address + offset, len, ..self }
    }

    pub(crate) fn after(self, offset: usize) -> Self {
        self.part(offset, self.len - offset)
    }

    pub(crate) fn volatile(self) -> VolatileSlice<'m> {
        // SAFETY: the span is mapped for 'm, and all access to it is volatile or the kernel's.
        unsafe { VolatileSlice::new(self.as_ptr(), self.len) }
    }

    pub(crate) fn advise(self, advice: Advice) -> io::Result<()> {
        // SAFETY: the span lies in a mapping of ours that no reference covers, so its contents
        // may change or vanish at any time.
        check(unsafe { libc::madvise(self.as_ptr().cast(), self.len, advice as i32) })
    }

    pub(crate) fn protect(self, protection: Protection) -> io::Result<()> {
        // SAFETY: as in `advise`. An access that the protection forbids raises a signal.
        check(unsafe { libc::mprotect(self.as_ptr().cast(), self.len, protection as i32) })
    }

    /// Has the host take the span's further pages from `node` alone.
    pub(crate) fn bind(self, HostNode(node): HostNode) -> io::Result<()> {
        let mut nodes = vec![0u64; usize::from(node) / 64 + 1];
        nodes[usize::from(node) / 64] = 1 << (node % 64);
        // Linux reads one bit less than it is told.
        let (mode, bits) = (libc::MPOL_BIND as usize, nodes.len() * 64 + 1);
        // SAFETY: `nodes` has that many bits, and a policy changes no contents.
        check(
            unsafe { libc::syscall(libc::SYS_mbind, self.as_ptr(), self.len, mode, nodes.as_ptr(), bits, 0usize) } as _
        )
    }

    fn keep_private(self) -> io::Result<()> {
        self.advise(Advice::DontFork).and_then(|()| self.advise(Advice::DontDump))
    }

    /// Makes the span a copy-on-write view of `file` from `offset` on, whatever it held.
    pub(crate) fn map_file(self, file: &File, offset: u64) -> io::Result<()> {
        self.map(file, offset, libc::MAP_PRIVATE, Protection::ReadWrite)
    }

    /// The same, and it cannot be touched yet.
    pub(crate) fn map_file_closed(self, file: &File, offset: u64) -> io::Result<()> {
        self.map(file, offset, libc::MAP_PRIVATE, Protection::None)
    }

    /// Makes it the start of `file` itself.
    pub(crate) fn share_file(self, file: &File, protection: Protection) -> io::Result<()> {
        self.map(file, 0, libc::MAP_SHARED, protection)
    }

    /// Makes it anonymous memory that cannot be touched yet, whatever it held.
    pub(crate) fn map_closed(self) -> io::Result<()> {
        let (at, flags) = (self.as_ptr().cast(), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: as in `protect`. The range stays mapped, and ours.
        if unsafe { libc::mmap(at, self.len, libc::PROT_NONE, flags | libc::MAP_FIXED, -1, 0) } != at {
            return Err(io::Error::last_os_error());
        }
        self.keep_private()
    }

    /// Moves its pages to a new mapping, and leaves it as if it had never been touched. For a file's, that takes Linux 5.13.
    pub(crate) fn set_aside(self) -> io::Result<Mapping> {
        let aside = Mapping::inaccessible(self.len, libc::MAP_NORESERVE)?;
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
        let to = aside.all().as_ptr().cast::<libc::c_void>();
        // SAFETY: as in `advise`, for both ranges, which stay mapped and ours.
        if unsafe { libc::mremap(self.as_ptr().cast(), self.len, self.len, flags, to) } != to {
            return Err(io::Error::last_os_error());
        }
        Ok(aside)
    }

    fn map(self, file: &File, offset: u64, sharing: libc::c_int, protection: Protection) -> io::Result<()> {
        let (at, protection) = (self.as_ptr().cast(), protection as i32);
        let flags = sharing | libc::MAP_NORESERVE | libc::MAP_FIXED;
        // SAFETY: as in `advise`. The range stays mapped, and ours.
        if unsafe { libc::mmap(at, self.len, protection, flags, file.as_raw_fd(), offset as libc::off_t) } != at {
            return Err(io::Error::last_os_error());
        }
        self.keep_private()
    }

    /// Fills the span from `file`.
    pub(crate) fn read_from(mut self, file: &File, mut offset: u64) -> io::Result<()> {
        while self.len > 0 {
            // SAFETY: as in `advise`.
            let read = unsafe { libc::pread(file.as_raw_fd(), self.as_ptr().cast(), self.len, offset as libc::off_t) };
            match usize::try_from(read).map_err(|_| io::Error::last_os_error())? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                read => (self, offset) = (self.after(read), offset + read as u64),
            }
        }
        Ok(())
    }

    /// Writes all of the span to `file`.
    pub(crate) fn write_to(mut self, file: &File, mut offset: u64) -> io::Result<()> {
        while self.len > 0 {
            // SAFETY: the span is mapped, and the kernel only reads it.
            let done = unsafe { libc::pwrite(file.as_raw_fd(), self.as_ptr().cast(), self.len, offset as libc::off_t) };
            match usize::try_from(done).map_err(|_| io::Error::last_os_error())? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                done => (self, offset) = (self.after(done), offset + done as u64),
            }
        }
        Ok(())
    }

    /// Calls `found` with the index of each page that the host has in memory.
    pub(crate) fn for_each_in_core(self, mut found: impl FnMut(usize)) -> io::Result<()> {
        let mut flags = [0u8; 8192];
        for first in (0..self.len / PAGE).step_by(flags.len()) {
            let count = flags.len().min(self.len / PAGE - first);
            let part = self.part(first * PAGE, count * PAGE);
            // SAFETY: `flags` has a byte for each page of `part`, which is mapped.
            check(unsafe { libc::mincore(part.as_ptr().cast(), part.len, flags.as_mut_ptr()) })?;
            (0..count).filter(|&page| flags[page] & 1 == 1).for_each(|page| found(first + page));
        }
        Ok(())
    }

    pub(crate) fn pages_in_core(self) -> io::Result<u64> {
        let mut count = 0;
        self.for_each_in_core(|_| count += 1)?;
        Ok(count)
    }
}

/// Discards spans with one system call per 1,024. `process` is a pidfd of this process.
pub(crate) fn discard_vectored(process: BorrowedFd<'_>, spans: &[Span<'_>]) -> io::Result<()> {
    for batch in spans.chunks(libc::UIO_MAXIOV as usize) {
        let iovec = |span: &Span<'_>| libc::iovec { iov_base: span.as_ptr().cast(), iov_len: span.len };
        let vector: Vec<_> = batch.iter().map(iovec).collect();
        let (fd, advice) = (process.as_raw_fd(), Advice::DontNeed as i32);
        // SAFETY: `vector` is as long as stated, and each entry is as in `Span::advise`.
        let done = unsafe { libc::syscall(libc::SYS_process_madvise, fd, vector.as_ptr(), vector.len(), advice, 0) };
        // The call stops short at 2 GiB, or at an error that a plain call will then name.
        let mut done = usize::try_from(done).map_err(|_| io::Error::last_os_error())?;
        for span in batch {
            let skipped = done.min(span.len);
            done -= skipped;
            if skipped < span.len {
                span.after(skipped).advise(Advice::DontNeed)?;
            }
        }
    }
    Ok(())
}
