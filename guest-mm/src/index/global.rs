//! The baseline: one reader-writer lock around a tree.
//!
//! A guard holds it in the upgradable mode, which excludes every other guard and lets queries in. It
//! upgrades for the length of each change.

use super::tree::Tree;
use super::{Census, Index, Transaction, Value, assert_locked};
use crate::sabotage::Sabotage;
use crate::sync::{CachePadded, RwLock, RwLockUpgradableReadGuard};
use crate::{ArenaId, Gfn, PageRange};

pub(super) struct Global(CachePadded<RwLock<Tree>>);

impl Global {
    pub(super) fn new(_sections: &[PageRange], _arenas: usize) -> Self {
        Self(CachePadded::default())
    }
}

impl Index for Global {
    type Guard<'a> = Guard<'a>;

    fn find(&self, _: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        self.0.read().find(page, reach)
    }

    fn lock(&self, _: ArenaId, range: PageRange) -> Guard<'_> {
        Guard { tree: self.0.upgradable_read(), range }
    }

    fn check(&self) -> Result<Census, String> {
        self.0.read().check()
    }
}

pub(super) struct Guard<'a> {
    tree: RwLockUpgradableReadGuard<'a, Tree>,
    range: PageRange,
}

impl Transaction for Guard<'_> {
    fn range(&self) -> PageRange {
        self.range
    }

    fn visit(&self, within: PageRange, mut visit: impl FnMut(PageRange, Value)) {
        if let Some(within) = within.intersect(self.range) {
            self.tree.intervals(within).for_each(|(range, value)| visit(range, value));
        }
    }

    fn map(&mut self, range: PageRange, value: Option<Value>) {
        assert_locked(self.range, range);
        if Sabotage::TornMap.is_on() {
            self.tree.with_upgraded(|tree| tree.set(range, None));
        }
        self.tree.with_upgraded(|tree| tree.set(range, value));
    }
}
