//! How much to fill for one fault. Which pages are resident is all that this remembers, so the faults
//! of many vCPUs may interleave in any way.

use std::ops::Range;

use crate::addr::BLOCK_PAGES;
use crate::backing::Backings;
use crate::cold::Table;
use crate::mask::Mask;
use crate::{Gfn, PageRange, addr::BlockId};

const LAST: usize = BLOCK_PAGES as usize - 1;
/// A delegated block with so many pages counts as full: a pager would have filled its gaps along with their neighbours.
const DENSE: u64 = BLOCK_PAGES / 8 * 7;
/// The most huge frames that one fault brings in.
pub(super) const MAX_FRAMES: usize = 8;

/// An extent of up to so many pages is an allocation that was asked for by size, and is filled whole.
pub(super) const SMALL_EXTENT: u64 = 16;

/// How much of an extent a fault must see: its part of the block, and whether it is small.
pub(super) fn reach(block: BlockId) -> PageRange {
    PageRange::raw(block.range().start.saturating_sub(SMALL_EXTENT), block.range().end + SMALL_EXTENT)
}

/// Whether the fill for a fault on `page` can hold `other`.
pub(super) fn may_reach(page: Gfn, other: Gfn) -> bool {
    (page.block().0..page.block().0 + MAX_FRAMES as u64).contains(&other.block().0)
}

/// The small pages to fill for a fault at `offset`: one for a scattered touch, more along a run of
/// resident pages, and more where the block is dense. They are a run of `free` that holds `offset`.
pub(crate) fn small(offset: usize, resident: Mask, free: Mask) -> Range<usize> {
    let aligned = match resident.count() {
        0..64 => 1,
        64..192 => 4,
        _ => 16,
    };
    let base = offset / aligned * aligned;
    let wanted = Mask::span(base..base + aligned) | along(offset, resident);
    (free & wanted).run_at(offset).unwrap_or(offset..offset + 1)
}

/// From `offset` on, as far as a run of `known` pages that leads up to it is long, in either direction.
pub(super) fn along(offset: usize, known: Mask) -> Mask {
    let run =
        |at: Option<usize>| at.filter(|&at| at <= LAST).and_then(|at| known.run_at(at)).map_or(0, |run| run.len());
    let (below, above) = (run(offset.checked_sub(1)), run(Some(offset + 1)));
    Mask::span((offset + 1).saturating_sub(above.max(1))..(offset + below.max(1)).min(LAST + 1))
}

/// Evidence that a fault is a stream entering a new block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stream {
    /// How many full blocks lie behind it, ascending.
    pub(crate) streak: u8,
}

impl Stream {
    pub(super) fn detect(table: &Table, backings: &Backings, page: Gfn) -> Option<Self> {
        Self::detect_by(page, |block| {
            let (pages, flags) = table.read(block);
            let is_dense = || backings.of_block(block).in_core(block).is_ok_and(|backed| backed.count() >= DENSE);
            (pages.resident.is_full() && (!flags.is_delegated || is_dense())).then_some(flags.streak)
        })
    }

    /// A stream enters a block at either end, close to a block that is full. Linux hands out pairs
    /// of blocks in descending order, so close means up to two away. `full` gives a full block's streak.
    pub(crate) fn detect_by(page: Gfn, full: impl Fn(BlockId) -> Option<u8>) -> Option<Self> {
        if ![0, LAST].contains(&page.offset()) {
            return None;
        }
        [-1, 1, 2, -2].into_iter().find_map(|distance| {
            let streak = full(BlockId(page.block().0.checked_add_signed(distance)?))?;
            Some(Self { streak: if distance == -1 { streak.saturating_add(1) } else { 0 } })
        })
    }

    /// Runs ahead by an eighth of the way so far, which bounds the waste when the stream ends.
    pub(crate) fn frames(self) -> usize {
        (1 + usize::from(self.streak) / 8).min(MAX_FRAMES)
    }
}
