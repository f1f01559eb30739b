//! Reads in flight, through io_uring.

// The kernel writes to a buffer after the call has returned.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::register::Restriction;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::buffer::{FilePart, IoBuffer};

/// The most reads that are in flight.
const DEPTH: usize = 32;

/// Whether io_uring reads `file` by itself. It gives any other file to threads of the kernel's, even for cached bytes.
pub(crate) fn reads_async(file: &File) -> bool {
    const PAST_ITS_END: u64 = 1 << 62;
    let read = preadv2(file, &mut [IoSliceMut::new(&mut [0])], PAST_ITS_END, ReadWriteFlags::NOWAIT);
    read != Err(Errno::OPNOTSUPP)
}

/// A ring that can only read. A thread that may not make one can still use it.
pub(crate) struct Ring(IoUring);

impl Ring {
    pub(crate) fn new() -> io::Result<Self> {
        let ring: IoUring = IoUring::builder().setup_r_disabled().build(DEPTH as u32)?;
        // seccomp does not see what a ring does.
        ring.submitter().register_restrictions(&mut [Restriction::sqe_op(opcode::Read::CODE)])?;
        ring.submitter().register_enable_rings().map(|()| Self(ring))
    }
}

struct Flight<T> {
    /// `None` once it has been abandoned.
    tag: Option<T>,
    part: FilePart,
    buffer: IoBuffer,
}

/// One thread's reads, each with a tag. It is readable once one has ended.
pub(crate) struct AsyncReads<T> {
    ring: IoUring,
    /// By the number that the kernel returns. A buffer stays here until the kernel is done with it.
    flying: [Option<Flight<T>>; DEPTH],
    /// The buffer is there if all of the part was read.
    ended: VecDeque<(T, Option<IoBuffer>)>,
    spare: Vec<IoBuffer>,
    /// The host has refused a submission. That still lies in the ring, which must therefore never be entered again.
    is_refused: bool,
}

impl<T> AsyncReads<T> {
    pub(crate) fn new(Ring(ring): Ring) -> Self {
        Self { ring, flying: [const { None }; DEPTH], ended: VecDeque::new(), spare: Vec::new(), is_refused: false }
    }

    /// The reads that have a buffer.
    pub(crate) fn count(&self) -> usize {
        self.flying.iter().flatten().count() + self.ended.len()
    }

    /// Begins to read `part`, and says whether that has ended already. It returns the tag if the ring cannot take it.
    pub(crate) fn start(&mut self, part: FilePart, tag: T) -> Result<bool, T> {
        let Some(slot) = self.flying.iter().position(Option::is_none).filter(|_| !self.is_refused) else {
            return Err(tag);
        };
        let mut buffer = self.spare.pop().unwrap_or_default();
        let Ok(bytes) = buffer.get(part.len) else { return Err(tag) };
        let read = opcode::Read::new(Fd(part.file.as_raw_fd()), bytes.as_mut_ptr(), bytes.len() as u32);
        // SAFETY: the bytes are a mapping of the buffer's own, which stays in `flying` with the file until the read's
        // completion, and `drop` waits for that. If the kernel does not take the entry now, it never sees it.
        unsafe { self.ring.submission().push(&read.offset(part.offset).build().user_data(slot as u64)) }
            .expect("the ring has a place for each slot");
        let _ = self.ring.submit();
        self.is_refused = !self.ring.submission().is_empty();
        if self.is_refused {
            return Err(tag);
        }
        self.flying[slot] = Some(Flight { tag: Some(tag), part, buffer });
        self.collect();
        Ok(self.flying[slot].is_none())
    }

    fn collect(&mut self) {
        for entry in self.ring.completion() {
            let flight = self.flying[entry.user_data() as usize].take().expect("each entry ends once");
            let Flight { tag, part, mut buffer } = flight;
            let is_whole = usize::try_from(entry.result()) == Ok(part.len);
            buffer.set_fetched(is_whole.then_some(part));
            self.ended.extend(tag.map(|tag| (tag, is_whole.then_some(buffer))));
        }
    }

    /// A read that has ended, with the buffer that has fetched its part, unless it has failed.
    pub(crate) fn reap(&mut self) -> Option<(T, Option<IoBuffer>)> {
        self.collect();
        self.ended.pop_front()
    }

    /// Keeps a buffer for a later read, as long as the ring then has no more than `most`.
    pub(crate) fn recycle(&mut self, mut buffer: IoBuffer, most: usize) {
        buffer.set_fetched(None);
        self.spare.push(buffer);
        self.spare.truncate(most.saturating_sub(self.count()));
    }

    pub(crate) fn has_spare_buffers(&self) -> bool {
        !self.spare.is_empty()
    }

    pub(crate) fn free_spare_buffers(&mut self) {
        self.spare = Vec::new();
    }

    /// Returns every tag at once. What their reads bring is thrown away.
    pub(crate) fn abandon(&mut self) -> Vec<T> {
        let flying = self.flying.iter_mut().flatten().filter_map(|flight| flight.tag.take());
        self.ended.drain(..).map(|(tag, _)| tag).chain(flying).collect()
    }
}

impl<T> AsFd for AsyncReads<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

impl<T> Drop for AsyncReads<T> {
    fn drop(&mut self) {
        while self.flying.iter().any(Option::is_some) {
            let _ = poll(&mut [PollFd::new(&self.ring, PollFlags::IN)], None);
            self.collect();
        }
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::sync::Arc;

    use super::*;

    /// Reads of three bytes that end only once the test has written them.
    fn pipe() -> (AsyncReads<usize>, FilePart, io::PipeWriter) {
        let (reader, writer) = io::pipe().unwrap();
        let part = FilePart { file: Arc::new(OwnedFd::from(reader).into()), offset: 0, len: 3 };
        (AsyncReads::new(Ring::new().expect("this test needs io_uring")), part, writer)
    }

    fn next(reads: &mut AsyncReads<usize>) -> Option<(usize, Option<IoBuffer>)> {
        let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&*reads, PollFlags::IN)], None));
        reads.reap()
    }

    #[test]
    fn a_read_gives_its_bytes_once_and_only_for_its_own_part() {
        let (mut reads, part, mut writer) = pipe();
        assert_eq!(reads.start(part.clone(), 7), Ok(false));
        assert!(reads.reap().is_none());
        writer.write_all(b"onetwosix").unwrap();
        let Some((7, Some(mut buffer))) = next(&mut reads) else { panic!("the read has failed") };
        assert!(buffer.take_fetched(&part) && !buffer.take_fetched(&part));
        assert_eq!(buffer.get(3).unwrap(), b"one");

        let file = part.file.try_clone().unwrap().into();
        for other in [FilePart { file, ..part.clone() }, FilePart { offset: 3, ..part.clone() }] {
            assert_eq!(reads.start(part.clone(), 8), Ok(true));
            assert!(!reads.reap().unwrap().1.unwrap().take_fetched(&other));
        }
    }

    #[test]
    fn a_short_read_gives_no_bytes() {
        let (mut reads, part, mut writer) = pipe();
        writer.write_all(b"on").unwrap();
        assert_eq!(reads.start(part, 7), Ok(true));
        assert!(matches!(reads.reap(), Some((7, None))));
    }

    #[test]
    fn a_full_ring_refuses_and_an_abandoned_read_keeps_its_place_until_it_ends() {
        let (mut reads, part, writer) = pipe();
        (0..DEPTH).for_each(|tag| assert_eq!(reads.start(part.clone(), tag), Ok(false)));
        assert_eq!(reads.abandon(), Vec::from_iter(0..DEPTH));
        assert_eq!(reads.start(part, DEPTH), Err(DEPTH));
        drop(writer);
        while reads.count() > 0 {
            assert!(next(&mut reads).is_none());
        }
    }
}
