//! Keeps devices and changes of the map apart.
//!
//! A device *holds* the ranges that it touches, and a cursor *closes* the range that it may change.
//! Holds share pages with each other, and so do closures; a hold and a closure never do.
//!
//! A hold is listed with its arena, and a closure with its sections. Each side lists its own and then looks for the
//! other's. So a device writes only its own cache line (I8), and a closure looks only at the arenas that have ever held
//! something in its sections.
//!
//! Lock order: a section, then an arena's holds. A closure comes before the two-level lock. So whoever waits for a
//! device holds nothing that the device's page faults need (I10). Nor does it hold any part of the closure, so
//! a device can always get the next range that it needs to finish.

use std::time::{Duration, Instant};

use crate::addr::overlapping;
use crate::sabotage::Sabotage;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicU64, fence};
use crate::sync::{CachePadded, Condvar, Mutex};
use crate::{ArenaId, Error, PageRange};

#[derive(Default)]
struct List {
    ranges: Mutex<Vec<PageRange>>,
    left: Condvar,
}

fn meets(ranges: &[PageRange], range: PageRange) -> bool {
    ranges.iter().any(|listed| listed.intersect(range).is_some())
}

fn remove(ranges: &mut Vec<PageRange>, range: PageRange) {
    let index = ranges.iter().position(|&listed| listed == range);
    ranges.swap_remove(index.expect("it was listed"));
}

struct Section {
    closures: List,
    /// Whether there is any. It changes under their lock.
    is_closed: AtomicBool,
    /// A bit for each arena that has held something here.
    visitors: Box<[AtomicU64]>,
}

pub(crate) struct Gate {
    bounds: Box<[PageRange]>,
    sections: Box<[CachePadded<Section>]>,
    /// Each arena's.
    holds: Box<[CachePadded<List>]>,
    /// How often pages have been evicted from under a hold. SeqCst: whoever misses a rise has had the
    /// transfer's bytes in memory before the eviction copies them.
    clashes: std::sync::atomic::AtomicU64,
}

impl Gate {
    pub(crate) fn new(sections: &[PageRange], arenas: usize) -> Self {
        let section = |_| {
            let visitors = (0..arenas.div_ceil(64)).map(|_| AtomicU64::default()).collect();
            CachePadded::new(Section { closures: List::default(), is_closed: AtomicBool::default(), visitors })
        };
        Self {
            bounds: sections.into(),
            sections: sections.iter().map(section).collect(),
            holds: (0..arenas).map(|_| CachePadded::default()).collect(),
            clashes: 0.into(),
        }
    }

    fn sections(&self, range: PageRange) -> &[CachePadded<Section>] {
        &self.sections[overlapping(&self.bounds, range)]
    }

    /// The holds of an arena that has one on `range`, which meets `section`.
    fn holder(&self, section: &Section, range: PageRange) -> Option<&List> {
        // Against the fence in `hold`: either this finds the hold, or that finds what the caller has done.
        fence(SeqCst);
        let words = section.visitors.iter().map(|word| word.load(Relaxed)).enumerate().filter(|&(_, bits)| bits != 0);
        let arenas = words
            .flat_map(|(word, bits)| (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| word * 64 + bit));
        arenas.map(|arena| &*self.holds[arena]).find(|holds| meets(&holds.ranges.lock(), range))
    }

    /// Call it between protecting `range` and copying it. An eviction waits for no device, whose own faults
    /// may be waiting for the room.
    pub(crate) fn note_eviction(&self, range: PageRange) {
        if self.sections(range).iter().any(|section| self.holder(section, range).is_some()) {
            self.clashes.fetch_add(1, SeqCst);
        }
    }

    pub(crate) fn clashes(&self) -> u64 {
        self.clashes.load(SeqCst)
    }

    pub(crate) fn hold(&self, arena: ArenaId, range: PageRange) -> Hold<'_> {
        let (sections, holds, bit) = (self.sections(range), &*self.holds[arena.0], 1 << (arena.0 % 64));
        for word in sections.iter().map(|section| &section.visitors[arena.0 / 64]) {
            if word.load(Relaxed) & bit == 0 {
                word.fetch_or(bit, Relaxed);
            }
        }
        // Acquire, paired with the Release at a closure's end: who finds it gone sees its changes.
        let closed = || {
            let mut suspects = sections.iter().filter(|section| section.is_closed.load(Acquire));
            suspects.find(|section| meets(&section.closures.ranges.lock(), range))
        };
        loop {
            let early = Sabotage::LateHold.is_on().then(closed);
            holds.ranges.lock().push(range);
            let hold = Hold { holds, range };
            fence(SeqCst); // See `holder`.
            let Some(section) = early.unwrap_or_else(closed) else { return hold };
            drop(hold);
            section.closures.left.wait_while(&mut section.closures.ranges.lock(), |closures| meets(closures, range));
        }
    }

    pub(crate) fn close(&self, range: PageRange, timeout: Duration) -> Result<Closure<'_>, Error> {
        let mut since = None;
        loop {
            let holds = match self.try_close(range) {
                Ok(closure) => return Ok(closure),
                Err(holds) => holds,
            };
            let rest = timeout.checked_sub(since.get_or_insert_with(Instant::now).elapsed());
            let rest = rest.ok_or(Error::InUse(range))?;
            holds.left.wait_while_for(&mut holds.ranges.lock(), |holds| meets(holds, range), rest);
        }
    }

    /// A section shows the closure only once no hold is in its way there.
    fn try_close(&self, range: PageRange) -> Result<Closure<'_>, &List> {
        let (sections, mut closure) = (self.sections(range), Closure { sections: &[], range });
        for (index, section) in sections.iter().enumerate() {
            let mut closures = section.closures.ranges.lock();
            section.is_closed.store(true, Relaxed);
            if let Some(holds) = self.holder(section, range) {
                section.is_closed.store(!closures.is_empty(), Release);
                return Err(holds);
            }
            closures.push(range);
            closure.sections = &sections[..=index];
        }
        Ok(closure)
    }
}

/// It ends when it is dropped.
pub(crate) struct Hold<'g> {
    holds: &'g List,
    range: PageRange,
}

impl Hold<'_> {
    pub(crate) fn range(&self) -> PageRange {
        self.range
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        remove(&mut self.holds.ranges.lock(), self.range);
        self.holds.left.notify_all();
    }
}

/// It ends when it is dropped.
pub(crate) struct Closure<'g> {
    sections: &'g [CachePadded<Section>],
    range: PageRange,
}

impl Drop for Closure<'_> {
    fn drop(&mut self) {
        for section in self.sections {
            let mut closures = section.closures.ranges.lock();
            remove(&mut closures, self.range);
            section.is_closed.store(!closures.is_empty(), Release);
            section.closures.left.notify_all();
        }
    }
}
