//! Counts of what an address space holds and has done.

use std::time::Duration;

use crate::cold::Store;
use crate::counter::Counter;
use crate::events::Event;
use crate::{AddressSpace, ArenaId, ByteSize, Error, Layers};

/// A reading of an address space's figures. They agree with each other only at rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Memory that the guest may use, ballooned pages included.
    pub plugged: ByteSize,
    /// Memory in the balloon.
    pub ballooned: ByteSize,
    /// Memory that the host backs. Where faults are trapped it is the page table's count, which the
    /// host undercuts if it has dropped pages of zeros on splitting a huge page.
    pub resident: ByteSize,
    /// The part of that which is a file's or a fork's image, and so may be other guests' too.
    pub shared: ByteSize,
    /// The data in the memory file or the layers that the space has started from.
    pub image: ByteSize,
    /// Given back and acknowledged, but not yet freed. Where the kernel fills, untouched pages count too.
    pub pending: ByteSize,
    /// Blocks that pagers have left to the host kernel to fill. They count against a limit in full.
    pub delegated: ByteSize,
    /// How often a block has been left to it.
    pub delegations: u64,
    /// How often one has been taken back.
    pub recalls: u64,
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
    /// Faults whose pages were read through io_uring.
    pub async_reads: u64,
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
    /// How long the address space has spent on steps that only one thread can take at a time.
    pub serial_time: Duration,
    /// The same for the host's: teardowns, and switching a block between a pager and the kernel.
    pub host_serial_time: Duration,
    /// The bound on `resident` without `shared`, `stocked` and `staged` together.
    pub limit: Option<ByteSize>,
    /// The most that they can come to from here on. It is above the limit on the way down to that.
    pub bound: Option<ByteSize>,
    /// How long faults have waited for cold pages and for room. Waits that overlap may each count.
    pub stalled_for: Duration,
    /// How often the limit has been too low.
    pub shortages: u64,
    /// What a waking guest used last, and has not got back yet.
    pub waking: ByteSize,
    /// Guest memory that has been evicted, and has not come back.
    pub cold: ByteSize,
    /// What that takes in the cold store, compressed.
    pub stored: ByteSize,
    /// The part of the cold store that is in memory.
    pub staged: ByteSize,
    /// The length of its file.
    pub store_file: ByteSize,
    /// All that has been evicted.
    pub evicted: ByteSize,
    /// All that has come back, read-ahead included.
    pub refaulted: ByteSize,
    /// Faults on cold pages.
    pub refaults: u64,
    /// Faults that had to wait for room under the limit.
    pub starved_faults: u64,
}

impl Stats {
    /// What a limit counts.
    pub fn private(&self) -> ByteSize {
        [self.resident.saturating_sub(self.shared), self.stocked, self.staged].into_iter().sum()
    }
}

/// Whose an arena is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Worker {
    /// One of [`Config::arenas`](crate::Config::arenas).
    Caller(ArenaId),
    /// The pager of this shard.
    Pager(usize),
    /// Whoever drains or evicts.
    Reclaimer,
}

/// One arena's share of the [`Stats`] of the same names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// Whose it is.
    pub worker: Worker,
    /// Only pagers have these.
    pub faults: u64,
    /// Only callers have these.
    pub shootdowns_asked: u64,
    /// Only the reclaimer has these.
    pub shootdowns_issued: u64,
}

impl AddressSpace {
    /// The current figures. The host is asked about the memory that its kernel fills, as by [`Self::host_resident`].
    pub fn stats(&self) -> Result<Stats, Error> {
        let size = |counter: &Counter| ByteSize::from_pages(counter.sum());
        let count = |event| self.events.sum(event);
        let of_store = |figure: fn(&Store) -> ByteSize| {
            self.evictor.get().map_or(ByteSize::ZERO, |evictor| figure(&evictor.store))
        };
        let (delegated, untouched) = self.delegation.census()?;
        let known = self.table.resident.sum().saturating_sub(untouched + self.faults.untouched_loans()?);
        Ok(Stats {
            plugged: size(&self.map.plugged),
            ballooned: size(&self.table.ballooned),
            resident: ByteSize::from_pages(self.backings.resident_pages(known)?),
            delegated: ByteSize::from_pages(delegated),
            delegations: count(Event::Delegation),
            recalls: count(Event::Recall),
            pending: size(&self.table.pending),
            stocked: size(&self.faults.pooled),
            freed: ByteSize::from_pages(count(Event::PageFreed)),
            faults: count(Event::Fault),
            parked_faults: count(Event::ParkedFault),
            refused_faults: count(Event::RefusedFault),
            huge_frames: count(Event::HugeFrame),
            async_reads: count(Event::AsyncRead),
            shootdowns_asked: count(Event::Asked),
            shootdowns_cancelled: count(Event::Cancelled),
            shootdowns_issued: count(Event::Issued),
            span_refaults: count(Event::SpanRefault),
            drain_time: Duration::from_nanos(count(Event::DrainNanosecond)),
            serial_time: Duration::from_nanos(count(Event::SerialNanosecond)),
            host_serial_time: Duration::from_nanos(count(Event::HostSerialNanosecond)),
            limit: self.budget.limit(),
            bound: self.budget.bound(),
            image: self
                .backings
                .image()
                .map_or(ByteSize::ZERO, |it| it.layers().map_or_else(|| it.data.size(), Layers::size)),
            shared: ByteSize::from_pages(self.backings.shared_pages(&self.table)?),
            stalled_for: self.evictor.get().map_or(Duration::ZERO, |evictor| evictor.stalled_for()),
            shortages: count(Event::Shortage),
            waking: self.evictor.get().map_or(ByteSize::ZERO, |evictor| evictor.sleep.owed()),
            cold: size(&self.table.cold),
            stored: of_store(Store::live),
            staged: of_store(Store::staged),
            store_file: of_store(Store::file_size),
            evicted: ByteSize::from_pages(count(Event::PageEvicted)),
            refaulted: ByteSize::from_pages(count(Event::PageRefaulted)),
            refaults: count(Event::Refault),
            starved_faults: count(Event::StarvedFault),
        })
    }

    /// The figures of each arena: the callers', the pagers', and last the reclaimer's.
    pub fn arena_stats(&self) -> Vec<ArenaStats> {
        let callers = (0..self.arenas.callers).map(ArenaId).map(|id| (Worker::Caller(id), id));
        let pagers = (0..self.pager_threads()).map(|shard| (Worker::Pager(shard), self.arenas.pager(shard)));
        let read = |(worker, id): (Worker, ArenaId)| {
            let [faults, shootdowns_asked, shootdowns_issued] =
                [Event::Fault, Event::Asked, Event::Issued].map(|event| self.events.of(id, event));
            ArenaStats { worker, faults, shootdowns_asked, shootdowns_issued }
        };
        callers.chain(pagers).chain([(Worker::Reclaimer, self.arenas.reclaimer())]).map(read).collect()
    }
}
