//! Lazy shootdowns: giving memory back is a few bits now, and a batched discard later.
//!
//! This is [LDU](crate::ldu) with a log for each arena. A block is the object, and its pages' `pending`
//! bits are the updates that wait. Taking a page back absorbs its discard, and the logs never hold
//! more than one entry per block, whatever the guest does.
//!
//! Threads: any arena appends. One thread at a time drains, since KVM merges invalidations that
//! overlap in time into one wide window: the reclaimer, or a caller that must see the result.
//! Lock order: drain, block, log, wakeup. A drain waits for fills and a live copy, and for nothing else.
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
use crate::events::{Event, Events};
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::sync::MutexGuard;
use crate::{ArenaId, Error};
use log::Entry;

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
    pub(crate) events: Arc<Events>,
}

impl Reclaim {
    /// No drain runs while the guard lives.
    pub(crate) fn hold_drains(&self) -> MutexGuard<'_, ()> {
        self.log.draining.lock()
    }

    /// Does every discard that was pending at the call.
    pub(crate) fn drain_all(&self) -> Result<(), Error> {
        self.drain_logs(|_| false)
    }

    /// Empties the logs, except for each one's newest entry if that `can_wait`.
    fn drain_logs(&self, can_wait: impl Fn(&Entry) -> bool) -> Result<(), Error> {
        self.drain(true, || self.log.entries.take(can_wait).into_iter().map(|entry| entry.block).collect())
    }

    /// Does the pending discards of these blocks, and leaves their log entries to find nothing.
    pub(crate) fn drain_blocks(&self, blocks: Vec<BlockId>) -> Result<(), Error> {
        self.drain(false, || blocks)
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

    fn drain(&self, from_logs: bool, blocks: impl FnOnce() -> Vec<BlockId>) -> Result<(), Error> {
        let draining = self.hold_drains();
        let start = Instant::now();
        let mut blocks = blocks();
        blocks.sort_unstable();
        blocks.dedup();
        self.copy.wait_for(self.arena, &blocks);
        let stripe = |&block: &BlockId| self.backings.of_block(block).stripe(block.range().first());
        let mut result = Ok(());
        for mut rest in blocks.chunk_by(|a, b| stripe(a) == stripe(b)) {
            while !rest.is_empty() {
                // Goes on after a failure: no entry may be dropped with its discard still to come.
                result = result.and(Batch::claim(self, &mut rest, from_logs).discard());
            }
        }
        self.events.add(self.arena, Event::DrainNanosecond, start.elapsed().as_nanos() as u64);
        drop(draining);
        result?;
        self.backings.after_drain(&self.map, self.arena, &blocks)
    }
}
