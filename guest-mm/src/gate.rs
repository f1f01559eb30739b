//! Keeps devices and changes of the map apart.
//!
//! A device *holds* the ranges that it touches, and a cursor *closes* the range that it may change.
//! Holds share pages with each other, and so do closures; a hold and a closure never do.
//!
//! Lock order: a closure comes before the two-level lock. So whoever waits for a device holds
//! nothing that the device's page faults need (I10). Nor does it hold any part of the closure, so
//! a device can always get the next range that it needs to finish.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::addr::overlapping;
use crate::sync::{CachePadded, Condvar, Mutex};
use crate::{Error, PageRange};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Hold,
    Closure,
}

#[derive(Default)]
struct Section {
    entries: Mutex<Vec<(Side, PageRange)>>,
    left: Condvar,
}

pub(crate) struct Gate {
    bounds: Box<[PageRange]>,
    sections: Box<[CachePadded<Section>]>,
    /// How often pages have been evicted from under a hold. SeqCst: whoever misses a rise has had the
    /// transfer's bytes in memory before the eviction copies them.
    clashes: AtomicU64,
}

impl Gate {
    pub(crate) fn new(sections: &[PageRange]) -> Self {
        let (bounds, clashes) = (sections.into(), AtomicU64::new(0));
        Self { bounds, sections: sections.iter().map(|_| Default::default()).collect(), clashes }
    }

    /// Call it between protecting `range` and copying it. An eviction waits for no device, whose own faults
    /// may be waiting for the room.
    pub(crate) fn note_eviction(&self, range: PageRange) {
        let clashes = |&(side, at): &(Side, PageRange)| side == Side::Hold && at.intersect(range).is_some();
        if self.sections[overlapping(&self.bounds, range)].iter().any(|it| it.entries.lock().iter().any(clashes)) {
            self.clashes.fetch_add(1, SeqCst);
        }
    }

    pub(crate) fn clashes(&self) -> u64 {
        self.clashes.load(SeqCst)
    }

    pub(crate) fn hold(&self, range: PageRange) -> Pass<'_> {
        self.enter(Side::Hold, range, None).expect("only a wait with a limit can fail")
    }

    pub(crate) fn close(&self, range: PageRange, timeout: Duration) -> Result<Pass<'_>, Error> {
        self.enter(Side::Closure, range, Some(timeout)).ok_or(Error::InUse(range))
    }

    fn enter(&self, side: Side, range: PageRange, timeout: Option<Duration>) -> Option<Pass<'_>> {
        let sections = &self.sections[overlapping(&self.bounds, range)];
        let blocked = |entries: &mut Vec<(Side, PageRange)>| {
            entries.iter().any(|&(other, at)| other != side && at.intersect(range).is_some())
        };
        let mut since = None;
        'retry: loop {
            let mut pass = Pass { sections: &[], entry: (side, range) };
            for (index, section) in sections.iter().enumerate() {
                let mut entries = section.entries.lock();
                if !blocked(&mut entries) {
                    entries.push(pass.entry);
                    pass.sections = &sections[..=index];
                    continue;
                }
                drop((entries, pass));
                let mut entries = section.entries.lock();
                if let Some(timeout) = timeout {
                    let rest = timeout.checked_sub(since.get_or_insert_with(Instant::now).elapsed())?;
                    section.left.wait_while_for(&mut entries, blocked, rest);
                } else {
                    section.left.wait_while(&mut entries, blocked);
                }
                continue 'retry;
            }
            return Some(pass);
        }
    }
}

/// A hold or a closure, which ends when this is dropped.
pub(crate) struct Pass<'g> {
    sections: &'g [CachePadded<Section>],
    entry: (Side, PageRange),
}

impl Pass<'_> {
    pub(crate) fn range(&self) -> PageRange {
        self.entry.1
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        for section in self.sections {
            let mut entries = section.entries.lock();
            let index = entries.iter().position(|&entry| entry == self.entry);
            entries.swap_remove(index.expect("the pass was entered"));
            section.left.notify_all();
        }
    }
}
