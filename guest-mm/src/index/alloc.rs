//! Alloc: the policy that every design follows, and a search that needs only [`Index`].
//!
//! It first tries the gap in which something of the section was last freed, by whichever arena, since
//! taking that back absorbs a discard. Otherwise it goes on from the section's frontier, and only at the
//! end of the range starts over. So it passes each interval once per lap, however many small holes
//! lie behind it. Both hints are relaxed: one that is stale or torn only lengthens the search.

use super::{Index, Transaction};
use crate::addr::overlapping;
use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, PageRange};

/// A section's. A search over several sections keeps its hints in the first.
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

    /// Picks `pages` pages in `within`. `first_fit` finds them in a range, with whatever it needs to
    /// lock them. The last gap may reach `slack` pages further on each side than was noted.
    #[inline]
    pub(super) fn choose<T>(
        &self,
        within: PageRange,
        (pages, slack): (u64, u64),
        first_fit: impl Fn(PageRange) -> Option<(PageRange, T)>,
    ) -> Option<(PageRange, T)> {
        let search = |start, end| first_fit(PageRange::between(start, end)?.intersect(within)?);
        let [start, end] = [0, 1].map(|side| self.freed[side].load(Relaxed));
        if start < end && (end - start).saturating_add(slack) >= pages {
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

    /// It knows only the freed range, and not the gap around it, so the search looks to either side.
    pub(super) fn note_freed(&self, range: PageRange) {
        self.hints[overlapping(&self.sections, range)].iter().for_each(|hints| hints.note_freed(range));
    }

    #[inline(never)]
    pub(super) fn lock_gap<'i, I: Index>(
        &self,
        index: &'i I,
        arena: ArenaId,
        within: PageRange,
        pages: u64,
    ) -> Option<I::Guard<'i>> {
        let slack = pages.checked_sub(1)?;
        let hints = self.hints[overlapping(&self.sections, within)].first()?;
        let first_fit = |range| Some((self.first_fit(index, arena, range, pages)?, ()));
        loop {
            let (gap, ()) = hints.choose(within, (pages, slack), first_fit)?;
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
                match index.find(arena, wanted.first(), wanted) {
                    Some((taken, _)) => start = taken.end,
                    None => return Some(wanted),
                }
            }
        })
    }
}
