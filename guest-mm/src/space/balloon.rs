//! Inflate, deflate and free page reports.
//!
//! The page table's `ballooned` bits are the truth. A block whose bits are all set is also an
//! [`Extent::Ballooned`], and stops being one with its first deflated page.

use crate::addr::BlockId;
use crate::backing::FreedParts;
use crate::map::{Entry, Locked};
use crate::mask::Mask;
use crate::table::Pages;
use crate::{Arena, Error, Extent, Gfn, PageRange};

fn is_writable(entry: Entry) -> bool {
    entry.extent != Extent::ReadOnly
}

/// Turns the ballooned extents in `range` back into RAM.
fn unfold(guard: &mut Locked<'_>, range: PageRange) {
    guard.rewrite(range, |entry| if entry.extent == Extent::Ballooned { Entry::of_zeros(Extent::Ram) } else { entry });
}

impl Arena<'_> {
    /// Puts pages, in any order, into the balloon, and defers their discard. The guest must not use
    /// them again before [`Self::deflate`] has returned. A hugetlb page is discarded once all of it is in.
    ///
    /// Returns how many distinct pages it left alone because they are not writable memory.
    pub fn inflate(self, pages: &[Gfn]) -> u64 {
        let mode = self.space.map.two_level.local_write(self.id);
        let inflate = |(block, asked): (BlockId, Mask)| (asked & !self.balloon(block, asked, true)).count();
        let refused = Mask::group(pages).into_iter().map(inflate).sum();
        drop(mode);
        self.space
            .reclaim
            .drain_if_eager(pages.iter().map(|page| page.block()))
            .unwrap_or_else(&*self.space.on_failure);
        refused
    }

    /// For pages that the host does not back yet.
    pub(crate) fn restore_balloon(self, block: BlockId, mask: Mask) {
        let _mode = self.space.map.two_level.local_write(self.id);
        self.balloon(block, mask, false);
    }

    /// Returns those of the `asked` pages that are writable memory, and so went in.
    fn balloon(self, block: BlockId, asked: Mask, discards: bool) -> Mask {
        let mut guard = self.space.map.lock(self.id, block.range());
        let mut mask = Mask::NONE;
        guard.visit(block.range(), |range, entry| {
            if is_writable(entry) {
                mask |= asked & Mask::of(block, range);
            }
        });
        let mut whole = false;
        let mut enter = |pages: &mut Pages| {
            pages.ballooned |= mask;
            whole = (pages.ballooned & !pages.protected).is_full();
            mask
        };
        if !discards {
            self.space.table.update(self.id, block, |pages, _| enter(pages));
        } else if mask.any() {
            self.space.reclaim.defer_discard(self.id, block, enter);
        }
        if whole {
            guard.replace(block.range(), &guard.entries(block.range()), Some(Entry::of_zeros(Extent::Ballooned)));
        }
        // A whole block loses its source, and a hugetlb page all of its contents.
        self.space.dirty.mark_block(block, if whole { Mask::ALL } else { mask });
        mask
    }

    /// Takes pages out of the balloon, with unspecified contents. From its return on, no discard
    /// touches them. Pages that are not in the balloon are left as they are.
    pub fn deflate(self, pages: &[Gfn]) {
        let _mode = self.space.map.two_level.local_write(self.id);
        for (block, mask) in Mask::group(pages) {
            let mut guard = self.space.map.lock(self.id, block.range());
            if (self.space.table.read(block).0.ballooned & mask).any() {
                unfold(&mut guard, block.range());
                self.deflate_block(block, mask);
            }
        }
    }

    /// The caller holds the two-level lock in global write mode.
    pub(crate) fn deflate_all(self) {
        let all = self.space.map.layout.extent();
        let mut guard = self.space.map.lock(self.id, all);
        unfold(&mut guard, all);
        self.space.table.existing(all).for_each(|(block, mask)| self.deflate_block(block, mask));
    }

    fn deflate_block(self, block: BlockId, mask: Mask) {
        let mut taken = Mask::NONE;
        // The bits go first, so that no new bridge can keep the wait below going.
        self.space.table.update(self.id, block, |pages, _| {
            taken = pages.ballooned & mask;
            pages.ballooned &= !mask;
        });
        if taken.any() {
            self.space.dirty.mark_block(block, taken);
            self.space.reclaim.cancel_discard(self.id, block, taken);
            self.space.backings.of_block(block).note_given(&self.space.map, &self.space.table, self.id, block.range());
        }
    }

    /// Discards pages before it returns, for memory that the guest may reuse without asking: free
    /// page reports, and a balloon without `MUST_TELL_HOST`. They stay RAM, and read as zeros, or
    /// as the file does with [`Paging::File`](crate::Paging::File) and in a [lent](crate::AddressSpace::has_loans) block.
    ///
    /// A hugetlb page keeps its contents unless these ranges and the balloon cover all of it. Parts
    /// from several calls do not add up, since the guest may be using the earlier ones again.
    ///
    /// Returns how many pages it left alone because they are not writable memory.
    pub fn discard(self, ranges: &[PageRange]) -> Result<u64, Error> {
        let mut blocks = Vec::new();
        let mut accepted = 0;
        let mut parts = FreedParts::default();
        let backings = self.space.backings.iter();
        let inside = backings.flat_map(|backing| {
            ranges.iter().filter_map(move |range| Some((backing, range.intersect(backing.range())?)))
        });
        for (backing, range) in inside {
            let _mode = self.space.map.two_level.local_write(self.id);
            let mut guard = self.space.map.lock(self.id, range);
            for (range, entry) in guard.entries_where(range, is_writable) {
                // Before the discard is logged, so that a fill from the source is either discarded or not begun.
                if entry.source.is_some() {
                    guard.replace(range, &[(range, entry)], Some(Entry::of_zeros(entry.extent)));
                }
                accepted += range.pages();
                self.space.dirty.mark(range);
                backing.for_each_used_block(&self.space.table, range, |block, mask| {
                    let mask = parts.add(backing, block, mask);
                    self.space.reclaim.defer_discard(self.id, block, |_| mask);
                    blocks.push(block);
                });
            }
        }
        self.space.reclaim.drain_blocks(blocks)?;
        Ok(ranges.iter().map(|range| range.pages()).sum::<u64>() - accepted)
    }
}
