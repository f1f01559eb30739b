//! Transactions: plug, unplug and protect inside a locked range.

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::extents::{Entries, Entry, Locked};
use crate::gate::Pass;
use crate::host::Protection;
use crate::refcache::Weak;
use crate::snapshot::Debt;
use crate::table::{Mask, PageTable};
use crate::{Arena, ByteSize, Error, Extent, Gfn, PageRange, PageSize, two_level};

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
    _closure: Option<Pass<'s>>,
}

impl<'s> Cursor<'s> {
    pub(crate) fn new(
        arena: Arena<'s>,
        guard: Locked<'s>,
        mode: two_level::Write<'s>,
        closure: Option<Pass<'s>>,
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

    fn extents_in(&self, range: PageRange) -> Result<Entries, Error> {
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

    /// Where a touch brings a huge page and no pager can prevent it, part of a block cannot be unplugged (I5).
    fn require_whole_host_pages(&self, range: PageRange) -> Result<(), Error> {
        let core = self.arena.core;
        let reason = match core.host.page_size {
            PageSize::Hugetlb => "hugetlb memory is plugged and unplugged in whole 2 MiB blocks",
            PageSize::Transparent if !core.managed() => {
                "with kernel paging, transparent huge pages are plugged and unplugged in whole 2 MiB blocks"
            }
            _ => return Ok(()),
        };
        let ends_block = core.host.clip(Gfn(range.end - 1).block()).end == range.end;
        if range.start.is_multiple_of(BLOCK_PAGES) && ends_block { Ok(()) } else { Err(Error::Unsupported(reason)) }
    }

    /// Makes an unplugged range RAM, with unspecified contents: a pending discard is cancelled, and
    /// a running one is waited for.
    pub fn plug(&mut self, range: PageRange) -> Result<(), Error> {
        self.require_unplugged(range)?;
        self.require_whole_host_pages(range)?;
        self.plug_with(range, None)
    }

    /// For a range that is known to be unplugged.
    pub(crate) fn plug_with(&mut self, range: PageRange, source: Option<Weak>) -> Result<(), Error> {
        let Arena { core, id } = self.arena;
        if !core.plugged.try_add(id, range.pages()) {
            return Err(Error::OverLimit(range.size()));
        }
        // The bars go before the range shows as RAM, because from then on a device may touch it.
        self.open_up(range).inspect_err(|_| core.plugged.sub(id, range.pages()))?;
        // It shows as RAM before the take-back, because from then on no bridge can claim it.
        self.guard.replace(range, &[], Some(Entry { extent: Extent::Ram, source }));
        core.mark_dirty(range);
        for (block, mask) in core.table.existing(range) {
            self.arena.take_back(block, mask);
        }
        if core.holes.is_some() {
            range.blocks().for_each(|block| core.review_holes(id, block, Mask::NONE));
        }
        Ok(())
    }

    fn open_up(&self, range: PageRange) -> Result<(), Error> {
        let core = self.arena.core;
        if core.managed() {
            self.arena.unbar(range, core.host.features.poison)
        } else {
            // A drought may have barred it before it was unplugged.
            let barred =
                core.layout.slots(range).filter(|_| core.seals_slots()).or(core.drought.as_ref().map(|_| range));
            barred.map_or(Ok(()), |pages| core.host.protect(pages, Protection::ReadWrite))
        }
    }

    /// Takes away whatever memory is in `range`. The map changes now, and the discard is deferred.
    pub fn unplug(&mut self, range: PageRange) -> Result<(), Error> {
        let Arena { core, id } = self.arena;
        let extents = self.extents_in(range)?;
        self.require_whole_host_pages(range)?;
        for &(pages, _) in extents.iter().filter(|extent| extent.1.extent == Extent::ReadOnly) {
            self.unprotect(pages)?;
        }
        self.guard.replace(range, &extents, None);
        for (pages, _) in extents {
            core.plugged.sub(id, pages.pages());
            self.arena.for_each_backed_block(pages, |block, mask| {
                self.arena.give_back(block, |pages| {
                    pages.ballooned &= !mask;
                    mask
                });
            });
        }
        Ok(())
    }

    /// Makes writes to a plugged range fail. Needs managed paging.
    pub fn protect(&mut self, range: PageRange) -> Result<(), Error> {
        let core = self.arena.core;
        if !core.managed() {
            return Err(Error::Unsupported("write protection needs managed paging"));
        }
        if core.host.is_hugetlb() {
            return Err(Error::Unsupported("hugetlb memory cannot be write-protected"));
        }
        if !core.host.features.write_protect {
            return Err(Error::Unsupported("this host's userfaultfd has no write protection"));
        }
        self.require_plugged(range)?;
        self.guard.rewrite(range, |entry| Entry { extent: Extent::ReadOnly, ..entry });
        PageTable::all(range).for_each(|(block, mask)| _ = self.mark_protected(block, mask, true));
        core.host.write_protect(range, true)
    }

    /// Allows writes to a plugged range again.
    pub fn unprotect(&mut self, range: PageRange) -> Result<(), Error> {
        self.require_plugged(range)?;
        for (pages, entry) in self.extents_in(range)?.into_iter().filter(|extent| extent.1.extent == Extent::ReadOnly) {
            self.arena.unbar(pages, false)?;
            // A block that is owed to a live copy keeps the host's protection until that has read it.
            let (free, owed): (Vec<_>, Vec<_>) =
                PageTable::all(pages).partition(|&(block, mask)| self.mark_protected(block, mask, false));
            let (Arena { core, id }, owed) =
                (self.arena, owed.iter().filter_map(|(block, _)| block.range().intersect(pages)));
            let cleared = pages.gaps(owed).try_for_each(|part| core.host.write_protect(part, false));
            free.into_iter().map(|(block, _)| core.leave_span(id, block)).fold(cleared, Result::and)?;
            self.guard.replace(pages, &[(pages, entry)], Some(Entry { extent: Extent::Ram, ..entry }));
        }
        Ok(())
    }

    /// Waits out fills, which install the protection that they saw, and spans, which clear it (I11).
    /// Says whether the caller is to clear the host's protection. It has then entered a span, so that it
    /// cannot clear an eviction's.
    fn mark_protected(&self, block: BlockId, mask: Mask, on: bool) -> bool {
        self.arena.core.table.update_when(
            self.arena.id,
            block,
            |pages, flags| !flags.in_span && !(pages.filling & mask).any(),
            |pages, flags| {
                pages.protected = if on { pages.protected | mask } else { pages.protected & !mask };
                flags.in_span = !on && flags.debt == Debt::None;
                flags.in_span
            },
        )
    }
}

impl Arena<'_> {
    /// Undoes what the pagers did to refuse faults. They bar pages only under the range lock, which
    /// the caller has.
    pub(crate) fn unbar(self, range: PageRange, poisoned: bool) -> Result<(), Error> {
        let Self { core, id } = self;
        for (block, mask) in core.table.existing(range) {
            let barred = core.table.read(block).0.barred & mask;
            if !barred.any() {
                continue;
            }
            for pages in barred.ranges(block) {
                if poisoned {
                    core.host.discard(&[pages])?;
                } else {
                    core.host.protect(pages, Protection::ReadWrite)?;
                }
            }
            core.table.update(id, block, |pages, _| pages.barred &= !barred);
        }
        Ok(())
    }
}
