//! Counts of what each arena has done.

use crate::ArenaId;
use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Fault,
    ParkedFault,
    RefusedFault,
    HugeFrame,
    Delegation,
    Recall,
    Asked,
    Cancelled,
    Issued,
    SpanRefault,
    /// A drain has asked the host to split a block.
    Split,
    DrainNanosecond,
    StarvedFault,
    Refault,
    PageRefaulted,
    PageEvicted,
    PageFreed,
}

/// Per-arena event counts. Relaxed throughout: nothing depends on them.
pub(crate) struct Events(Box<[CachePadded<[AtomicU64; Event::PageFreed as usize + 1]>]>);

impl Events {
    pub(crate) fn new(arenas: usize) -> Self {
        Self((0..arenas).map(|_| CachePadded::default()).collect())
    }

    pub(crate) fn add(&self, arena: ArenaId, event: Event, count: u64) {
        if count > 0 {
            self.0[arena.0][event as usize].fetch_add(count, Relaxed);
        }
    }

    pub(crate) fn of(&self, arena: ArenaId, event: Event) -> u64 {
        self.0[arena.0][event as usize].load(Relaxed)
    }

    pub(crate) fn sum(&self, event: Event) -> u64 {
        self.0.iter().map(|counts| counts[event as usize].load(Relaxed)).sum()
    }
}
