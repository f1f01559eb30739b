//! Lazy shootdowns: giving memory back is a few bits now, and a batched discard later.
//!
//! This is [LDU](crate::ldu) with a log for each arena. A block is the object, and its pages' `pending`
//! bits are the updates that wait. Taking a page back absorbs its discard, and the logs never hold
//! more than one entry per block, whatever the guest does.
//!
//! Threads: any arena appends. The reclaimer drains, and so does a caller that must see the result. Drains run side by
//! side on different blocks, and a large one is shared among helper threads. Only their teardowns take turns, since KVM
//! merges invalidations that overlap in time into one wide window.
//! Lock order: taking, draining, teardown, block, log, wakeup. A drain waits for fills, for a live copy, and for the
//! claims of other drains in ascending order.
//! Guarantee: once [`Reclaim::cancel_discard`] returns, no discard touches those pages (I2).

mod batch;
mod log;
mod plan;
mod reclaimer;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use batch::Batch;
pub(crate) use log::DiscardLog;

use crate::addr::BlockId;
use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::{StoreSlot, Table};
use crate::delegation::Delegation;
use crate::events::{Event, Events};
use crate::host::on_node;
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::sync::RwLockWriteGuard;
use crate::{ArenaId, Error, helpers};
use log::Entry;

/// The huge pages to split that are worth a thread.
const SPLITS_PER_THREAD: usize = 16;
/// The same for any blocks.
const BLOCKS_PER_THREAD: usize = 128;

pub(crate) struct Reclaim {
    pub(crate) log: DiscardLog,
    /// Of whoever drains.
    pub(crate) arena: ArenaId,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) cold: Arc<StoreSlot>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) delegation: Arc<Delegation>,
    pub(crate) events: Arc<Events>,
}

impl Reclaim {
    /// No drain runs while the guard lives.
    pub(crate) fn hold_drains(&self) -> RwLockWriteGuard<'_, ()> {
        self.log.draining.write()
    }

    /// For each call that takes pages from the EPT, other than a split.
    pub(crate) fn in_turn<T>(&self, teardown: impl FnOnce() -> T) -> T {
        let _turn = self.log.teardown.lock();
        self.events.time(self.arena, Event::HostSerialNanosecond, teardown)
    }

    /// Does every discard that was pending at the call.
    pub(crate) fn drain_all(&self) -> Result<(), Error> {
        self.drain_logs(|_| false)
    }

    /// Empties the logs, except for each one's newest entry if that `can_wait`.
    fn drain_logs(&self, can_wait: impl Fn(&Entry) -> bool) -> Result<(), Error> {
        let taking = self.log.taking.lock();
        let take = || Vec::from_iter(self.log.entries.take(can_wait).into_iter().map(|entry| entry.block));
        let blocks = self.events.time(self.arena, Event::SerialNanosecond, take);
        let blocks = self.drain(blocks, true)?;
        drop(taking);
        self.backings.after_drain(&self.map, self.arena, &blocks)
    }

    /// Does the pending discards of these blocks, and leaves their log entries to find nothing.
    pub(crate) fn drain_blocks(&self, blocks: Vec<BlockId>) -> Result<(), Error> {
        self.backings.after_drain(&self.map, self.arena, &self.drain(blocks, false)?)
    }

    /// Without lazy shootdowns, does what is pending in these blocks. The caller holds no lock.
    pub(crate) fn drain_if_eager(&self, blocks: impl Iterator<Item = BlockId>) -> Result<(), Error> {
        if self.log.is_lazy {
            return Ok(());
        }
        let mut blocks: Vec<_> = blocks.collect();
        blocks.dedup();
        blocks.retain(|&block| self.table.read(block).0.pending.any());
        if blocks.is_empty() { Ok(()) } else { self.drain_blocks(blocks) }
    }

    /// A block that goes as a whole starts anew, so that a stream finds a huge page there.
    fn recall_if_given_up(&self, block: BlockId) -> Result<(), Error> {
        let (pages, flags) = self.table.read(block);
        let is_given_up = flags.is_delegated && (pages.pending | pages.ballooned).is_full();
        if is_given_up { self.delegation.recall(self.arena, block) } else { Ok(()) }
    }

    /// Returns the blocks, ascending.
    fn drain(&self, mut blocks: Vec<BlockId>, from_logs: bool) -> Result<Vec<BlockId>, Error> {
        let _draining = self.log.draining.read();
        let start = Instant::now();
        blocks.sort_unstable();
        blocks.dedup();
        self.copy.wait_for(self.arena, &blocks);
        // A guest's own request is small, and its thread may not be allowed to start another.
        let threads = if from_logs { self.threads_for(&blocks) } else { 1 };
        // Each takes neighbouring blocks, since the host splits the huge pages of one stripe in turn.
        let shares = blocks.chunks(blocks.len().div_ceil(threads).max(1)).collect();
        let node_of = |&block: &BlockId| self.backings.node_of(block).filter(|_| from_logs);
        let drain_share = |share: &[BlockId]| {
            let parts = share.chunk_by(|a, b| node_of(a) == node_of(b));
            parts.map(|part| on_node(node_of(&part[0]), || self.drain_share(part, from_logs))).fold(Ok(()), Result::and)
        };
        let note_start = || self.events.add_time(self.arena, Event::SerialNanosecond, start);
        let results = helpers::share_out("drain", shares, note_start, drain_share);
        self.events.add_time(self.arena, Event::DrainNanosecond, start);
        Result::from_iter(results).map(|()| blocks)
    }

    fn is_part_of_a_huge_page_pending(&self, block: BlockId) -> bool {
        let (pages, flags) = self.table.read(block);
        self.backings.of_block(block).is_likely_huge(&flags) && pages.pending.any() && !pages.pending.is_full()
    }

    fn threads_for(&self, blocks: &[BlockId]) -> usize {
        // A sample tells the splits well enough, and no other thread works until this is done.
        let step = blocks.len().div_ceil(BLOCKS_PER_THREAD).max(1);
        let splits =
            || blocks.iter().step_by(step).filter(|&&block| self.is_part_of_a_huge_page_pending(block)).count();
        match self.log.threads.min(blocks.len() / SPLITS_PER_THREAD) {
            0 | 1 => 1,
            most => (splits() * step / SPLITS_PER_THREAD).max(blocks.len() / BLOCKS_PER_THREAD).clamp(1, most),
        }
    }

    fn drain_share(&self, blocks: &[BlockId], from_logs: bool) -> Result<(), Error> {
        let stripe = |&block: &BlockId| self.backings.of_block(block).stripe(block.range().first());
        let mut result = blocks.iter().try_for_each(|&block| self.recall_if_given_up(block));
        for mut rest in blocks.chunk_by(|a, b| stripe(a) == stripe(b)) {
            while !rest.is_empty() {
                // Goes on after a failure: no entry may be dropped with its discard still to come.
                result = result.and(Batch::claim(self, &mut rest, from_logs).discard());
            }
        }
        result
    }
}
