//! Threads that do a pager's slow reads, so that up to 32 of them overlap.
//!
//! A pager hands its reads over until several in a row have not slept, as with a cached file, and again after the first
//! that does. Readers start when there is work for them, and end when there is none.
//!
//! Lock order: nothing is taken under the queue's lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread::{Builder, Scope};
use std::time::Duration;

use super::fill::Fill;
use super::refault::Refault;
use super::{Faults, Pager};
use crate::events::Event;
use crate::host::{FilePart, sleeps_of_this_thread};
use crate::sync::{Condvar, Mutex};
use crate::{ArenaId, Error, Gfn};

/// For one pager.
const MAX_READERS: usize = 32;
/// The same near a limit, which their buffers are not charged to.
const FEW_READERS: usize = 4;
/// So many reads in a row that have not slept let the pager do the next itself.
const QUICK: u32 = 8;
/// A reader ends after this long without work.
const IDLE: Duration = Duration::from_millis(200);

/// Claimed pages whose bytes must be read.
#[must_use = "the pages stay claimed until they are filled"]
pub(super) enum Read<'f> {
    /// For the fault on this page.
    Fill(Gfn, Fill<'f>),
    Refault(Refault<'f>),
    /// For a stream that has yet to get there.
    Ahead(Refault<'f>),
}

#[derive(Default)]
struct Queue<'f> {
    reads: VecDeque<Read<'f>>,
    running: usize,
    waiting: usize,
    is_over: bool,
}

pub(super) struct Readers<'f> {
    faults: &'f Faults,
    arena: ArenaId,
    on_failure: &'f (dyn Fn(Error) + Sync),
    queue: Mutex<Queue<'f>>,
    work: Condvar,
    /// The latest reads that have not slept. Relaxed: any thread may do any read.
    quick: AtomicU32,
}

impl<'f> Readers<'f> {
    pub(super) fn new(faults: &'f Faults, arena: ArenaId, on_failure: &'f (dyn Fn(Error) + Sync)) -> Self {
        Self { faults, arena, on_failure, queue: Mutex::default(), work: Condvar::default(), quick: AtomicU32::new(0) }
    }

    pub(super) fn are_reads_slow(&self) -> bool {
        self.quick.load(Relaxed) < QUICK
    }

    pub(super) fn note(&self, has_slept: bool) {
        if has_slept {
            self.quick.store(0, Relaxed);
        } else if self.are_reads_slow() {
            self.quick.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn most(&self) -> usize {
        if self.faults.budget.is_far() { MAX_READERS } else { FEW_READERS }
    }

    /// Has a reader do it. Where the host refuses the first one its thread, `pager` does.
    pub(super) fn hand_over<'s>(&'s self, scope: &'s Scope<'s, '_>, pager: &mut Pager<'f>, read: Read<'f>) {
        let mut queue = self.queue.lock();
        if queue.reads.len() >= queue.waiting && queue.running < self.most() {
            let started = Builder::new().name("reader".into()).spawn_scoped(scope, || self.run());
            queue.running += usize::from(started.is_ok());
        }
        if queue.running == 0 {
            drop(queue);
            return self.perform(pager, read);
        }
        queue.reads.push_back(read);
        drop(queue);
        self.work.notify_one();
    }

    /// Does it on this thread.
    pub(super) fn perform(&self, pager: &mut Pager<'f>, read: Read<'f>) {
        let before = sleeps_of_this_thread();
        self.complete(pager, read);
        self.note(sleeps_of_this_thread() != before);
    }

    /// The same for a read that tells nothing of the disk.
    pub(super) fn complete(&self, pager: &mut Pager<'f>, read: Read<'f>) {
        let waiting = read.page();
        match (pager.read(read), waiting) {
            (Ok(()), _) => {}
            (Err(error), Some(page)) => pager.fail(page, error, self.on_failure),
            (Err(error), None) => (self.on_failure)(error),
        }
    }

    fn run(&self) {
        let mut pager = self.faults.pager(self.arena);
        loop {
            let mut queue = self.queue.lock();
            queue.waiting += 1;
            self.work.wait_while_for(&mut queue, |queue| queue.reads.is_empty() && !queue.is_over, IDLE);
            queue.waiting -= 1;
            let Some(read) = queue.reads.pop_front() else { return queue.running -= 1 };
            drop(queue);
            self.perform(&mut pager, read);
        }
    }

    /// They end once they have done what was handed over.
    pub(super) fn stop(&self) {
        self.queue.lock().is_over = true;
        self.work.notify_all();
    }
}

impl Read<'_> {
    /// What it reads, if that is one part of a file and may be fetched ahead.
    pub(super) fn file_part(&self, faults: &Faults) -> Option<FilePart> {
        match self {
            Self::Fill(_, fill) => fill.file_part(faults),
            Self::Refault(refault) | Self::Ahead(refault) => refault.file_part(),
        }
    }

    fn page(&self) -> Option<Gfn> {
        match self {
            Self::Fill(page, _) => Some(*page),
            Self::Refault(refault) => Some(refault.page),
            Self::Ahead(_) => None,
        }
    }
}

impl<'f> Pager<'f> {
    pub(super) fn read(&mut self, read: Read<'f>) -> Result<(), Error> {
        let waiting = read.page();
        let result = match read {
            Read::Fill(_, fill) => self.fill(fill),
            Read::Refault(refault) => {
                let (since, result) = (refault.since, self.refault(refault));
                self.faults.events.add_time(self.arena, Event::StallNanosecond, since);
                result
            }
            Read::Ahead(refault) => {
                // Only a long stream is worth the memory.
                self.scratch.make_huge();
                self.refault(refault)
            }
        };
        if let Err(Error::ColdStore(_)) = result {
            // A page that was only read ahead stays cold, and its own fault will try again.
            waiting.into_iter().for_each(|page| self.faults.budget.park_unserved(page));
            return Ok(());
        }
        result
    }
}
