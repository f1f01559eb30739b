//! Keeps huge pages off the blocks that have holes, under kernel paging.
//!
//! With no pager to prevent it, a touch or khugepaged would back all of a block that is partly in the balloon or
//! unplugged. The advice against that splits the host's mapping, and a process may have only so many. So it is given
//! for a chunk of blocks at a time, which in a space of up to 16 GiB is one block. A huge page that is there stays.
//!
//! Lock order: a range of the index, the drain, this, one block of the page table.

use std::collections::BTreeSet;

use super::Backing;
use super::mode::Mode;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::Advice;
use crate::map::Map;
use crate::mask::Mask;
use crate::sync::Mutex;
use crate::table::{Attachment, PageTable};
use crate::{ArenaId, PageRange, PageSize, Paging, RegionKind};

/// An eighth of Linux's default for `vm.max_map_count`.
const MAX_CHUNKS: u64 = 8192;

pub(super) struct Holes {
    chunk_blocks: u64,
    holed: Mutex<BTreeSet<u64>>,
}

impl Holes {
    /// For a region of a space that has `total_pages`. `None` where no huge page can come unasked, as in a pool.
    pub(super) fn new(mode: Mode, kind: RegionKind, total_pages: u64) -> Option<Self> {
        let holes = || Self { chunk_blocks: total_pages.div_ceil(BLOCK_PAGES * MAX_CHUNKS), holed: Mutex::default() };
        (mode.paging == Paging::Kernel && mode.transparent && kind != RegionKind::Pool).then(holes)
    }
}

impl Backing {
    /// For pages that the guest has been given, by a plug or a deflate.
    pub(crate) fn note_given(&self, map: &Map, table: &PageTable<impl Attachment>, arena: ArenaId, range: PageRange) {
        if self.holes.is_some() {
            range.blocks().for_each(|block| self.note_holes(map, table, arena, block, Mask::NONE));
        }
    }

    /// For a block of which the `discarded` pages are about to go.
    pub(crate) fn note_holes(
        &self,
        map: &Map,
        table: &PageTable<impl Attachment>,
        arena: ArenaId,
        block: BlockId,
        discarded: Mask,
    ) {
        let Some(holes) = &self.holes else { return };
        let mut holed = holes.holed.lock();
        let usable = map.plugged_in(arena, block, self.clip(block)) & !table.read(block).0.ballooned;
        if !usable.any() {
            return;
        }
        let first = block.0 / holes.chunk_blocks * holes.chunk_blocks;
        let chunk = PageRange::raw(first * BLOCK_PAGES, (first + holes.chunk_blocks) * BLOCK_PAGES);
        let chunk = chunk.intersect(self.range()).expect("both have the block");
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
        let is_wanted = self.mode().page_size == PageSize::Transparent || self.mode().features.huge_by_default;
        let advice = match (was_small, is_small(&holed)) {
            (false, true) => Advice::SmallPages,
            (true, false) if is_wanted => Advice::HugePages,
            _ => return,
        };
        // A host that has no mapping to spare may refill the hole, which costs memory and changes no content.
        let _ = self.span(chunk).advise(advice);
    }
}
