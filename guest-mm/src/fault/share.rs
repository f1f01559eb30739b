//! What a clone's limit counts.
//!
//! Far from the limit, pages of the shared image are mapped writable and charged, as credit. Near it they are mapped
//! write-protected and count as `shared`, which costs nothing until a write comes here. The evictor takes the credit back.

use super::serve::Step;
use super::{Pager, window};
use crate::addr::BlockId;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{Error, Gfn};

impl<'f> Pager<'f> {
    /// Notes that pages of the block are charged, and may be the image's all the same.
    pub(super) fn note_credit(&self, flags: &mut Flags) {
        flags.has_credit = true;
        self.faults.budget.note_credit();
    }

    /// Charges a shared `page`, and those that will probably be written next. Call it under the block's lock.
    pub(super) fn claim_for_writing(&self, page: Gfn, pages: &mut Pages, flags: &mut Flags) -> Step<'f> {
        let (budget, offset) = (&self.faults.budget, page.offset());
        let open = pages.shared & !(pages.busy() | pages.protected);
        let is_far = budget.is_far();
        let near = || Mask::span(window::small(offset, pages.private(), open)) & budget.window(offset);
        let mask = if is_far { open } else { near() };
        if !budget.try_charge(self.arena, mask.count()) {
            return Step::Starved;
        }
        is_far.then(|| self.note_credit(flags));
        pages.shared &= !mask;
        // A live copy waits for this claim before it protects the block.
        pages.filling |= mask;
        flags.filled_at = self.faults.table.now();
        Step::Unshare(page.block(), mask)
    }

    pub(super) fn unshare(&self, block: BlockId, mask: Mask) -> Result<(), Error> {
        let backing = self.faults.backings.of_block(block);
        let result = mask.ranges(block).try_for_each(|run| backing.write_protect(run, false));
        result.and(self.release(block, mask, Mask::NONE, |_| {}))
    }
}
