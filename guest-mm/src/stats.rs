//! Counts of what an address space holds and has done.

use std::time::Duration;

use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, ByteSize};

/// A reading of an address space's figures. They agree with each other only at rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Memory that the guest may use, ballooned pages included.
    pub plugged: ByteSize,
    /// Memory in the balloon.
    pub ballooned: ByteSize,
    /// Memory that the host backs. With managed paging it is the page table's count, which the
    /// host undercuts if it has dropped pages of zeros on splitting a huge page.
    pub resident: ByteSize,
    /// Given back and acknowledged, but not yet freed. Kernel paging counts untouched pages too.
    pub pending: ByteSize,
    /// Zeroed huge frames that the pagers keep ready.
    pub stocked: ByteSize,
    /// All that discards have returned to the host.
    pub freed: ByteSize,
    /// Faults that reached a pager.
    pub faults: u64,
    /// Faults that had to wait for a discard.
    pub parked_faults: u64,
    /// Faults on unplugged memory, and writes to protected memory.
    pub refused_faults: u64,
    /// Huge frames moved in.
    pub huge_frames: u64,
    /// Runs of backed pages given back: the shootdowns that discarding at once would have cost.
    /// A run is counted once for each 2 MiB block that it touches.
    pub shootdowns_asked: u64,
    /// Runs that were taken back before their discard.
    pub shootdowns_cancelled: u64,
    /// Teardowns of the host mapping that may have cost a shootdown.
    pub shootdowns_issued: u64,
    /// Live EPT entries that were dropped with a span: at most so many refaults are its price.
    pub span_refaults: u64,
    /// How long drains have taken, on the reclaimer or on a caller that needed the result.
    pub drain_time: Duration,
}

#[derive(Clone, Copy)]
pub(crate) enum Event {
    Fault,
    ParkedFault,
    RefusedFault,
    HugeFrame,
    Asked,
    Cancelled,
    Issued,
    SpanRefault,
    DrainNanosecond,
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

    pub(crate) fn sum(&self, event: Event) -> u64 {
        self.0.iter().map(|counts| counts[event as usize].load(Relaxed)).sum()
    }
}
