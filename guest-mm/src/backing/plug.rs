//! Keeps a guest off memory that it does not have (I5).
//!
//! A pager *bars* a page when it meets a fault that is not allowed, so that a real access raises a signal. In a
//! delegated block, unplugged pages are barred ahead. Kernel paging cannot refuse a fault, so it *seals* whole hotplug slots once they are empty.

use super::{Backing, Backings};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::host::{Partial, Protection};
use crate::map::Map;
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::meet_the_host;
use crate::table::{Attachment, Flags, PageTable, Pages};
use crate::{ArenaId, Error, PageRange, PageSize, Paging, RegionKind};

impl Backing {
    /// Where a touch brings a huge page and no pager can prevent it, part of a block cannot be unplugged.
    pub(crate) fn check_plug_unit(&self, range: PageRange) -> Result<(), Error> {
        let reason = match self.mode().page_size {
            PageSize::Hugetlb => "hugetlb memory is plugged and unplugged in whole 2 MiB blocks",
            PageSize::Transparent if !self.is_trapped() => {
                "with kernel paging, transparent huge pages are plugged and unplugged in whole 2 MiB blocks"
            }
            _ => return Ok(()),
        };
        let ends_block = range.end.is_multiple_of(BLOCK_PAGES) || range.end == self.range().end;
        if range.start.is_multiple_of(BLOCK_PAGES) && ends_block { Ok(()) } else { Err(Error::Unsupported(reason)) }
    }

    /// Unseals a range that is about to be plugged. The caller has it locked.
    pub(crate) fn open_up(&self, range: PageRange) -> Result<(), Error> {
        // An empty hugetlb pool may have had it barred before it was unplugged.
        let closed = self.slots(range).or(self.mode().hides_exhaustion().then_some(range));
        closed.map_or(Ok(()), |pages| self.protect(pages, Protection::ReadWrite))
    }

    /// The whole slots that `pages` touch, if it seals any. After a restore, mappings stay whole instead.
    fn slots(&self, pages: PageRange) -> Option<PageRange> {
        let (RegionKind::Hotplug { slot }, Paging::Kernel) = (self.kind, self.mode().paging) else { return None };
        let start = self.range().start;
        let first = (pages.start - start) / slot.pages() * slot.pages();
        let end = (pages.end - start).next_multiple_of(slot.pages());
        PageRange::raw(start + first, start + end).intersect(self.range())
    }

    pub(super) fn seal_all_slots(&self) -> Result<(), Error> {
        self.slots(self.range()).map_or(Ok(()), |all| self.protect(all, Protection::None))
    }

    /// Bars `pages` against any access, and lets their faults go on to find that out.
    pub(crate) fn bar(&self, pages: PageRange) -> Result<(), Error> {
        if !self.mode().features.poison {
            self.protect(pages, Protection::None)?;
        } else if let Err(Partial { error, .. }) = self.uffd(pages.first()).poison(self.span(pages))
            && !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::EAGAIN))
        {
            return Err(host_call("poison", pages)(error));
        }
        self.wake(pages)
    }

    /// The same against writes.
    pub(crate) fn bar_writes(&self, pages: PageRange) -> Result<(), Error> {
        self.protect(pages, Protection::Read).and_then(|()| self.wake(pages))
    }

    /// Undoes [`Self::bar`] and [`Self::bar_ahead`]. The caller has the range locked, and it shows as plugged, so
    /// nobody begins to bar there.
    pub(crate) fn unbar(
        &self,
        table: &PageTable<impl Attachment>,
        arena: ArenaId,
        range: PageRange,
    ) -> Result<(), Error> {
        if !self.mode().features.poison {
            return self.unbar_writes(table, arena, range);
        }
        barred_blocks(table, range).try_for_each(|(block, mask)| {
            let is_set = |pages: &Pages, _: &Flags| !(pages.busy() & mask).any() || Sabotage::HastyUnbar.is_on();
            let barred = table.update_when(arena, block, is_set, |pages, _| {
                pages.discarding |= pages.barred & mask;
                pages.barred & mask
            });
            meet_the_host();
            let lifted = barred.ranges(block).try_for_each(|pages| self.discard(&[pages]));
            let is_parked = table.update(arena, block, |pages, flags| {
                pages.discarding &= !barred;
                pages.barred &= if lifted.is_ok() { !barred } else { Mask::ALL };
                std::mem::take(&mut flags.parked)
            });
            lifted.and(self.wake_if(is_parked, block))
        })
    }

    /// Undoes [`Self::bar_writes`]. Pagers do that only under the range lock, which the caller has.
    pub(crate) fn unbar_writes(
        &self,
        table: &PageTable<impl Attachment>,
        arena: ArenaId,
        range: PageRange,
    ) -> Result<(), Error> {
        barred_blocks(table, range).try_for_each(|(block, barred)| {
            barred.ranges(block).try_for_each(|pages| self.protect(pages, Protection::ReadWrite))?;
            table.update(arena, block, |pages, _| pages.barred &= !barred);
            Ok(())
        })
    }
}

/// The blocks of `range` that have barred pages, each with those.
fn barred_blocks(table: &PageTable<impl Attachment>, range: PageRange) -> impl Iterator<Item = (BlockId, Mask)> {
    let barred = table.existing(range).map(|(block, mask)| (block, table.read(block).0.barred & mask));
    barred.filter(|(_, barred)| barred.any())
}

impl Backings {
    /// For a drain that has discarded pages of these `blocks`, which ascend, and holds no lock.
    pub(crate) fn after_drain(&self, map: &Map, arena: ArenaId, blocks: &[BlockId]) -> Result<(), Error> {
        let slot_of = |&block: &BlockId| {
            let backing = self.of_block(block);
            backing.slots(backing.clip(block))
        };
        let mut slots = Vec::from_iter(blocks.iter().filter_map(slot_of));
        slots.dedup();
        for slot in slots {
            let _mode = map.two_level.local_read(arena);
            let locked = map.lock(arena, slot);
            if locked.entries(slot).is_empty() {
                self.of(slot.first()).protect(slot, Protection::None)?;
            }
        }
        // The hugetlb pool may have pages again.
        if self.is_exhausted() { self.review(map) } else { Ok(()) }
    }
}
