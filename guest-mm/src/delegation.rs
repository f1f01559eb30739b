//! Blocks whose first touches the host kernel serves, with no trip to a pager.
//!
//! A pager *delegates* a block of zeros at its first scattered fault. The page table then counts all of the block as
//! resident, and the limit is charged for all, since the kernel may back any page at any time (I7). Its unplugged pages are
//! barred beforehand (I5). Whoever needs to know or to decide what is in it *recalls* it: its faults are trapped again,
//! the host says which pages it has, and the rest is refunded.
//!
//! Threads: all. Both changes claim the whole block as a fill does.
//! Lock order: a block, and then the list.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::Table;
use crate::events::{Event, Events};
use crate::mask::Mask;
use crate::sync::{CachePadded, Mutex};
use crate::table::{Flags, Pages};
use crate::{ArenaId, Error};

/// Each may add two host mappings, which makes a quarter of Linux's default for `vm.max_map_count`.
pub(crate) const MAX_BLOCKS: usize = if cfg!(test) { 32 } else { 8192 };
/// A block makes way for another only after this long, so that a larger working set does not switch on every fault.
pub(crate) const TENURE: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 10 });

pub(crate) struct Delegation {
    table: Arc<Table>,
    backings: Arc<Backings>,
    budget: Arc<Budget>,
    events: Arc<Events>,
    /// Each with its `filled_at`, so the oldest is first.
    blocks: CachePadded<Mutex<BTreeSet<(u64, BlockId)>>>,
    /// While the list is full, the time at which its oldest block may go, and otherwise 0. Relaxed, and not modelled: a
    /// stale value only leaves a block to the next fault.
    full_until: AtomicU64,
}

impl Delegation {
    pub(crate) fn new(table: Arc<Table>, backings: Arc<Backings>, budget: Arc<Budget>, events: Arc<Events>) -> Self {
        Self { table, backings, budget, events, blocks: CachePadded::default(), full_until: AtomicU64::default() }
    }

    fn change<R>(&self, arena: ArenaId, change: impl FnOnce(&mut BTreeSet<(u64, BlockId)>) -> R) -> R {
        let mut blocks = self.blocks.lock();
        let result = self.events.time(arena, Event::SerialNanosecond, || change(&mut blocks));
        let oldest = blocks.first().filter(|_| blocks.len() >= MAX_BLOCKS);
        let full_until = oldest.map_or(0, |(since, _)| since + TENURE.as_nanos() as u64);
        if self.full_until.load(Relaxed) != full_until {
            self.full_until.store(full_until, Relaxed);
        }
        result
    }

    /// Claims a block for delegating it, if the limit is far and the list has room. Call it under the block's lock.
    #[must_use]
    pub(crate) fn claim(&self, arena: ArenaId, block: BlockId, pages: &mut Pages, flags: &mut Flags) -> bool {
        let credit = (!pages.resident).count();
        if self.full_until.load(Relaxed) != 0 || !self.budget.is_far() || !self.budget.try_charge(arena, credit) {
            return false;
        }
        let now = self.table.now();
        if !self.change(arena, |blocks| blocks.len() < MAX_BLOCKS && blocks.insert((now, block))) {
            self.budget.refund(arena, credit);
            return false;
        }
        (pages.resident, pages.filling) = (Mask::ALL, Mask::ALL);
        // For a moment the host cannot write-protect it.
        flags.protection_locked = true;
        (flags.is_delegated, flags.has_host_table, flags.filled_at) = (true, true, now);
        self.events.add(arena, Event::Delegation, 1);
        true
    }

    /// Has a block's faults trapped again, if it is delegated and not lent. The caller holds no claim.
    pub(crate) fn recall(&self, arena: ArenaId, block: BlockId) -> Result<(), Error> {
        if !matches!(self.table.read(block).1, Flags { is_delegated: true, is_lent: false, .. }) {
            return Ok(());
        }
        let is_ready = |pages: &Pages, flags: &Flags| !flags.is_delegated || !pages.busy().any();
        let is_claimed = self.table.update_when(arena, block, is_ready, |pages, flags| {
            if flags.is_delegated {
                pages.filling = Mask::ALL;
            }
            flags.is_delegated
        });
        if is_claimed { self.recall_claimed(arena, block) } else { Ok(()) }
    }

    /// The same for a caller that has claimed all of it. This ends the claim. After an error the block stays delegated.
    pub(crate) fn recall_claimed(&self, arena: ArenaId, block: BlockId) -> Result<(), Error> {
        let backing = self.backings.of_block(block);
        let barred = self.table.read(block).0.barred;
        let backed = self.events.time(arena, Event::HostSerialNanosecond, || backing.trap(block, barred));
        let absent = backed.as_ref().map_or(Mask::NONE, |&backed| !backed);
        let is_parked = self.table.update(arena, block, |pages, flags| {
            pages.filling = Mask::NONE;
            pages.resident &= !absent;
            pages.pending &= !absent;
            if backed.is_ok() {
                (flags.is_delegated, flags.has_host_table) = (false, true);
                self.change(arena, |blocks| blocks.remove(&(flags.filled_at, block)));
            }
            std::mem::take(&mut flags.parked)
        });
        self.budget.refund(arena, absent.count());
        self.events.add(arena, Event::Recall, 1);
        backed.and(backing.wake_if(is_parked, block))
    }

    fn list(&self) -> Vec<BlockId> {
        self.blocks.lock().iter().map(|&(_, block)| block).collect()
    }

    /// Says whether there was any.
    pub(crate) fn recall_all(&self, arena: ArenaId) -> Result<bool, Error> {
        let blocks = self.list();
        blocks.iter().try_for_each(|&block| self.recall(arena, block)).map(|()| !blocks.is_empty())
    }

    /// The oldest block of a full list, if its time is up and nobody works on it.
    pub(crate) fn due_to_make_way(&self) -> Option<BlockId> {
        let full_until = self.full_until.load(Relaxed);
        if full_until == 0 || self.table.now() < full_until {
            return None;
        }
        let oldest = self.blocks.lock().first().map(|&(_, block)| block);
        oldest.filter(|&block| !self.table.read(block).0.busy().any())
    }

    /// The pages of all delegated blocks, and how many of those the host does not back.
    pub(crate) fn census(&self) -> Result<(u64, u64), Error> {
        let blocks = self.list();
        let absent = |&block: &BlockId| Ok((!self.backings.of_block(block).in_core(block)?).count());
        Ok((blocks.len() as u64 * BLOCK_PAGES, blocks.iter().map(absent).sum::<Result<u64, Error>>()?))
    }
}
