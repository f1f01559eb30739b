//! Where a pager's reads are done: on the pager while they are quick, and otherwise beside it.
//!
//! A short read of one part of a file goes to the pager's io_uring, which mostly spares the fault a switch of threads. The pager
//! fills the pages when it has ended. Any other read goes to a reader, as does one that the ring has failed.
//!
//! Guarantee: the pager holds the claims of the ring's reads, so it lets go of them before it waits for a lock (I10).

use std::os::fd::{AsFd, BorrowedFd};
use std::thread::Scope;

use super::readers::{Read, Readers};
use super::{Faults, Pager};
use crate::events::Event;
use crate::host::{AsyncReads, PAGE, Ring};
use crate::sync::Mutex;

/// A longer read is worth a thread, which also copies and decrypts it.
const LONGEST: usize = 18 * PAGE;

impl Faults {
    /// Makes a ring for each pager, where the host has io_uring. The pagers' own filters need not allow that.
    pub(crate) fn open_rings(&self) {
        let rings = || (0..self.backings.shards()).map_while(|_| Ring::new().ok()).collect();
        self.rings.get_or_init(|| Mutex::new(rings()));
    }
}

pub(super) struct Dispatcher<'s, 'e, 'f> {
    readers: &'s Readers<'f>,
    scope: &'s Scope<'s, 'e>,
    ring: Option<AsyncReads<Read<'f>>>,
}

impl<'s, 'e, 'f> Dispatcher<'s, 'e, 'f> {
    pub(super) fn new(readers: &'s Readers<'f>, scope: &'s Scope<'s, 'e>) -> Self {
        Self { readers, scope, ring: None }
    }

    pub(super) fn are_reads_slow(&self) -> bool {
        self.readers.are_reads_slow()
    }

    /// Sees to the reads that the pager's latest fault has left. Returns whether any goes on.
    pub(super) fn dispatch(&mut self, pager: &mut Pager<'f>) -> bool {
        let goes_on = pager.hands_over && !pager.reads.is_empty();
        while let Some(read) = pager.reads.pop_front() {
            if !pager.hands_over {
                self.readers.perform(pager, read);
            } else if let Some(read) = self.start(pager.faults, read) {
                self.readers.hand_over(self.scope, pager, read);
            }
        }
        goes_on
    }

    /// Returns a read that the ring does not take.
    fn start(&mut self, faults: &Faults, read: Read<'f>) -> Option<Read<'f>> {
        if self.ring.is_none() {
            self.ring = faults.rings.get().and_then(|rings| rings.lock().pop()).map(AsyncReads::new);
        }
        let Some(ring) = self.ring.as_mut().filter(|ring| ring.count() < self.readers.most()) else {
            return Some(read);
        };
        let Some(part) = read.file_part(faults).filter(|part| part.len <= LONGEST) else { return Some(read) };
        ring.start(part, read).map(|has_ended| self.readers.note(!has_ended)).err()
    }

    /// Fills the pages of the ring's reads that have ended. Returns whether there were any.
    pub(super) fn finish(&mut self, pager: &mut Pager<'f>) -> bool {
        let Some(ring) = &mut self.ring else { return false };
        let mut any = false;
        while let Some((read, buffer)) = ring.reap() {
            any = true;
            let Some(buffer) = buffer else {
                self.readers.hand_over(self.scope, pager, read);
                continue;
            };
            pager.faults.events.add(pager.arena, Event::AsyncRead, 1);
            let own = std::mem::replace(&mut pager.scratch, buffer);
            self.readers.complete(pager, read);
            ring.recycle(std::mem::replace(&mut pager.scratch, own), self.readers.most());
        }
        any
    }

    /// Has readers do the ring's reads anew, so that the pager holds no claim.
    pub(super) fn let_go(&mut self, pager: &mut Pager<'f>) {
        for read in self.ring.iter_mut().flat_map(AsyncReads::abandon) {
            self.readers.hand_over(self.scope, pager, read);
        }
    }

    /// Readable when there is something to [`Self::finish`].
    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.ring.as_ref().map(AsFd::as_fd)
    }

    pub(super) fn has_spare_buffers(&self) -> bool {
        self.ring.as_ref().is_some_and(AsyncReads::has_spare_buffers)
    }

    pub(super) fn free_spare_buffers(&mut self) {
        self.ring.iter_mut().for_each(AsyncReads::free_spare_buffers);
    }
}
