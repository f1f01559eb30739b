//! Transactions: plug, unplug and protect inside a locked range.

use crate::addr::BlockId;
use crate::backing::Backing;
use crate::gate::Closure;
use crate::map::{Entries, Entry, Locked};
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::table::CopyState;
use crate::{Arena, ByteSize, Error, Extent, PageRange, two_level};

/// An exclusive lock on a range of guest memory, and the changes that need it.
///
/// Faults on plugged memory and queries go on beside it. While a thread has a cursor it must call
/// nothing else of the address space that waits: no other change, no [`Access`](crate::Access),
/// and no reclaim.
pub struct Cursor<'s> {
    arena: Arena<'s>,
    // Released in this order.
    guard: Locked<'s>,
    _mode: two_level::Write<'s>,
    _closure: Option<Closure<'s>>,
}

impl<'s> Cursor<'s> {
    pub(crate) fn new(
        arena: Arena<'s>,
        guard: Locked<'s>,
        mode: two_level::Write<'s>,
        closure: Option<Closure<'s>>,
    ) -> Self {
        Self { arena, guard, _mode: mode, _closure: closure }
    }

    /// The locked range.
    pub fn range(&self) -> PageRange {
        self.guard.range()
    }

    /// The extents in the locked range, ascending and cut to it.
    pub fn extents(&self) -> impl Iterator<Item = (PageRange, Extent)> {
        self.guard.entries(self.range()).into_iter().map(|(range, entry)| (range, entry.extent))
    }

    /// How much of the locked range is plugged.
    pub fn plugged(&self) -> ByteSize {
        self.extents().map(|(range, _)| range.size()).sum()
    }

    pub(super) fn extents_in(&self, range: PageRange) -> Result<Entries, Error> {
        if !self.range().covers(range) {
            return Err(Error::OutOfBounds(range));
        }
        Ok(self.guard.entries(range))
    }

    pub(crate) fn require_plugged(&self, range: PageRange) -> Result<(), Error> {
        let extents = self.extents_in(range)?;
        let gap = range.gaps(extents.iter().map(|extent| extent.0)).next();
        gap.map_or(Ok(()), |gap| Err(Error::NotPlugged(gap)))
    }

    pub(crate) fn require_unplugged(&self, range: PageRange) -> Result<(), Error> {
        self.extents_in(range)?.first().map_or(Ok(()), |&(taken, _)| Err(Error::Plugged(taken)))
    }

    /// Makes an unplugged range RAM, with unspecified contents: a pending discard is cancelled, and
    /// a running one is waited for.
    pub fn plug(&mut self, range: PageRange) -> Result<(), Error> {
        self.require_unplugged(range)?;
        self.backing().check_plug_unit(range)?;
        self.plug_with(range, None)
    }

    /// For a range that is known to be unplugged.
    pub(crate) fn plug_with(&mut self, range: PageRange, source: Option<Weak>) -> Result<(), Error> {
        let Arena { space, id } = self.arena;
        if !space.map.plugged.try_add(id, range.pages()) {
            return Err(Error::OverLimit(range.size()));
        }
        self.backing().open_up(range).inspect_err(|_| space.map.plugged.sub(id, range.pages()))?;
        // It shows as RAM first, because from then on no bridge claims it, and nobody bars it.
        self.guard.replace(range, &[], Some(Entry { extent: Extent::Ram, source }));
        space.dirty.mark(range);
        for (block, mask) in space.table.existing(range) {
            space.reclaim.cancel_discard(id, block, mask);
        }
        self.backing().note_given(&space.map, &space.table, id, range);
        if source.is_some() {
            self.recall(range)?;
        }
        self.backing().unbar(&space.table, id, range)
    }

    /// For a range that the map has just made unfit for the kernel to fill, so that no pager delegates it again.
    fn recall(&self, range: PageRange) -> Result<(), Error> {
        let Arena { space, id } = self.arena;
        space.table.existing(range).try_for_each(|(block, _)| space.delegation.recall(id, block))
    }

    fn backing(&self) -> &'s Backing {
        self.arena.space.backings.of(self.range().first())
    }

    /// Takes away whatever memory is in `range`. The map changes now, and the discard is deferred.
    pub fn unplug(&mut self, range: PageRange) -> Result<(), Error> {
        let Arena { space, id } = self.arena;
        let extents = self.extents_in(range)?;
        self.backing().check_plug_unit(range)?;
        for &(pages, _) in extents.iter().filter(|extent| extent.1.extent == Extent::ReadOnly) {
            self.unprotect(pages)?;
        }
        self.guard.replace(range, &extents, None);
        for (pages, _) in extents {
            space.map.plugged.sub(id, pages.pages());
            self.backing().for_each_used_block(&space.table, pages, |block, mask| {
                space.reclaim.defer_discard(id, block, |pages| {
                    pages.ballooned &= !mask;
                    mask
                });
            });
        }
        Ok(())
    }

    /// Makes writes to a plugged range fail. Needs managed paging.
    pub fn protect(&mut self, range: PageRange) -> Result<(), Error> {
        self.backing().check_protection()?;
        self.require_plugged(range)?;
        self.guard.rewrite(range, |entry| Entry { extent: Extent::ReadOnly, ..entry });
        self.recall(range)?;
        Mask::per_block(range).for_each(|(block, mask)| _ = self.mark_protected(block, mask, true));
        self.backing().write_protect(range, true)
    }

    /// Allows writes to a plugged range again.
    pub fn unprotect(&mut self, range: PageRange) -> Result<(), Error> {
        self.require_plugged(range)?;
        let Arena { space, id } = self.arena;
        let backing = self.backing();
        for (pages, entry) in self.extents_in(range)?.into_iter().filter(|extent| extent.1.extent == Extent::ReadOnly) {
            backing.unbar_writes(&space.table, id, pages)?;
            // A block that a live copy has yet to read keeps the host's protection until then.
            let (mut free, mut kept) = (Vec::new(), Vec::new());
            for (block, mask) in Mask::per_block(pages) {
                let is_free = self.mark_protected(block, mask, false);
                free.extend(is_free.then_some(block));
                kept.extend((if is_free { mask & space.table.read(block).0.shared } else { mask }).ranges(block));
            }
            let cleared = pages.gaps(kept.into_iter()).try_for_each(|part| backing.write_protect(part, false));
            let unlock = |block| backing.unlock_protection(&space.table, id, block);
            free.into_iter().map(unlock).fold(cleared, Result::and)?;
            self.guard.replace(pages, &[(pages, entry)], Some(Entry { extent: Extent::Ram, ..entry }));
        }
        Ok(())
    }

    /// Waits out fills, which install the protection that they saw, and spans, which clear it (I11).
    /// Says whether the caller is to clear the host's protection. It has then locked that, so that it
    /// cannot clear an eviction's.
    fn mark_protected(&self, block: BlockId, mask: Mask, on: bool) -> bool {
        self.arena.space.table.update_when(
            self.arena.id,
            block,
            |pages, flags| !flags.protection_locked && !(pages.filling & mask).any(),
            |pages, flags| {
                pages.protected = if on { pages.protected | mask } else { pages.protected & !mask };
                flags.protection_locked = !on && flags.copy == CopyState::Done;
                flags.protection_locked
            },
        )
    }
}
