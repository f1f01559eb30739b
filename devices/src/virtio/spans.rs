//! Pieces of guest memory that the host kernel reads or writes directly.

#![allow(unsafe_code)] // Vectored system calls on memory that no Rust reference may cover.

use std::ffi::{c_int, c_long};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use bellows_layers::{Destination, Origin};
use guest_mm::{Access, Arena, Gpa};
use libc::iovec;
use smallvec::SmallVec;
use vm_memory::{GuestMemory, Permissions, VolatileSlice};

use super::{BadRequest, Request, Side};

/// Aligned as direct I/O needs.
#[repr(align(4096))]
struct Bounce([u8; 64 << 10]);

fn span(slice: VolatileSlice<'_>) -> iovec {
    iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() }
}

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

    /// Leaves out the first so many bytes.
    pub(crate) fn advance(&mut self, mut bytes: usize) {
        self.vector.retain_mut(|span| {
            let done = bytes.min(span.iov_len);
            (span.iov_base, span.iov_len, bytes) =
                (span.iov_base.wrapping_byte_add(done), span.iov_len - done, bytes - done);
            span.iov_len > 0
        });
    }

    /// The first `len` bytes, in parts of at most `most`.
    fn front(&self, mut len: usize, most: usize) -> impl Iterator<Item = VolatileSlice<'_>> {
        let parts = self.vector.iter().flat_map(move |span| {
            let part = move |start| (span.iov_base.cast::<u8>().wrapping_add(start), most.min(span.iov_len - start));
            (0..span.iov_len).step_by(most).map(part)
        });
        parts.map_while(move |(start, part)| {
            let part = part.min(len);
            len -= part;
            // SAFETY: it is part of a span, which `memory` keeps mapped and plugged, and writable if it is to be filled.
            (part > 0).then(|| unsafe { VolatileSlice::new(start, part) })
        })
    }

    /// Fills the first bytes from a file, without letting the host touch guest memory.
    #[cold]
    fn copy_from(&self, file: &File, bytes: Range<u64>) -> io::Result<()> {
        let (Bounce(bounce), mut offset) = (&mut Bounce([0; _]), bytes.start);
        for part in self.front((bytes.end - bytes.start) as usize, bounce.len()) {
            file.read_exact_at(&mut bounce[..part.len()], offset)?;
            part.copy_from(&bounce[..part.len()]);
            offset += part.len() as u64;
        }
        Ok(())
    }

    /// Moves these `bytes` of a file to or from its front, and leaves that out. The host has `moved` so many already.
    /// `flags` are `RWF_` flags.
    pub(crate) fn exchange(
        &mut self,
        file: &File,
        mut bytes: Range<u64>,
        mut moved: usize,
        flags: c_int,
    ) -> io::Result<()> {
        loop {
            let left = (bytes.end - bytes.start) as usize;
            // Some file systems pin the pages even of a plain read, and eviction does not see writes to those.
            if self.fills_guest() && self.memory.has_met_eviction() {
                return self.copy_from(file, bytes).map(|()| self.advance(left));
            }
            self.advance(moved);
            bytes.start += moved as u64;
            if bytes.is_empty() {
                return Ok(());
            }
            let front = self.front(left - moved, usize::MAX).take(libc::UIO_MAXIOV as usize).map(span);
            moved = self.call(file.as_fd(), &SmallVec::<[iovec; 8]>::from_iter(front), bytes.start as i64, flags)?;
            if moved == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file has become shorter"));
            }
        }
    }

    /// One read from a stream into the guest, or one write out of it.
    pub(crate) fn transfer(&self, stream: BorrowedFd<'_>) -> io::Result<usize> {
        self.call(stream, self.vector(), -1, 0)
    }

    /// `vector` has only its own bytes.
    fn call(&self, file: BorrowedFd<'_>, vector: &[iovec], offset: i64, flags: c_int) -> io::Result<usize> {
        let (file, count) = (c_long::from(file.as_raw_fd()), vector.len());
        // The C library's wrappers and a vector of one each cost a read of a layered disk 1%, since that takes many calls.
        let (call, buffer, count) = match vector {
            [only] if self.fills_guest() && offset >= 0 && flags == 0 => {
                (libc::SYS_pread64, only.iov_base.cast_const(), only.iov_len)
            }
            _ if self.fills_guest() => (libc::SYS_preadv2, vector.as_ptr().cast(), count),
            _ => (libc::SYS_pwritev2, vector.as_ptr().cast(), count),
        };
        loop {
            // SAFETY: `memory` keeps every span mapped and plugged, and writable if it is to be
            // filled. No reference covers guest memory, so its contents may change at any time.
            let count = unsafe { libc::syscall(call, file, buffer, count, offset, 0 as c_long, c_long::from(flags)) };
            match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

impl Destination for Spans<'_> {
    fn read_from(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()> {
        assert!(self.fills_guest(), "these spans may be read-only");
        self.exchange(file, offset..offset + len as u64, 0, 0)
    }

    fn fill_zeros(&mut self, len: usize) {
        const ZEROS: &[u8] = &[0; 4096];
        assert!(self.fills_guest(), "these spans may be read-only");
        if len > 0 {
            self.front(len, ZEROS.len()).for_each(|part| part.copy_from(ZEROS));
            self.advance(len);
        }
    }
}

impl Origin for Spans<'_> {
    fn write_to(&mut self, file: &File, offset: u64, len: usize) -> io::Result<()> {
        assert!(!self.fills_guest(), "these spans are to be filled");
        self.exchange(file, offset..offset + len as u64, 0, 0)
    }

    fn copy_to(&mut self, into: &mut [u8]) {
        let copied = self.front(into.len(), usize::MAX).fold(0, |done, part| done + part.copy_to(&mut into[done..]));
        self.advance(copied);
    }
}
