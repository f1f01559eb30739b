//! Alloc: finding a gap from two hints, and locking it.
//!
//! It first tries the gap in which something of the section was last freed, by whichever arena, since
//! taking that back absorbs a discard. Otherwise it goes on from the section's frontier, and only at the
//! end of the range starts over. So it passes each interval once per lap, however many small holes
//! lie behind it. Both hints are relaxed: one that is stale or torn only lengthens the search.

use super::epoch::Pin;
use super::guard::Gap;
use super::{Guard, IntervalSkiplist};

use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, PageRange};

/// A section's.
#[derive(Default)]
pub(super) struct Hints {
    /// The start and the end of what is left of the last gap.
    freed: [AtomicU64; 2],
    frontier: AtomicU64,
}

impl Hints {
    pub(super) fn note_freed(&self, gap: PageRange) {
        self.freed[0].store(gap.start, Relaxed);
        self.freed[1].store(gap.end, Relaxed);
        // No interval lies between the two, so this passes none twice, and it keeps allocations together.
        if (gap.start..=gap.end).contains(&self.frontier.load(Relaxed)) {
            self.frontier.store(gap.start, Relaxed);
        }
    }
}

impl<V: Clone + Eq> IntervalSkiplist<V> {
    /// Maps `pages` free pages of one section, somewhere in `within`, to `value`.
    pub fn alloc(&self, arena: ArenaId, within: PageRange, pages: u64, value: V) -> Option<PageRange> {
        let mut guard = self.lock_gap(arena, within, pages)?;
        guard.map(guard.range(), Some(value));
        Some(guard.range())
    }

    /// The first half of Alloc: finds `pages` free pages in `within` and locks them. The search
    /// starts at hints, which follow allocations and move back when pages are freed.
    pub fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<Guard<'_, V>> {
        if pages == 0 {
            return None;
        }
        loop {
            let guard = Guard::lock_found(self, arena, |list, pin| list.choose_gap(pin, within, pages))?;
            if guard.is_vacant() {
                return Some(guard);
            }
        }
    }

    fn choose_gap<'p>(&'p self, pin: &'p Pin<'_, V>, within: PageRange, pages: u64) -> Option<Gap<'p, V>> {
        let search = |range: Option<PageRange>| self.find_gap(pin, range?.intersect(within)?, pages);
        // A search over several sections keeps its hints in the first.
        let Hints { freed, frontier } = &*self.sections.get(self.section_from(within.start))?.hints;
        let [start, end] = [0, 1].map(|side| freed[side].load(Relaxed));
        if end.saturating_sub(start) >= pages {
            let found = search(PageRange::between(start, end));
            freed[0].store(found.as_ref().map_or(end, |gap| gap.range.end), Relaxed);
            if found.is_some() {
                return found;
            }
        }
        let gap = search(PageRange::between(frontier.load(Relaxed), within.end)).or_else(|| search(Some(within)))?;
        frontier.store(gap.range.end, Relaxed);
        Some(gap)
    }

    /// The position of the section that holds `page`, or else of the next.
    fn section_from(&self, page: u64) -> usize {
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
