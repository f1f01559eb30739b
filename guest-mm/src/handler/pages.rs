//! What is known of one monitor's pages, and which of them a fault should bring in.

use std::collections::BTreeMap;

use super::regions::Placement;
use crate::addr::BlockId;
use crate::fault::window::{self, Stream};
use crate::mask::Mask;
use crate::{Gfn, PageRange};

#[derive(Clone, Copy, Default)]
pub(super) struct Block {
    /// Only a hint: a discard takes a page that was filled just after its event was read.
    pub(super) resident: Mask,
    /// Zeros from now on, whenever they are absent.
    pub(super) removed: Mask,
    /// As in [`Stream`].
    pub(super) streak: u8,
    /// The fills of a hugetlb page in a row that the host has called needless.
    pub(super) skips: u16,
}

impl Block {
    /// What may be filled unasked. A removed page is probably in the balloon.
    pub(super) fn untouched(self) -> Mask {
        !self.resident & !self.removed
    }
}

#[derive(Default)]
pub(super) struct Pages(BTreeMap<BlockId, Block>);

impl Pages {
    pub(super) fn of(&self, block: BlockId) -> Block {
        self.0.get(&block).copied().unwrap_or_default()
    }

    pub(super) fn entry(&mut self, block: BlockId) -> &mut Block {
        self.0.entry(block).or_default()
    }

    pub(super) fn remove(&mut self, range: PageRange) {
        for (block, mask) in Mask::per_block(range) {
            let block = self.entry(block);
            block.resident &= !mask;
            block.removed |= mask;
        }
    }

    /// The pages of its block to fill for a fault on `page`, and the stream that the fault belongs to.
    pub(super) fn window(&self, region: Placement, page: Gfn) -> (Mask, Option<Stream>) {
        let (block, offset) = (self.of(page.block()), page.offset());
        if region.is_huge() || block.resident.has(offset) {
            return (alone(region, page), None);
        }
        let reused = block.removed.has(offset);
        let free = if reused { block.removed & !block.resident } else { block.untouched() };
        let free = free & Mask::of(page.block(), region.pages);
        let full = |block| Some(self.of(block)).filter(|block| block.resident.is_full()).map(|block| block.streak);
        match Stream::detect_by(page, full) {
            Some(stream) => (free, (!reused).then_some(stream)),
            None => (Mask::span(window::small(offset, block.resident, free)), None),
        }
    }
}

/// The host page that holds `page`.
pub(super) fn alone(region: Placement, page: Gfn) -> Mask {
    if region.is_huge() { Mask::ALL } else { Mask::of(page.block(), page.range()) }
}
