//! What the address space keeps in its index: each range's state, and where its bytes come from.

use smallvec::SmallVec;

use crate::index::{AnyGuard, Transaction, Value};
use crate::refcache::Weak;
use crate::space::Core;
use crate::{ArenaId, Gfn, PageRange, index::Index};

/// What a plugged range is. An unplugged range has no extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// Memory that reads as zeros, or as its [`Source`](crate::Source), until it is written. Single
    /// pages of it may be in the balloon.
    Ram,
    /// The same, protected against writes.
    ReadOnly,
    /// Memory that went into the balloon as whole 2 MiB blocks.
    Ballooned,
}

/// The same for all of its pages, so that ranges split and merge without being rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) extent: Extent,
    /// Has one link for each page. `None` for zeros.
    pub(crate) source: Option<Weak>,
}

impl Entry {
    pub(crate) const fn of_zeros(extent: Extent) -> Self {
        Self { extent, source: None }
    }
}

impl From<Entry> for Value {
    fn from(entry: Entry) -> Self {
        Self::new(entry.source.map_or(0, Weak::to_bits) << 2 | entry.extent as u64)
    }
}

impl From<Value> for Entry {
    #[inline]
    fn from(value: Value) -> Self {
        let extent = match value.get() & 3 {
            0 => Extent::Ram,
            1 => Extent::ReadOnly,
            _ => Extent::Ballooned,
        };
        Self { extent, source: Weak::from_bits(value.get() >> 2) }
    }
}

pub(crate) type Entries = SmallVec<[(PageRange, Entry); 4]>;

impl Core {
    /// The extent that holds `page`, whole within `reach`. It waits for no transaction.
    #[inline]
    pub(crate) fn query(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Entry)> {
        let (range, value) = self.index.find(arena, page, reach)?;
        range.contains(page).then(|| (range, value.into()))
    }

    /// Every extent, cut at the sections' ends whatever the index does. Consistent only while nobody
    /// writes.
    pub(crate) fn entries(&self) -> Vec<(PageRange, Entry)> {
        let intervals = self.layout.sections.iter().flat_map(|&section| self.index.intervals(ArenaId(0), section));
        intervals.map(|(range, value)| (range, value.into())).collect()
    }

    #[inline(always)]
    pub(crate) fn lock(&self, arena: ArenaId, range: PageRange) -> Locked<'_> {
        Locked { core: self, arena, guard: self.index.lock(arena, range) }
    }

    #[inline(always)]
    pub(crate) fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<Locked<'_>> {
        Some(Locked { core: self, arena, guard: self.index.lock_gap(arena, within, pages)? })
    }
}

/// A locked range of the index. Its changes keep the sources' links right.
pub(crate) struct Locked<'s> {
    core: &'s Core,
    arena: ArenaId,
    guard: AnyGuard<'s>,
}

impl Locked<'_> {
    pub(crate) fn range(&self) -> PageRange {
        self.guard.range()
    }

    /// Ascending, and cut to `within`. `visit` must not call the index.
    pub(crate) fn visit(&self, within: PageRange, mut visit: impl FnMut(PageRange, Entry)) {
        self.guard.visit(within, |range, value| visit(range, value.into()));
    }

    pub(crate) fn entries(&self, within: PageRange) -> Entries {
        self.entries_where(within, |_| true)
    }

    pub(crate) fn entries_where(&self, within: PageRange, wanted: impl Fn(Entry) -> bool) -> Entries {
        let mut entries = Entries::new();
        self.visit(within, |range, entry| {
            if wanted(entry) {
                entries.push((range, entry));
            }
        });
        entries
    }

    /// Gives `range`, which holds the `old` entries, a new one or none.
    pub(crate) fn replace(&mut self, range: PageRange, old: &[(PageRange, Entry)], new: Option<Entry>) {
        let link = |source: Option<Weak>, pages: i64| {
            source.into_iter().for_each(|source| self.core.sources.local(self.arena).link(source, pages));
        };
        // A source is linked for as long as a query can find it.
        link(new.and_then(|new| new.source), range.pages() as i64);
        self.guard.map(range, new.map(Value::from));
        old.iter().for_each(|(range, entry)| link(entry.source, -(range.pages() as i64)));
    }

    /// Passes each entry in `range` through `change`.
    pub(crate) fn rewrite(&mut self, range: PageRange, change: impl Fn(Entry) -> Entry) {
        for (range, old) in self.entries_where(range, |old| change(old) != old) {
            self.replace(range, &[(range, old)], Some(change(old)));
        }
    }
}
