//! The index: what each range of guest-physical pages is, in one of several designs.
//!
//! All implement [`Index`], and [`AnyIndex`] is whichever one a [`Design`] names. Nothing outside this
//! module depends on the choice.
//!
//! To add one, implement [`Index`] and [`Transaction`], pass [`conformance::check`], and add a line to
//! the list in `design.rs`. The manual's page on designs has the details.

mod alloc;
mod any;
pub mod conformance;
mod design;
mod folded;
mod global;
mod page_table;
mod radix;
mod ranged;
mod skiplist;
mod tree;

use std::num::NonZeroU64;

pub use any::{AnyGuard, AnyIndex};
pub use design::Design;
pub use skiplist::{Guard, IntervalSkiplist};

use crate::{ArenaId, ByteSize, Gfn, PageRange};

/// What an index keeps for a page. It is small, because some designs hold it in a word with flags.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value(NonZeroU64);

impl Value {
    /// How many bits it has.
    pub const BITS: u32 = 60;
    /// Set in each, so that an `Option` of one is a word too.
    const PRESENT: u64 = 1 << Self::BITS;

    /// # Panics
    /// If `bits` has more than [`Self::BITS`].
    #[inline]
    pub const fn new(bits: u64) -> Self {
        assert!(bits >> Self::BITS == 0, "the value is too wide");
        Self(NonZeroU64::new(Self::PRESENT | bits).expect("it has a bit"))
    }

    /// Its bits.
    #[inline]
    pub const fn get(self) -> u64 {
        self.0.get() ^ Self::PRESENT
    }
}

impl std::fmt::Debug for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().fmt(f)
    }
}

/// A map from pages to values, for any number of threads.
///
/// An index is built for some *sections*, which are ascending and disjoint ranges, and a number of
/// arenas. Only pages of the sections are ever mapped, though any may be locked or asked for. An
/// *interval* is a longest run of pages with one value; an index may also end one where a section does.
pub trait Index: Send + Sync {
    /// A lock on a range, which ends when it is dropped.
    type Guard<'a>: Transaction
    where
        Self: 'a;

    /// The interval that holds `page`, or else the next one that starts in `reach`, which holds `page`.
    /// It may be cut outside `reach`, and where another thread is changing it.
    ///
    /// Each page that is reported or passed over was so at some moment of the call. **It never waits
    /// for a guard**, only for a [`Transaction::map`] that is under way: the caller may hold what a
    /// guard's holder needs.
    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)>;

    /// Waits until no other guard overlaps `range`. It may exclude more than that, so a thread must
    /// not take a second guard while it has one.
    fn lock(&self, arena: ArenaId, range: PageRange) -> Self::Guard<'_>;

    /// Checks the structure: order, overlap, levels, locks left behind and leaked nodes. Call it while
    /// there is no guard.
    ///
    /// # Errors
    /// A description of the first flaw.
    fn check(&self) -> Result<Census, String>;

    /// The value of one page.
    fn get(&self, arena: ArenaId, page: Gfn) -> Option<Value> {
        self.find(arena, page, page.range()).map(|found| found.1)
    }
}

/// Reads and changes inside a locked range.
pub trait Transaction {
    /// The locked range.
    fn range(&self) -> PageRange;

    /// Shows the intervals in ascending order, cut to the locked range and to `within`. `visit` must
    /// not call the index.
    fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value));

    /// Gives all of `range` this value, or none. [`Index::get`] sees the change at one moment, at least
    /// within each section.
    ///
    /// # Panics
    /// If `range` is not locked.
    fn map(&mut self, range: PageRange, value: Option<Value>);
}

/// What a well-formed index holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Census {
    /// The nodes in use. A skiplist has one per interval.
    pub linked: usize,
    /// Unlinked, and waiting for their grace period or for reuse.
    pub retired: usize,
    /// The memory that the nodes in use take, without the allocator's share.
    pub size: ByteSize,
}

impl Census {
    /// For an index whose nodes all have `node_bytes`.
    pub fn new(linked: usize, retired: usize, node_bytes: usize) -> Self {
        Self { linked, retired, size: ByteSize::new((linked * node_bytes) as u64) }
    }
}

#[inline]
#[track_caller]
fn assert_locked(locked: PageRange, range: PageRange) {
    assert!(locked.covers(range), "{range} is outside the locked {locked}");
}
