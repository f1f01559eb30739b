//! Counts of what each arena has done.

use std::time::Instant;

use crate::ArenaId;
use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Fault,
    ParkedFault,
    RefusedFault,
    HugeFrame,
    AsyncRead,
    Delegation,
    Recall,
    Asked,
    Cancelled,
    Issued,
    SpanRefault,
    /// A drain has asked the host to split a block.
    Split,
    DrainNanosecond,
    /// In our own code, while no other thread could do the same.
    SerialNanosecond,
    /// The same in calls that the host or KVM take one at a time.
    HostSerialNanosecond,
    StarvedFault,
    /// A fault has waited for a cold page.
    StallNanosecond,
    /// The evictor has had to make room, or a wake has found none.
    Shortage,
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

    /// Adds the nanoseconds since `start`. A model is spared the step.
    pub(crate) fn add_time(&self, arena: ArenaId, event: Event, start: Instant) {
        self.add(arena, event, if cfg!(model) { 0 } else { start.elapsed().as_nanos() as u64 });
    }

    /// Adds those that `work` takes.
    pub(crate) fn time<T>(&self, arena: ArenaId, event: Event, work: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), work());
        self.add_time(arena, event, start);
        result
    }

    pub(crate) fn of(&self, arena: ArenaId, event: Event) -> u64 {
        self.0[arena.0][event as usize].load(Relaxed)
    }

    pub(crate) fn sum(&self, event: Event) -> u64 {
        self.0.iter().map(|counts| counts[event as usize].load(Relaxed)).sum()
    }
}
