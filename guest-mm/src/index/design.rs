//! The list of designs, and the choice among all but the default.
//!
//! It is an enum and not a trait object, so that a guard needs no allocation.

use super::global::Global;
use super::page_table::PageTable;
use super::radix::Radix;
use super::ranged::Ranged;
use super::{Census, Index, Transaction, Value};
use crate::{ArenaId, Gfn, PageRange};

macro_rules! designs {
    ($($design:ident($name:literal, $type:ty, $new:expr): $about:literal;)*) => {
        /// Names an index.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Deserialize, serde::Serialize))]
        #[non_exhaustive]
        pub enum Design {
            /// A concurrent interval skiplist
            #[default]
            #[cfg_attr(feature = "serde", serde(rename = "skiplist"))]
            Skiplist,
            $(#[doc = $about] #[cfg_attr(feature = "serde", serde(rename = $name))] $design,)*
        }

        impl Design {
            /// Every one, the default first.
            pub const ALL: &[Self] = &[Self::Skiplist, $(Self::$design),*];

            /// What users call it.
            pub fn name(self) -> &'static str {
                match self { Self::Skiplist => "skiplist", $(Self::$design => $name,)* }
            }

            /// What it is, in a few words.
            pub fn about(self) -> &'static str {
                match self { Self::Skiplist => "A concurrent interval skiplist", $(Self::$design => $about,)* }
            }
        }

        #[allow(clippy::large_enum_variant, reason = "there is one, and it does not move")]
        pub(super) enum Rival {
            $($design($type),)*
        }

        pub(super) enum RivalGuard<'a> {
            $($design(<$type as Index>::Guard<'a>),)*
        }

        impl Rival {
            /// `None` for the default.
            pub(super) fn new(design: Design, sections: &[PageRange], arenas: usize) -> Option<Self> {
                match design {
                    Design::Skiplist => None,
                    $(Design::$design => Some(Self::$design($new(sections, arenas))),)*
                }
            }

            pub(super) fn design(&self) -> Design {
                match self { $(Self::$design(_) => Design::$design,)* }
            }
        }

        // Never inlined, which keeps the registers and the stack that they need out of the default's path.
        impl Index for Rival {
            type Guard<'a> = RivalGuard<'a>;

            #[inline(never)]
            fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
                match self { $(Self::$design(index) => index.find(arena, page, reach),)* }
            }

            #[inline(never)]
            fn lock(&self, arena: ArenaId, range: PageRange) -> RivalGuard<'_> {
                match self { $(Self::$design(index) => RivalGuard::$design(index.lock(arena, range)),)* }
            }

            fn check(&self) -> Result<Census, String> {
                match self { $(Self::$design(index) => index.check(),)* }
            }
        }

        impl Transaction for RivalGuard<'_> {
            #[inline(never)]
            fn range(&self) -> PageRange {
                match self { $(Self::$design(guard) => guard.range(),)* }
            }

            #[inline(never)]
            fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value)) {
                match self { $(Self::$design(guard) => guard.visit(within, visit),)* }
            }

            #[inline(never)]
            fn map(&mut self, range: PageRange, value: Option<Value>) {
                match self { $(Self::$design(guard) => guard.map(range, value),)* }
            }
        }
    };
}

designs! {
    Radix("radix", Radix, Radix::new): "RadixVM's folded radix tree, with a lock bit per slot";
    PageTable("page-table", PageTable, PageTable::advanced): "CortenMM's page table, with lock-free descent";
    PageTableRw("page-table-rw", PageTable, PageTable::reader_writer): "CortenMM's, with reader-writer locks";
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
