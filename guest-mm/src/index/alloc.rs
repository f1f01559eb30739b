//! Alloc: finding a gap from an arena's hints, and locking it.
//!
//! An arena first tries the gap in which it last freed something, since taking that back absorbs a
//! discard. Otherwise it goes on from its frontier, and only at the end of the range starts over. So
//! the search passes each interval once per lap, however many small holes lie behind it.

use super::epoch::Pin;
use super::guard::Gap;
use super::{Guard, IntervalSkiplist};

use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, PageRange};

/// Relaxed throughout: a hint that is stale or torn only lengthens the search.
#[derive(Default)]
pub(super) struct Hints {
    /// The start and the end of what is left of that gap.
    freed: [AtomicU64; 2],
    frontier: AtomicU64,
}

impl Hints {
    pub(super) fn freed(&self, gap: PageRange) {
        self.freed[0].store(gap.start, Relaxed);
        self.freed[1].store(gap.end, Relaxed);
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
    /// starts at the arena's hints, which follow its allocations and move back to what it frees.
    pub fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<Guard<'_, V>> {
        if pages == 0 {
            return None;
        }
        loop {
            let guard =
                Guard::lock_found(self, arena, |list, pin| list.choose_gap(pin, self.hints(arena), within, pages))?;
            if guard.is_vacant() {
                return Some(guard);
            }
        }
    }

    fn choose_gap<'p>(
        &'p self,
        pin: &'p Pin<'_, V>,
        hints: &Hints,
        within: PageRange,
        pages: u64,
    ) -> Option<Gap<'p, V>> {
        let search = |range: Option<PageRange>| self.find_gap(pin, range?.intersect(within)?, pages);
        let [start, end] = [0, 1].map(|side| hints.freed[side].load(Relaxed));
        if end.saturating_sub(start) >= pages {
            let found = search(PageRange::between(start, end));
            hints.freed[0].store(found.as_ref().map_or(end, |gap| gap.range.end), Relaxed);
            if found.is_some() {
                return found;
            }
        }
        let gap =
            search(PageRange::between(hints.frontier.load(Relaxed), within.end)).or_else(|| search(Some(within)))?;
        hints.frontier.store(gap.range.end, Relaxed);
        Some(gap)
    }

    /// The first `pages` free pages in `within`, as seen without a lock.
    fn find_gap<'p>(&'p self, pin: &'p Pin<'_, V>, within: PageRange, pages: u64) -> Option<Gap<'p, V>> {
        for section in self.bounds.partition_point(|bounds| bounds.end <= within.start)..self.bounds.len() {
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
