//! The baselines in which the host kernel alone manages memory.

// Wraps mmap, munmap and madvise.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};

use guest_mm::ByteSize;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use vm_memory::{VolatileSlice, WriteVolatile};

use super::{VcpuSet, native, pool_size};
use crate::program::{Call, Cpu, PAGE, RAM, Span, Status};

/// Far from all that the kernel places by itself, so that unmapped holes stay free.
const POOL: u64 = 0x2000_0000_0000;

fn parts(span: Span) -> (*mut c_void, usize) {
    (std::ptr::with_exposed_provenance_mut(span.start as usize), (span.pages * PAGE) as usize)
}

/// Maps the span where it says, or anywhere if it starts at 0.
fn map(span: Span) -> io::Result<Span> {
    let ((at, len), access) = (parts(span), ProtFlags::READ | ProtFlags::WRITE);
    let place = if span.start == 0 { MapFlags::empty() } else { MapFlags::FIXED_NOREPLACE };
    // SAFETY: neither way replaces a mapping.
    let start = unsafe { mmap_anonymous(at, len, access, MapFlags::PRIVATE | MapFlags::NORESERVE | place) }?;
    Ok(Span { start: start.expose_provenance() as u64, ..span })
}

/// Anonymous memory on a 2 MiB boundary. Addresses count from its start.
pub(crate) struct Anonymous {
    mapped: Span,
    used: Span,
}

impl Anonymous {
    pub(crate) fn new(size: ByteSize, huge_pages: bool) -> io::Result<Self> {
        let mapped = map(Span::of(size.pages() + ByteSize::BLOCK.pages()))?;
        let used = Span { start: mapped.start.next_multiple_of(ByteSize::BLOCK.bytes()), pages: size.pages() };
        let (memory, (at, len)) = (Self { mapped, used }, parts(used));
        // SAFETY: the range is ours, and this advice changes no contents.
        let advised =
            unsafe { madvise(at, len, if huge_pages { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage }) };
        // A kernel without huge pages refuses both, and has small pages anyway.
        if huge_pages { Ok(advised.map(|()| memory)?) } else { Ok(memory) }
    }

    pub(crate) fn page(&self, address: u64) -> &[AtomicU64; 512] {
        assert!(address / PAGE < self.used.pages);
        // SAFETY: the page is mapped until `self` is dropped, and is only used as atomics.
        unsafe { &*parts(self.used.part(address / PAGE, 1)).0.cast() }
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        let (at, len) = parts(self.used);
        // SAFETY: the range is mapped and initialised until `self` is dropped, and this borrow excludes all others.
        unsafe { std::slice::from_raw_parts_mut(at.cast(), len) }
    }

    /// Where it lies in this process.
    pub(super) fn place(&self) -> Span {
        self.used
    }

    /// Writes all of it, touched or not.
    pub(crate) fn write_to(&self, mut file: &File) -> io::Result<()> {
        let (at, len) = parts(self.used);
        // SAFETY: the range is mapped until `self` is dropped, and no plain reference covers it.
        file.write_all_volatile(&unsafe { VolatileSlice::new(at.cast(), len) }).map_err(io::Error::other)
    }

    fn parts(&self, span: Span) -> (*mut c_void, usize) {
        assert!(span.start / PAGE + span.pages <= self.used.pages);
        parts(self.used.part(span.start / PAGE, span.pages))
    }

    pub(crate) fn discard(&self, span: Span) -> io::Result<()> {
        let (at, len) = self.parts(span);
        // SAFETY: the range is ours, and atomics allow for it changing.
        Ok(unsafe { madvise(at, len, Advice::LinuxDontNeed) }?)
    }

    /// The same for up to 1,024 spans, in one system call.
    pub(crate) fn discard_all(&self, spans: &[Span]) -> io::Result<()> {
        static PROCESS: LazyLock<rustix::io::Result<OwnedFd>> =
            LazyLock::new(|| pidfd_open(getpid(), PidfdFlags::empty()));
        let process = PROCESS.as_ref().map_err(|&errno| errno)?.as_raw_fd();
        let parts = spans.iter().map(|&span| self.parts(span));
        let vector = Vec::from_iter(parts.map(|(iov_base, iov_len)| libc::iovec { iov_base, iov_len }));
        // SAFETY: `vector` is as long as stated, and each entry is as in `discard`.
        let done = unsafe {
            libc::syscall(libc::SYS_process_madvise, process, vector.as_ptr(), vector.len(), libc::MADV_DONTNEED, 0)
        };
        let is_whole = usize::try_from(done) == Ok(vector.iter().map(|part| part.iov_len).sum());
        if is_whole { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Splits the huge page at `address`.
    pub(crate) fn split(&self, address: u64) -> io::Result<()> {
        let (at, len) = self.parts(Span { start: address, pages: 1 });
        // SAFETY: the range is ours, and this advice changes no contents.
        Ok(unsafe { madvise(at, len, Advice::LinuxCold) }?)
    }
}

impl Drop for Anonymous {
    fn drop(&mut self) {
        let (at, len) = parts(self.mapped);
        // SAFETY: `new` mapped this, and every page that was handed out borrows `self`.
        let _ = unsafe { munmap(at, len) };
    }
}

/// A thread of an ordinary process, as in the papers' runs on Linux. It is sound only under the
/// scripts, which free and touch nothing but what they have mapped, so it never leaves this crate.
struct Thread {
    ram: Arc<Anonymous>,
    number: u64,
    pool: Span,
    /// Whether it asks for them, which a host may refuse.
    huge_pages: bool,
}

impl Cpu for Thread {
    fn number(&self) -> u64 {
        self.number
    }

    fn call(&mut self, call: Call, span: Span) -> Result<Span, Status> {
        let on = |span, advice| {
            let (at, len) = parts(span);
            // SAFETY: the script has mapped the span, and holds no reference into it.
            Ok(unsafe { if let Some(advice) = advice { madvise(at, len, advice) } else { munmap(at, len) } }?)
        };
        let done = match call {
            Call::Pool => Ok(self.pool),
            Call::Alloc | Call::Map if self.huge_pages => {
                map(span).inspect(|&span| _ = on(span, Some(Advice::LinuxHugepage)))
            }
            Call::Alloc | Call::Map => map(span),
            Call::Free => on(span, None).map(|()| span),
            Call::Inflate => {
                let discard = |page| on(span.part(page, 1), Some(Advice::LinuxDontNeed));
                (0..span.pages).step_by(2).try_for_each(discard).map(|()| span)
            }
            Call::Deflate => Ok(span),
            Call::Protect | Call::Unprotect => return Err(Status::UNSUPPORTED),
        };
        done.map_err(|error| if error.kind() == io::ErrorKind::OutOfMemory { Status::NO_ROOM } else { Status::FAILED })
    }

    fn page(&self, address: u64) -> &[AtomicU64; 512] {
        if address < RAM {
            return self.ram.page(address);
        }
        // SAFETY: the script has mapped the page, and uses it only as atomics.
        unsafe { &*parts(Span { start: address, pages: 1 }).0.cast() }
    }

    fn relax(&self) {
        std::thread::yield_now();
    }
}

/// One at a time, since the pool has a fixed place.
pub(crate) fn vcpu_set(vcpus: usize, huge_pages: bool) -> anyhow::Result<VcpuSet> {
    let ram = Arc::new(Anonymous::new(ByteSize::new(RAM), false)?);
    let pool = Span { start: POOL, pages: pool_size(vcpus).pages() };
    let unbound = (0..vcpus as u64)
        .map(|number| native::vcpu_to_bind(Thread { ram: ram.clone(), number, pool, huge_pages }))
        .collect();
    Ok(VcpuSet { unbound, space: None, kvm_counts: None })
}
