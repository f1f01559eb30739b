//! Alloc: finding a gap from an arena's hints, and locking it.
//!
//! An arena first glances at what it has freed, since taking that back absorbs a discard. Then it
//! goes on from its frontier, and only at the end of the range starts over. So the search passes
//! each interval once per lap, however many small holes lie behind it.

use super::epoch::Pin;
use super::guard::Gap;
use super::{Guard, IntervalSkiplist};

use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::{ArenaId, Gfn, PageRange};

/// The intervals that a glance passes.
const GLANCE: usize = 8;

/// Relaxed throughout: a stale hint only lengthens the search.
#[derive(Default)]
pub(super) struct Hints {
    /// The lowest page that was freed in one section, and not looked at since.
    freed: AtomicU64,
    frontier: AtomicU64,
}

impl Hints {
    pub(super) fn freed(&self, section: PageRange, page: u64) {
        let known = self.freed.load(Relaxed);
        if page < known || !section.contains(Gfn(known)) {
            self.freed.store(page, Relaxed);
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
        let rest = |hint: &AtomicU64| {
            let from = hint.load(Relaxed);
            within.contains(Gfn(from)).then(|| PageRange::raw(from, within.end))
        };
        if let Some(rest) = rest(&hints.freed) {
            let found = self.find_gap(pin, rest, pages, GLANCE);
            hints.freed.store(found.as_ref().map_or_else(|&stop| stop, |gap| gap.range.end), Relaxed);
            if let Ok(gap) = found {
                return Some(gap);
            }
        }
        let search = |range| self.find_gap(pin, range, pages, usize::MAX).ok();
        let gap = rest(&hints.frontier).and_then(search).or_else(|| search(within))?;
        hints.frontier.store(gap.range.end, Relaxed);
        Some(gap)
    }

    /// The first `pages` free pages in `within`, as seen without a lock, or else where the search
    /// stopped. It passes at most `patience` intervals.
    fn find_gap<'p>(
        &'p self,
        pin: &'p Pin<'_, V>,
        within: PageRange,
        pages: u64,
        mut patience: usize,
    ) -> Result<Gap<'p, V>, u64> {
        for section in self.bounds.partition_point(|bounds| bounds.end <= within.start)..self.bounds.len() {
            let Some(PageRange { mut start, end: limit }) = within.intersect(self.bounds[section]) else { break };
            let mut pred = self.sections[section].view(pin).last_ending_before(start);
            let mut last = pred;
            while let Some(end) = start.checked_add(pages).filter(|&end| end <= limit) {
                let Some(node) = last.link(0).node().filter(|node| node.start < end) else {
                    return Ok(Gap { range: PageRange::raw(start, end), section, pred });
                };
                patience = patience.checked_sub(1).ok_or(start)?;
                start = start.max(node.end);
                (pred, last) = (if last.end < start { last } else { pred }, node);
            }
        }
        Err(within.end)
    }
}
