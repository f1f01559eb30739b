//! Keeps huge pages off the blocks that have holes, under kernel paging.
//!
//! With no pager to prevent it, a touch or khugepaged would back all of a block that is partly in the balloon or
//! unplugged. The advice against that splits the host's mapping, and a process may have only so many. So it is given
//! for a chunk of blocks at a time, which in a space of up to 16 GiB is one block. A huge page that is there stays.
//!
//! Lock order: a range of the index, the drain, this, one block of the page table.

use std::collections::BTreeSet;

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::{Advice, Host};
use crate::space::Core;
use crate::sync::Mutex;
use crate::table::Mask;
use crate::{ArenaId, PageRange, PageSize, Paging, Region, RegionKind};

/// An eighth of Linux's default for `vm.max_map_count`.
const MAX_CHUNKS: u64 = 8192;

pub(crate) struct Holes {
    chunk_blocks: u64,
    holed: Mutex<BTreeSet<u64>>,
}

impl Holes {
    /// `None` where no huge page can come unasked.
    pub(crate) fn new(host: &Host, regions: &[Region]) -> Option<Self> {
        let blocks: u64 = regions.iter().map(|region| region.range.pages().div_ceil(BLOCK_PAGES)).sum();
        let holes = || Self { chunk_blocks: blocks.div_ceil(MAX_CHUNKS), holed: Mutex::default() };
        (host.paging == Paging::Kernel && host.transparent).then(holes)
    }
}

impl Core {
    /// For a block whose plugged or ballooned pages have changed, or of which the `discarded` ones are about to go.
    pub(crate) fn review_holes(&self, arena: ArenaId, block: BlockId, discarded: Mask) {
        let Some(holes) = &self.holes else { return };
        let pages = self.host.clip(block);
        // A pool has small pages throughout.
        let Some(region) = self.layout.region(pages.first()).filter(|region| region.kind != RegionKind::Pool) else {
            return;
        };
        let mut holed = holes.holed.lock();
        let plugged =
            self.index.intervals(arena, pages).fold(Mask::NONE, |mask, (range, _)| mask | Mask::of(block, range));
        let usable = plugged & !self.table.read(block).0.ballooned;
        if !usable.any() {
            return;
        }
        let first = block.0 / holes.chunk_blocks * holes.chunk_blocks;
        let chunk = PageRange::raw(first * BLOCK_PAGES, (first + holes.chunk_blocks) * BLOCK_PAGES);
        let chunk = chunk.intersect(region.range).expect("both have the block");
        let is_small = |holed: &BTreeSet<u64>| {
            holed.range(chunk.start / BLOCK_PAGES..chunk.end.div_ceil(BLOCK_PAGES)).next().is_some()
        };
        let was_small = is_small(&holed);
        if usable.is_full() && (discarded.is_full() || !discarded.any()) {
            holed.remove(&block.0);
        } else {
            holed.insert(block.0);
        }
        // No advice means "as the host likes", so huge pages come back only where they are known to be wanted.
        let is_wanted = self.host.page_size == PageSize::Transparent || self.host.features.huge_by_default;
        let advice = match (was_small, is_small(&holed)) {
            (false, true) => Advice::SmallPages,
            (true, false) if is_wanted => Advice::HugePages,
            _ => return,
        };
        // A host that has no mapping to spare may refill the hole, which costs memory and changes no content.
        let _ = self.host.span(chunk).advise(advice);
    }
}
