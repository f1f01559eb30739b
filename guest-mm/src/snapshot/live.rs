//! The write protection under which a live copy runs.
//!
//! A block is *owed* from the capture until the copier has read it. Meanwhile its resident pages are
//! write-protected in the host, a write to one is parked, a drain or an eviction waits,
//! and no span covers it (I4, I11).

use std::collections::VecDeque;

use crate::addr::BlockId;
use crate::sabotage::Sabotage;
use crate::space::Core;
use crate::sync::Mutex;
use crate::table::{Flags, Mask, Pages};
use crate::{ArenaId, Error};

/// Where a block stands with the live copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Debt {
    #[default]
    None,
    Owed,
    /// Owed, and on the list of urgent blocks.
    Urged,
}

#[derive(Default)]
pub(crate) struct LiveCopy {
    /// Whether there is a capture, live or not.
    pub(super) is_taken: Mutex<bool>,
    /// The blocks that somebody waits for.
    pub(super) urgent: Mutex<VecDeque<BlockId>>,
}

impl LiveCopy {
    pub(crate) fn is_taken(&self) -> bool {
        *self.is_taken.lock()
    }

    /// Has an owed block go next, and says whether it is one. Call it under the block's lock.
    pub(crate) fn urge(&self, block: BlockId, flags: &mut Flags) -> bool {
        if flags.debt == Debt::Owed {
            flags.debt = Debt::Urged;
            self.urgent.lock().push_back(block);
        }
        flags.debt != Debt::None
    }
}

impl Core {
    /// Waits until none of `blocks` is owed. The caller holds the drain's lock, so none becomes so,
    /// and no claim, which a pager might wait for while the copier waits for that pager.
    pub(crate) fn await_copy(&self, blocks: &[BlockId]) {
        if !self.copy.is_taken() || Sabotage::I4.is_on() {
            return;
        }
        let arena = self.drain_arena();
        let owed =
            blocks.iter().filter(|&&block| self.table.update(arena, block, |_, flags| self.copy.urge(block, flags)));
        for &block in Vec::from_iter(owed) {
            self.table.update_when(arena, block, |_, flags| flags.debt == Debt::None, |_, _| ());
        }
    }

    /// Ends a block's debt, and lets its writers go on. Pages that the guest has protected stay so.
    pub(super) fn release_from_copy(&self, block: BlockId) -> Result<(), Error> {
        let arena = ArenaId(0);
        // A fill that saw the debt may still be about to install the protection.
        let filled = |pages: &Pages, _: &Flags| !pages.filling.any();
        let protected = self.table.update_when(arena, block, filled, |pages, flags| {
            (flags.debt, flags.in_span) = (Debt::None, true);
            pages.protected
        });
        let pages = self.host.clip(block);
        let result =
            (Mask::of(block, pages) & !protected).ranges(block).try_for_each(|run| self.host.write_protect(run, false));
        result.and(self.leave_span(arena, block))
    }
}
