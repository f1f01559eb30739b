//! The map: what each range is, where its first bytes come from, and the locks under which that changes.
//!
//! Lock order: the gate that keeps devices out of a range, the two-level lock, ranges of the index (ascending).

mod layout;

use std::time::Duration;

use smallvec::SmallVec;

use crate::addr::BlockId;
use crate::counter::Counter;
use crate::gate::Gate;
use crate::index::{AnyGuard, AnyIndex, Index, Transaction, Value};
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::source::Sources;
use crate::two_level::TwoLevelLock;
use crate::{ArenaId, ByteSize, Config, Extent, Gfn, PageRange, Source};
use layout::Layout;

/// What the index holds for a range. It is the same for all of its pages, so that ranges split and merge without being rewritten.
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

/// What a range reads as until it is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Zeros,
    /// The memory file of the restore.
    Image,
    Source(Weak),
}

pub(crate) struct Map {
    pub(crate) layout: Layout,
    pub(crate) index: AnyIndex,
    pub(crate) sources: Sources,
    /// The memory file as a source, where pagers fill from it. It has a link for good.
    pub(crate) image: Option<Weak>,
    pub(crate) two_level: TwoLevelLock,
    pub(crate) gate: Gate,
    /// How long a change waits at the gate.
    pub(crate) access_wait: Duration,
    pub(crate) plugged: Counter,
}

impl Map {
    /// With nothing plugged, for so many `arenas` in all.
    pub(crate) fn new(config: &Config, arenas: usize, image: Option<Box<dyn Source>>) -> Self {
        let layout = Layout::new(config);
        let sources = Sources::new(arenas);
        let image = image.map(|image| {
            let source = sources.insert(ArenaId(0), image);
            sources.local(ArenaId(0)).link(source.weak(), 1);
            source.weak()
        });
        let plug_limit = config.plug_limit.unwrap_or(ByteSize::new(u64::MAX));
        Self {
            index: AnyIndex::new(config.index, &layout.sections, arenas),
            sources,
            image,
            two_level: TwoLevelLock::new(if config.mechanisms.local_locks { arenas } else { 1 }),
            gate: Gate::new(&layout.sections, config.arenas.get()),
            access_wait: config.access_wait,
            plugged: Counter::limited(config.arenas.get(), plug_limit.pages())
                .batched(config.mechanisms.scalable_counter),
            layout,
        }
    }

    pub(crate) fn origin(&self, entry: Entry) -> Origin {
        match entry.source {
            None => Origin::Zeros,
            source if source == self.image => Origin::Image,
            Some(source) => Origin::Source(source),
        }
    }

    /// Whether there is a source that may come to be unused.
    pub(crate) fn has_sources(&self) -> bool {
        self.sources.len() > usize::from(self.image.is_some())
    }

    pub(crate) fn release_unused_sources(&self) {
        if self.has_sources() {
            self.sources.settle(|_, source| drop(source));
        }
    }

    /// Those of the `pages` of one block that are plugged. It waits for no transaction.
    pub(crate) fn plugged_in(&self, arena: ArenaId, block: BlockId, pages: PageRange) -> Mask {
        self.index.intervals(arena, pages).fold(Mask::NONE, |mask, (range, _)| mask | Mask::of(block, range))
    }

    /// Whether any of `pages` is plugged. It waits for no transaction.
    pub(crate) fn has_plugged(&self, arena: ArenaId, pages: PageRange) -> bool {
        self.index.intervals(arena, pages).next().is_some()
    }

    /// The plugged pages of a whole block, if all are writable and start as zeros. It waits for no transaction.
    pub(crate) fn plain_memory_in(&self, arena: ArenaId, block: BlockId) -> Option<Mask> {
        self.index.intervals(arena, block.range()).try_fold(Mask::NONE, |mask, (range, value)| {
            let entry = Entry::from(value);
            (entry.extent != Extent::ReadOnly && entry.source.is_none()).then(|| mask | Mask::of(block, range))
        })
    }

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
        Locked { sources: &self.sources, arena, guard: self.index.lock(arena, range) }
    }

    #[inline(always)]
    pub(crate) fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<Locked<'_>> {
        Some(Locked { sources: &self.sources, arena, guard: self.index.lock_gap(arena, within, pages)? })
    }
}

/// A locked range of the index. Its changes keep the sources' links right.
pub(crate) struct Locked<'s> {
    sources: &'s Sources,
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
            source.into_iter().for_each(|source| self.sources.local(self.arena).link(source, pages));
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
