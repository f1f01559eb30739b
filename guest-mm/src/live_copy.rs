//! The write protection under which a live copy runs.
//!
//! A block is *pending* from the capture until the copier has read it. Meanwhile its resident pages are
//! write-protected in the host, a write to one is parked, a drain or an eviction waits, and no span covers it
//! (I4, I11). Whoever waits asks for that block to go next, and never copies it (I10).
//!
//! Lock order: a block, and then the list of urgent ones.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::addr::BlockId;
use crate::backing::Backings;
use crate::cold::Table;
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::Mutex;
use crate::table::{CopyState, Flags, is_filled};
use crate::{ArenaId, Error, PageRange};

/// The copier has none of its own.
const ARENA: ArenaId = ArenaId(0);

pub(crate) struct LiveCopy {
    table: Arc<Table>,
    backings: Arc<Backings>,
    /// Whether there is a capture, live or not.
    is_capturing: Mutex<bool>,
    urgent: Mutex<VecDeque<BlockId>>,
}

impl LiveCopy {
    pub(crate) fn new(table: Arc<Table>, backings: Arc<Backings>) -> Self {
        Self { table, backings, is_capturing: Mutex::default(), urgent: Mutex::default() }
    }

    pub(crate) fn is_capturing(&self) -> bool {
        *self.is_capturing.lock()
    }

    /// Returns what it was before.
    pub(crate) fn set_capturing(&self, is_capturing: bool) -> bool {
        std::mem::replace(&mut *self.is_capturing.lock(), is_capturing)
    }

    /// Makes these `blocks` pending, which ascend. The caller keeps drains away.
    pub(crate) fn protect(&self, blocks: &[BlockId]) -> Result<(), Error> {
        // A fill that has not seen the state lands before the protection does.
        for &block in blocks {
            self.table.update_when(ARENA, block, is_filled, |_, flags| flags.copy = CopyState::Pending);
        }
        let on = !Sabotage::UnprotectedCopy.is_on();
        blocks.chunk_by(|one, next| one.0 + 1 == next.0).try_for_each(|run| {
            let range = PageRange::raw(run[0].range().start, run[run.len() - 1].range().end);
            self.backings.parts(range).try_for_each(|(backing, part)| backing.write_protect(part, on))
        })
    }

    /// Has a pending block go next, and says whether it is one. Call it under the block's lock.
    pub(crate) fn copy_next(&self, block: BlockId, flags: &mut Flags) -> bool {
        if flags.copy == CopyState::Pending {
            flags.copy = CopyState::Urgent;
            self.urgent.lock().push_back(block);
        }
        flags.copy != CopyState::Done
    }

    pub(crate) fn pop_urgent(&self) -> Option<BlockId> {
        self.urgent.lock().pop_front()
    }

    /// Waits until none of `blocks` is pending. The caller drains or keeps drains away, so none becomes so,
    /// and holds no claim, which a pager might wait for while the copier waits for that pager.
    pub(crate) fn wait_for(&self, arena: ArenaId, blocks: &[BlockId]) {
        if !self.is_capturing() || Sabotage::I4.is_on() {
            return;
        }
        let is_pending = |&&block: &&BlockId| self.table.update(arena, block, |_, flags| self.copy_next(block, flags));
        for &block in Vec::from_iter(blocks.iter().filter(is_pending)) {
            self.table.update_when(arena, block, |_, flags| flags.copy == CopyState::Done, |_, _| ());
        }
    }

    /// Lets the writers of a block go on, if it was pending. Pages that are shared, or that the guest has protected, stay so.
    pub(crate) fn release(&self, block: BlockId) -> Result<(), Error> {
        if self.table.read(block).1.copy == CopyState::Done {
            return Ok(());
        }
        // A fill that saw it pending may still be about to install the protection.
        let protected = self.table.update_when(ARENA, block, is_filled, |pages, flags| {
            flags.copy = CopyState::Done;
            flags.protection_locked = true;
            pages.unwritable()
        });
        let backing = self.backings.of_block(block);
        let writable = Mask::of(block, backing.clip(block)) & !protected;
        let result = writable.ranges(block).try_for_each(|run| backing.write_protect(run, false));
        result.and(backing.unlock_protection(&self.table, ARENA, block))
    }
}
