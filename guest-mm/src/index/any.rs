//! The list of designs, and the choice among them at run time.
//!
//! It is an enum and not a trait object, so that a guard needs no allocation and the default's calls
//! can be inlined.

use super::alloc::Allocator;
use super::global::Global;
use super::page_table::PageTable;
use super::radix::Radix;
use super::ranged::Ranged;
use super::{Census, Index, IntervalSkiplist, Transaction, Value};
use crate::{ArenaId, Gfn, PageRange};

macro_rules! designs {
    ($($(#[$default:meta])? $design:ident($name:literal, $type:ty, $new:expr): $about:literal;)*) => {
        /// Names an index.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
        #[non_exhaustive]
        pub enum Design {
            $(#[doc = $about] $(#[$default])? #[cfg_attr(feature = "serde", serde(rename = $name))] $design,)*
        }

        impl Design {
            /// Every one, the default first.
            pub const ALL: &[Self] = &[$(Self::$design),*];

            /// What users call it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$design => $name,)* }
            }

            /// What it is, in a few words.
            pub fn about(self) -> &'static str {
                match self { $(Self::$design => $about,)* }
            }

            fn build(self, sections: &[PageRange], arenas: usize) -> Structure {
                match self { $(Self::$design => Structure::$design($new(sections, arenas)),)* }
            }
        }

        #[allow(clippy::large_enum_variant, reason = "there is one, and it does not move")]
        enum Structure {
            $($design($type),)*
        }

        enum Lock<'a> {
            $($design(<$type as Index>::Guard<'a>),)*
        }

        impl Index for AnyIndex {
            type Guard<'a> = AnyGuard<'a>;

            #[inline]
            fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
                match &self.structure { $(Structure::$design(index) => index.find(arena, page, reach),)* }
            }

            #[inline]
            fn get(&self, arena: ArenaId, page: Gfn) -> Option<Value> {
                match &self.structure { $(Structure::$design(index) => index.get(arena, page),)* }
            }

            #[inline]
            fn lock(&self, arena: ArenaId, range: PageRange) -> AnyGuard<'_> {
                let lock = match &self.structure {
                    $(Structure::$design(index) => Lock::$design(Index::lock(index, arena, range)),)*
                };
                AnyGuard { lock, allocator: self.allocator.as_ref() }
            }

            fn check(&self) -> Result<Census, String> {
                match &self.structure { $(Structure::$design(index) => Index::check(index),)* }
            }
        }

        impl Transaction for AnyGuard<'_> {
            #[inline]
            fn range(&self) -> PageRange {
                match &self.lock { $(Lock::$design(guard) => Transaction::range(guard),)* }
            }

            #[inline]
            fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value)) {
                match &self.lock { $(Lock::$design(guard) => guard.visit(within, visit),)* }
            }

            #[inline]
            fn map(&mut self, range: PageRange, value: Option<Value>) {
                match &mut self.lock { $(Lock::$design(guard) => Transaction::map(guard, range, value),)* }
                if let (Some(allocator), None) = (self.allocator, value) {
                    allocator.note_freed(range);
                }
            }
        }
    };
}

designs! {
    #[default]
    Skiplist("skiplist", IntervalSkiplist<Value>, IntervalSkiplist::new): "A concurrent interval skiplist";
    Radix("radix", Radix, Radix::new): "RadixVM's folded radix tree, with a lock bit per slot";
    PageTable("page-table", PageTable, PageTable::advanced): "CortenMM's page table, with lock-free descent";
    PageTableRw("page-table-rw", PageTable, PageTable::reader_writer): "CortenMM's page table, with reader-writer locks";
    RangeLock("range-lock", Ranged, Ranged::new): "A tree under list-based range locks";
    Global("global", Global, Global::new): "A tree under one lock";
}

impl Design {
    /// The one that has this [`Self::name`].
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|design| design.name() == name)
    }
}

impl std::fmt::Display for Design {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.name())
    }
}

/// An index of any [`Design`], with Alloc.
///
/// Methods may panic if they are given an [`ArenaId`] beyond the number of arenas.
pub struct AnyIndex {
    design: Design,
    structure: Structure,
    /// The skiplist has none, because its own Alloc finds and locks in one traversal.
    allocator: Option<Allocator>,
}

/// The guard of an [`AnyIndex`].
pub struct AnyGuard<'a> {
    lock: Lock<'a>,
    allocator: Option<&'a Allocator>,
}

impl AnyIndex {
    /// An empty one.
    ///
    /// # Panics
    /// If the sections are not ascending and disjoint.
    pub fn new(design: Design, sections: &[PageRange], arenas: usize) -> Self {
        assert!(sections.is_sorted_by(|a, b| a.end <= b.start), "sections overlap or are unsorted");
        let allocator = (design != Design::Skiplist).then(|| Allocator::new(sections));
        Self { design, structure: design.build(sections, arenas), allocator }
    }

    /// Which one it is, for reports.
    pub fn design(&self) -> Design {
        self.design
    }

    /// Finds `pages` free pages of one section in `within`, and locks them. It first tries where
    /// something was last freed, and otherwise goes on from where it stopped.
    #[inline]
    pub fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<AnyGuard<'_>> {
        match (&self.structure, &self.allocator) {
            (Structure::Skiplist(list), _) => {
                Some(AnyGuard { lock: Lock::Skiplist(list.lock_gap(arena, within, pages)?), allocator: None })
            }
            (_, allocator) => allocator.as_ref()?.lock_gap(self, arena, within, pages),
        }
    }

    /// The intervals that overlap `within`, ascending and cut to it. It takes no guard, and so is
    /// consistent only while nobody writes.
    pub fn intervals(&self, arena: ArenaId, within: PageRange) -> impl Iterator<Item = (PageRange, Value)> {
        let mut rest = Some(within);
        std::iter::from_fn(move || {
            let reach = rest?;
            let (range, value) = self.find(arena, reach.first(), reach)?;
            rest = PageRange::between(range.end, reach.end);
            Some((range.intersect(reach)?, value))
        })
    }
}
