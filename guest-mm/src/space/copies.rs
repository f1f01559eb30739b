//! Private copies of an image's pages that still hold the image's bytes.
//!
//! Many are made without any write, since the processor's walks of a guest's page tables and KVM's workers fault as writers.
//! Other writes are undone, as those to a lock are.

use crate::addr::BlockId;
use crate::backing::Backing;
use crate::error::host_call;
use crate::host::BLOCK;
use crate::mask::Mask;
use crate::memory_file::differing;
use crate::table::CopyState;
use crate::{AddressSpace, ArenaId, BlockPages, ByteSize, Error};

const ARENA: ArenaId = ArenaId(0);

impl AddressSpace {
    /// Whether there can be such copies, and the host tells of them.
    pub fn may_have_copies(&self) -> bool {
        self.backings.iter().any(Backing::maps_an_image)
    }

    /// Looks for such copies, a block at a time, where memory is [`Paging::File`](crate::Paging::File) or
    /// [`Paging::SharedImage`](crate::Paging::SharedImage). The guest may run. It reads each page that is private.
    pub fn needless_copies(&self) -> impl Iterator<Item = Result<BlockPages, Error>> {
        let mapped = self.backings.iter().filter(|backing| backing.maps_an_image());
        let blocks = mapped.flat_map(|backing| backing.range().blocks());
        let found = blocks.map(|block| self.with_unchanged(block, Mask::ALL, |mask| Ok(BlockPages { block, mask })));
        found.filter_map(Result::transpose)
    }

    /// Puts the image's own pages in the place of those of `pages` that are still such copies, and returns how much that frees.
    /// Nobody may touch or change guest memory during the call, and the contents stay as they are.
    pub fn share_again(&self, BlockPages { block, mask }: BlockPages) -> Result<ByteSize, Error> {
        let backing = self.backings.of_block(block);
        let share = |mask: Mask| {
            self.reclaim.in_turn(|| backing.discard(&Vec::from_iter(mask.ranges(block))))?;
            if backing.is_trapped() {
                // They stay charged, as they were before their first write.
                self.table.update(ARENA, block, |_, flags| flags.has_credit = true);
                self.budget.note_credit();
                backing.map_shared(block, mask, false)?;
            }
            Ok(ByteSize::from_pages(mask.count()))
        };
        self.with_unchanged(block, mask, share).map(Option::unwrap_or_default)
    }

    /// The pages of `block` that nobody works on, and that are neither write-protected nor given back.
    fn undisturbed(&self, block: BlockId) -> Mask {
        let (pages, flags) = self.table.read(block);
        let is_steady = flags.copy == CopyState::Done && !flags.protection_locked && !flags.is_delegated;
        let taken = pages.busy() | pages.pending | pages.ballooned | pages.barred | pages.unwritable();
        if is_steady { self.backings.of_block(block).maybe_resident(pages.resident) & !taken } else { Mask::NONE }
    }

    /// Gives `work` those of `mask` that are such copies, if there are any. They stay in memory until it returns.
    fn with_unchanged<T>(
        &self,
        block: BlockId,
        mask: Mask,
        work: impl FnOnce(Mask) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let backing = self.backings.of_block(block);
        let (range, copies) = (backing.clip(block), backing.copies(block, mask & self.undisturbed(block))?);
        let Some(image) = backing.image().filter(|_| copies.any()) else { return Ok(None) };
        let [mut held, mut saved] = [(); 2].map(|()| vec![0; BLOCK]);
        image
            .layout
            .read_block(&image.file(), block, copies, &mut saved)
            .map_err(host_call("read the image of", range))?;

        // These keep an unplug, a discard, an eviction and a change of the mapping away, so no pager hears of a read (I10).
        let (_plugged, _no_drain) = (self.map.gate.hold(ARENA, range), self.reclaim.hold_drains());
        let copies =
            backing.copies(block, copies & self.map.plugged_in(ARENA, block, range) & self.undisturbed(block))?;
        backing.copy_out(block, copies, &mut held);
        let unchanged = copies & !differing(&held, &saved, copies);
        unchanged.any().then(|| work(unchanged)).transpose()
    }
}
