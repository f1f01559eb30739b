//! A tree under the range locks of Kogan, Dice and Issa, with their speculative path.
//!
//! A query read-locks the range that it looks at. A change first write-locks just its own range and
//! the page on either side. If it then finds that the tree's shape must change, it lets go and locks
//! the whole range of keys.
//!
//! A guard cannot let go in that way, and queries must not wait for it. So guards have a second lock.
//!
//! Lock order: `transactions`, then `nodes`. Nobody waits for anything while it holds `nodes`.

// The range lock guards the tree, which the compiler cannot know.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

use super::tree::Tree;
use super::{Census, Index, Transaction, Value, assert_locked};
use crate::range_lock::{RangeGuard, RangeLock};
use crate::sabotage::Sabotage;
use crate::{ArenaId, Gfn, PageRange};

const EVERYTHING: PageRange = PageRange::raw(0, u64::MAX);

pub(super) struct Ranged {
    transactions: RangeLock,
    nodes: RangeLock,
    tree: UnsafeCell<Tree>,
}

// SAFETY: `Tree` is `Send` and `Sync`, and `with` and `restructure` keep to the rules of references.
unsafe impl Sync for Ranged {}

impl Ranged {
    pub(super) fn new(_sections: &[PageRange], arenas: usize) -> Self {
        Self { transactions: RangeLock::new(arenas), nodes: RangeLock::new(arenas), tree: UnsafeCell::default() }
    }

    fn with<R>(&self, arena: ArenaId, range: PageRange, writes: bool, work: impl FnOnce(&Tree) -> R) -> R {
        let _held = if writes { self.nodes.write(arena, range) } else { self.nodes.read(arena, range) };
        // SAFETY: every range overlaps `EVERYTHING`, so `restructure` is not running.
        work(unsafe { &*self.tree.get() })
    }

    fn restructure(&self, arena: ArenaId, range: PageRange, value: Option<Value>) {
        let _held = self.nodes.write(arena, EVERYTHING);
        // SAFETY: every other use of the tree holds a range of `nodes`.
        unsafe { &mut *self.tree.get() }.set(range, value);
    }
}

impl Index for Ranged {
    type Guard<'a> = Guard<'a>;

    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        let (range, value) = self.with(arena, reach, false, |tree| tree.find(page, reach))?;
        // What lies outside the lock may have been moving.
        Some((range.intersect(reach)?, value))
    }

    fn lock(&self, arena: ArenaId, range: PageRange) -> Guard<'_> {
        Guard { index: self, arena, held: self.transactions.write(arena, range) }
    }

    fn check(&self) -> Result<Census, String> {
        let census = self.with(ArenaId(0), EVERYTHING, false, Tree::check)?;
        Ok(Census { retired: self.transactions.check()? + self.nodes.check()?, ..census })
    }
}

pub(super) struct Guard<'a> {
    index: &'a Ranged,
    arena: ArenaId,
    held: RangeGuard<'a>,
}

impl Transaction for Guard<'_> {
    fn range(&self) -> PageRange {
        self.held.range()
    }

    fn visit(&self, within: PageRange, mut visit: impl FnMut(PageRange, Value)) {
        if let Some(within) = within.intersect(self.range()) {
            let intervals = self.index.with(self.arena, within, false, |tree| tree.intervals(within));
            intervals.for_each(|(range, value)| visit(range, value));
        }
    }

    fn map(&mut self, range: PageRange, value: Option<Value>) {
        assert_locked(self.range(), range);
        if Sabotage::TornMap.is_on() {
            self.index.restructure(self.arena, range, None);
        }
        let with_neighbours = PageRange::raw(range.start.saturating_sub(1), range.end + 1);
        if !self.index.with(self.arena, with_neighbours, true, |tree| tree.try_set_in_place(range, value)) {
            self.index.restructure(self.arena, range, value);
        }
    }
}
