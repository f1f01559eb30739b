//! Alloc: the policy that every design follows, and a search that needs only [`Index`].
//!
//! It first tries to overlap what was last freed in the section, by whichever arena, since taking that
//! back absorbs a discard and saves a fault. Otherwise it goes on from the section's frontier, and only at
//! the end of the range starts over. So it passes each interval once per lap, however many small holes
//! lie behind it. Both hints are relaxed: one that is stale or torn only lengthens the search.

use super::{Index, Transaction};
use crate::addr::overlapping;
use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, PageRange};

/// A section's. A search over several sections keeps its hints in the first.
#[derive(Default)]
pub(super) struct Hints {
    /// The start and the end of what is left of the last freed range.
    freed: [AtomicU64; 2],
    frontier: AtomicU64,
}

impl Hints {
    pub(super) fn note_freed(&self, range: PageRange) {
        self.freed[0].store(range.start, Relaxed);
        self.freed[1].store(range.end, Relaxed);
        // No interval lies between the two, so this passes none twice, and it keeps allocations together.
        if (range.start..=range.end).contains(&self.frontier.load(Relaxed)) {
            self.frontier.store(range.start, Relaxed);
        }
    }

    /// Picks `pages` pages in `within`. `first_fit` finds them in a range, with whatever it needs to
    /// lock them.
    #[inline]
    pub(super) fn choose<T>(
        &self,
        within: PageRange,
        pages: u64,
        first_fit: impl Fn(PageRange) -> Option<(PageRange, T)>,
    ) -> Option<(PageRange, T)> {
        let search = |start, end| first_fit(PageRange::between(start, end)?.intersect(within)?);
        let [start, end] = [0, 1].map(|side| self.freed[side].load(Relaxed));
        let slack = pages.checked_sub(1)?;
        if start < end {
            let found = search(start.saturating_sub(slack), end.saturating_add(slack));
            self.freed[0].store(found.as_ref().map_or(end, |gap| gap.0.end), Relaxed);
            if found.is_some() {
                return found;
            }
        }
        let gap = search(self.frontier.load(Relaxed), within.end).or_else(|| first_fit(within))?;
        self.frontier.store(gap.0.end, Relaxed);
        Some(gap)
    }
}

/// Alloc for an index that has none of its own.
pub(super) struct Allocator {
    sections: Box<[PageRange]>,
    hints: Box<[CachePadded<Hints>]>,
}

impl Allocator {
    pub(super) fn new(sections: &[PageRange]) -> Self {
        Self { sections: sections.into(), hints: sections.iter().map(|_| CachePadded::default()).collect() }
    }

    pub(super) fn note_freed(&self, range: PageRange) {
        for position in overlapping(&self.sections, range) {
            self.sections[position].intersect(range).into_iter().for_each(|part| self.hints[position].note_freed(part));
        }
    }

    #[inline(never)]
    pub(super) fn lock_gap<'i, I: Index>(
        &self,
        index: &'i I,
        arena: ArenaId,
        within: PageRange,
        pages: u64,
    ) -> Option<I::Guard<'i>> {
        let hints = self.hints[overlapping(&self.sections, within)].first()?;
        let first_fit = |range| Some((self.first_fit(index, arena, range, pages)?, ()));
        loop {
            let (gap, ()) = hints.choose(within, pages, first_fit)?;
            let (guard, mut vacant) = (index.lock(arena, gap), true);
            guard.visit(gap, |_, _| vacant = false);
            if vacant {
                return Some(guard);
            }
        }
    }

    fn first_fit(&self, index: &impl Index, arena: ArenaId, within: PageRange, pages: u64) -> Option<PageRange> {
        self.sections[overlapping(&self.sections, within)].iter().find_map(|section| {
            let PageRange { mut start, end: limit } = section.intersect(within)?;
            loop {
                let wanted = PageRange::raw(start, start.checked_add(pages).filter(|&end| end <= limit)?);
                let Some((taken, _)) = index.find(arena, wanted.first(), wanted) else { return Some(wanted) };
                start = taken.end;
                // It may have been cut to the reach, and go on for a long way.
                if start >= wanted.end && start < limit {
                    let rest = PageRange::raw(start - 1, limit);
                    let whole = index.find(arena, rest.first(), rest).filter(|found| found.0.contains(rest.first()));
                    start = whole.map_or(start, |found| found.0.end);
                }
            }
        })
    }
}
