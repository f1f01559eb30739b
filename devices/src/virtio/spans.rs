//! Pieces of guest memory that the host kernel reads or writes directly.

#![allow(unsafe_code)] // Vectored system calls on memory that no Rust reference may cover.

use std::ffi::c_int;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use guest_mm::{Access, Arena, Gpa};
use libc::iovec;
use smallvec::SmallVec;
use vm_memory::{GuestMemory, Permissions, VolatileSlice};

use super::{BadRequest, Request, Side};

/// Aligned as direct I/O needs.
#[repr(align(4096))]
struct Bounce([u8; 64 << 10]);

/// Bytes of one side of some requests, which stay plugged for as long as this lives (I5).
pub(crate) struct Spans<'s> {
    memory: Access<'s>,
    side: Side,
    vector: Vec<iovec>,
}

// SAFETY: the pointers are to guest memory, which belongs to no thread.
unsafe impl Send for Spans<'_> {}

impl<'s> Spans<'s> {
    pub(crate) fn new(arena: Arena<'s>, side: Side) -> Self {
        Self { memory: arena.access(), side, vector: Vec::new() }
    }

    pub(crate) fn of(arena: Arena<'s>, request: &Request, side: Side, bytes: Range<usize>) -> Result<Self, BadRequest> {
        let mut spans = Self::new(arena, side);
        spans.add(request, bytes).map(|()| spans)
    }

    /// Appends all of `bytes`, or none.
    pub(crate) fn add(&mut self, request: &Request, bytes: Range<usize>) -> Result<(), BadRequest> {
        self.add_all([(request, bytes)])
    }

    /// The same for several requests. Buffers that follow each other in memory, as Linux's for frames do, share one
    /// guard and one span.
    pub(crate) fn add_all<'r>(
        &mut self,
        parts: impl IntoIterator<Item = (&'r Request, Range<usize>)>,
    ) -> Result<(), BadRequest> {
        let mut runs = SmallVec::<[(Gpa, usize); 8]>::new();
        for (request, bytes) in parts {
            request.visit(self.side, bytes, |at, part| {
                match runs.last_mut() {
                    Some((start, len)) if start.get().checked_add(*len as u64) == Some(at.get()) => *len += part.len(),
                    _ => runs.push((at, part.len())),
                }
                true
            })?;
        }
        let (known, access) =
            (self.vector.len(), if self.fills_guest() { Permissions::Write } else { Permissions::Read });
        let span =
            |slice: VolatileSlice<'_>| iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() };
        let added = runs.into_iter().try_for_each(|(at, len)| {
            let slices = self.memory.get_slices(at.into(), len, access);
            let pushed =
                slices.and_then(|mut slices| slices.try_for_each(|slice| slice.map(|it| self.vector.push(span(it)))));
            pushed.map_err(|_| BadRequest::OutsideMemory(at))
        });
        added.inspect_err(|_| self.vector.truncate(known))
    }

    /// The guard that holds them, which can serve their neighbours too.
    pub(crate) fn memory(&self) -> &Access<'s> {
        &self.memory
    }

    pub(crate) fn fills_guest(&self) -> bool {
        self.side == Side::ToGuest
    }

    /// The kernel takes no more at once.
    pub(crate) fn vector(&self) -> &[iovec] {
        &self.vector[..self.vector.len().min(libc::UIO_MAXIOV as usize)]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.vector.is_empty()
    }

    /// Leaves out the first so many bytes.
    pub(crate) fn advance(&mut self, mut bytes: usize) {
        self.vector.retain_mut(|span| {
            let done = bytes.min(span.iov_len);
            (span.iov_base, span.iov_len, bytes) =
                (span.iov_base.wrapping_byte_add(done), span.iov_len - done, bytes - done);
            span.iov_len > 0
        });
    }

    /// Whether what the host has put here so far may be gone again. Some file systems pin the pages even of
    /// a plain read, and eviction does not see writes to those.
    pub(crate) fn may_have_lost_data(&self) -> bool {
        self.fills_guest() && self.memory.has_met_eviction()
    }

    /// Fills all of it from a file, without letting the host touch guest memory.
    #[cold]
    pub(crate) fn copy_from(&self, file: &File, mut offset: u64) -> io::Result<()> {
        assert!(self.fills_guest(), "these spans may be read-only");
        let Bounce(bounce) = &mut Bounce([0; _]);
        for span in &self.vector {
            for start in (0..span.iov_len).step_by(bounce.len()) {
                let len = bounce.len().min(span.iov_len - start);
                file.read_exact_at(&mut bounce[..len], offset)?;
                // SAFETY: it is part of a span, which `memory` keeps mapped, plugged and writable.
                unsafe { VolatileSlice::new(span.iov_base.cast::<u8>().add(start), len) }.copy_from(&bounce[..len]);
                offset += len as u64;
            }
        }
        Ok(())
    }

    /// One read from a stream into the guest, or one write out of it.
    pub(crate) fn transfer(&self, stream: BorrowedFd<'_>) -> io::Result<usize> {
        self.transfer_at(stream, -1, 0)
    }

    /// The same at a place in a file, with `RWF_` flags.
    pub(crate) fn transfer_at(&self, file: BorrowedFd<'_>, offset: i64, flags: c_int) -> io::Result<usize> {
        let (call, vector) = (if self.fills_guest() { libc::preadv2 } else { libc::pwritev2 }, self.vector());
        loop {
            // SAFETY: `memory` keeps every span mapped and plugged, and writable if it is to be
            // filled. No reference covers guest memory, so its contents may change at any time.
            let count = unsafe { call(file.as_raw_fd(), vector.as_ptr(), vector.len() as c_int, offset, flags) };
            match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}
