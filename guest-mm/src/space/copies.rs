//! Private copies of an image's pages that still hold the image's bytes.
//!
//! Many a copy is made for no write at all. The processor walks a guest's page tables as a writer, and so do KVM's workers fault.
//! Other writes are undone, as those to a lock are.

use std::os::unix::fs::FileExt;

use vm_memory::Bytes;

use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::PAGE;
use crate::mask::Mask;
use crate::table::CopyState;
use crate::{AddressSpace, ArenaId, BlockPages, ByteSize, Error};

const ARENA: ArenaId = ArenaId(0);

impl AddressSpace {
    /// Looks for such copies, a block at a time, where memory is [`Paging::File`](crate::Paging::File) or
    /// [`Paging::SharedImage`](crate::Paging::SharedImage). The guest may run. It reads each page that is private.
    pub fn needless_copies(&self) -> impl Iterator<Item = Result<BlockPages, Error>> {
        let mapped = self.backings.iter().filter(|backing| backing.maps_an_image());
        let blocks = mapped.flat_map(|backing| backing.range().blocks());
        let found = blocks.map(|block| Ok(BlockPages { block, mask: self.unchanged(block, Mask::ALL)? }));
        found.filter(|found| !found.as_ref().is_ok_and(|pages| !pages.mask.any()))
    }

    /// Puts the image's own pages in the place of those of `pages` that are still such copies, and returns how much that frees.
    /// Nobody may touch or change guest memory during the call, and the contents stay as they are.
    pub fn share_again(&self, BlockPages { block, mask }: BlockPages) -> Result<ByteSize, Error> {
        let (unchanged, _no_drain) = (self.unchanged(block, mask)?, self.reclaim.hold_drains());
        let (backing, mask) = (self.backings.of_block(block), unchanged & self.undisturbed(block));
        if !mask.any() {
            return Ok(ByteSize::ZERO);
        }
        self.reclaim.in_turn(|| backing.discard(&Vec::from_iter(mask.ranges(block))))?;
        if backing.is_trapped() {
            // They stay charged, as they were before their first write.
            self.table.update(ARENA, block, |_, flags| flags.has_credit = true);
            self.budget.note_credit();
            backing.map_shared(block, mask, false)?;
        }
        Ok(ByteSize::from_pages(mask.count()))
    }

    /// The pages of `block` that nobody works on, and that are neither write-protected nor given back.
    fn undisturbed(&self, block: BlockId) -> Mask {
        let (pages, flags) = self.table.read(block);
        let is_steady = flags.copy == CopyState::Done && !flags.protection_locked && !flags.is_delegated;
        let taken = pages.busy() | pages.pending | pages.ballooned | pages.barred | pages.unwritable();
        if is_steady { self.backings.of_block(block).maybe_resident(pages.resident) & !taken } else { Mask::NONE }
    }

    fn unchanged(&self, block: BlockId, mask: Mask) -> Result<Mask, Error> {
        let backing = self.backings.of_block(block);
        let (copies, mut found) = (backing.copies(block, mask & self.undisturbed(block))?, Mask::NONE);
        let Some(image) = backing.image() else { return Ok(found) };
        let (mut held, mut saved) = ([0; PAGE], [0; PAGE]);
        for page in copies.runs().flatten().map(|offset| block.page(offset)) {
            let read = image.file().read_exact_at(&mut saved, image.layout.offset(page));
            read.map_err(host_call("read the image of", page.range()))?;
            if self.arena(ARENA).access().read_slice(&mut held, page.gpa().into()).is_ok() && held == saved {
                found.insert(page.offset());
            }
        }
        Ok(found)
    }
}
