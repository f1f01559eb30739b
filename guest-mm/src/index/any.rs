//! An index that is chosen at run time.
//!
//! The default stands apart from the others, so that choosing it is one predictable branch. Everything
//! here is inlined, so that a guard is written where its caller keeps it, and not copied there.

use super::alloc::Allocator;
use super::design::{Design, Rival, RivalGuard};
use super::{Census, Guard, Index, IntervalSkiplist, Transaction, Value};
use crate::{ArenaId, Gfn, PageRange};

/// An index of any [`Design`], with Alloc.
///
/// Methods may panic if they are given an [`ArenaId`] beyond the number of arenas.
pub struct AnyIndex(Chosen);

#[allow(clippy::large_enum_variant, reason = "there is one, and it does not move")]
#[repr(u8)]
enum Chosen {
    /// It has an Alloc of its own, which finds and locks in one traversal.
    Default(IntervalSkiplist<Value>),
    Rival(Rival, Allocator),
}

/// The guard of an [`AnyIndex`].
pub struct AnyGuard<'a>(Held<'a>);

#[repr(u8)]
enum Held<'a> {
    Default(Guard<'a, Value>),
    Rival(RivalGuard<'a>, &'a Allocator),
}

impl AnyIndex {
    /// An empty one.
    ///
    /// # Panics
    /// If the sections are not ascending and disjoint.
    pub fn new(design: Design, sections: &[PageRange], arenas: usize) -> Self {
        assert!(sections.is_sorted_by(|a, b| a.end <= b.start), "sections overlap or are unsorted");
        Self(match Rival::new(design, sections, arenas) {
            Some(rival) => Chosen::Rival(rival, Allocator::new(sections)),
            None => Chosen::Default(IntervalSkiplist::new(sections, arenas)),
        })
    }

    /// Which one it is, for reports.
    pub fn design(&self) -> Design {
        if let Chosen::Rival(rival, _) = &self.0 { rival.design() } else { Design::default() }
    }

    /// Finds `pages` free pages of one section in `within`, and locks them. It first tries to
    /// overlap what was last freed, and otherwise goes on from where it stopped.
    #[inline(always)]
    pub fn lock_gap(&self, arena: ArenaId, within: PageRange, pages: u64) -> Option<AnyGuard<'_>> {
        Some(AnyGuard(match &self.0 {
            Chosen::Default(list) => Held::Default(list.lock_gap(arena, within, pages)?),
            Chosen::Rival(rival, allocator) => Held::Rival(allocator.lock_gap(rival, arena, within, pages)?, allocator),
        }))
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

impl Index for AnyIndex {
    type Guard<'a> = AnyGuard<'a>;

    #[inline(always)]
    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        match &self.0 {
            Chosen::Default(list) => list.find(arena, page, reach),
            Chosen::Rival(rival, _) => rival.find(arena, page, reach),
        }
    }

    #[inline(always)]
    fn get(&self, arena: ArenaId, page: Gfn) -> Option<Value> {
        match &self.0 {
            Chosen::Default(list) => list.get(arena, page),
            Chosen::Rival(rival, _) => rival.get(arena, page),
        }
    }

    #[inline(always)]
    fn lock(&self, arena: ArenaId, range: PageRange) -> AnyGuard<'_> {
        AnyGuard(match &self.0 {
            Chosen::Default(list) => Held::Default(Index::lock(list, arena, range)),
            Chosen::Rival(rival, allocator) => Held::Rival(rival.lock(arena, range), allocator),
        })
    }

    fn check(&self) -> Result<Census, String> {
        match &self.0 {
            Chosen::Default(list) => list.check(),
            Chosen::Rival(rival, _) => rival.check(),
        }
    }
}

impl Transaction for AnyGuard<'_> {
    #[inline(always)]
    fn range(&self) -> PageRange {
        match &self.0 {
            Held::Default(guard) => guard.range(),
            Held::Rival(guard, _) => guard.range(),
        }
    }

    #[inline(always)]
    fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value)) {
        match &self.0 {
            Held::Default(guard) => guard.visit(within, visit),
            Held::Rival(guard, _) => guard.visit(within, visit),
        }
    }

    #[inline(always)]
    fn map(&mut self, range: PageRange, value: Option<Value>) {
        match &mut self.0 {
            Held::Default(guard) => guard.map(range, value),
            Held::Rival(guard, allocator) => {
                guard.map(range, value);
                if value.is_none() {
                    allocator.note_freed(range);
                }
            }
        }
    }
}
