//! The paper's Alloc, which finds a gap and locks it in one traversal.

use super::guard::Gap;
use super::node::Pin;
use super::{Guard, IntervalSkiplist};
use crate::{ArenaId, PageRange};

impl<V: Clone + Eq> IntervalSkiplist<V> {
    /// Maps `pages` free pages of one section, somewhere in `within`, to `value`.
    pub fn alloc(&self, arena: ArenaId, within: PageRange, pages: u64, value: V) -> Option<PageRange> {
        let mut guard = self.lock_gap(arena, within, pages)?;
        guard.map(guard.range(), Some(value));
        Some(guard.range())
    }

    /// The first half of Alloc: finds `pages` free pages in `within` and locks them. The search
    /// starts at hints, which follow allocations and move back when pages are freed.
    #[inline(always)]
    pub fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<Guard<'_, V>> {
        loop {
            let guard = Guard::lock_found(self, arena, |list, pin| list.choose_gap(pin, within, pages))?;
            if guard.is_vacant() {
                return Some(guard);
            }
        }
    }

    fn choose_gap<'p>(&'p self, pin: &'p Pin<'_, V>, within: PageRange, pages: u64) -> Option<Gap<'p, V>> {
        let hints = &self.sections.get(self.section_from(within.start))?.hints;
        let first_fit = |range| self.find_gap(pin, range, pages).map(|gap| (gap.range, gap));
        Some(hints.choose(within, pages, first_fit)?.1)
    }

    /// The position of the section that holds `page`, or else of the next.
    pub(super) fn section_from(&self, page: u64) -> usize {
        self.bounds.partition_point(|bounds| bounds.end <= page)
    }

    /// The first `pages` free pages in `within`, as seen without a lock.
    fn find_gap<'p>(&'p self, pin: &'p Pin<'_, V>, within: PageRange, pages: u64) -> Option<Gap<'p, V>> {
        for section in self.section_from(within.start)..self.bounds.len() {
            let PageRange { mut start, end: limit } = within.intersect(self.bounds[section])?;
            let mut pred = self.sections[section].view(pin).last_ending_before(start);
            let mut last = pred;
            while let Some(end) = start.checked_add(pages).filter(|&end| end <= limit) {
                let Some(node) = last.link(0).node().filter(|node| node.start < end) else {
                    return Some(Gap { range: PageRange::raw(start, end), section, pred });
                };

                start = start.max(node.end);
                (pred, last) = (if last.end < start { last } else { pred }, node);
            }
        }
        None
    }
}
