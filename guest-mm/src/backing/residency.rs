//! Which pages the host holds. The page table knows that of trapped blocks, and for any other the host is asked.

use super::{Backing, Backings};
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Pagemap, Wanted};
use crate::mask::Mask;
use crate::table::{Attachment, Flags, PageTable, Pages};
use crate::{Error, PageRange, Paging};

impl Backing {
    /// Calls `found` with the index of each of `pages` that the host has in memory.
    fn for_each_in_core(&self, pages: PageRange, found: impl FnMut(usize)) -> Result<(), Error> {
        let result = match self.mode().maps_a_file().then(Pagemap::get).flatten() {
            Some(pagemap) => pagemap.for_each(self.span(pages), Wanted::Mapped, found),
            None => self.span(pages).for_each_in_core(found),
        };
        result.map_err(host_call("inspect", pages))
    }

    /// The pages of `block` that the host says it has in memory.
    pub(crate) fn in_core(&self, block: BlockId) -> Result<Mask, Error> {
        let mut mask = Mask::NONE;
        self.for_each_in_core(self.clip(block), |page| mask.insert(page)).map(|()| mask)
    }

    /// Those that [`Self::in_core`] may have missed because the host was moving them to other frames. The page map
    /// shows such a page as it does one in swap, and `mincore` counts it.
    pub(crate) fn maybe_migrating(&self, block: BlockId) -> Result<Mask, Error> {
        if self.mode().maps_a_file() && Pagemap::get().is_some() { self.touched(block) } else { Ok(Mask::NONE) }
    }

    /// Whether the host can tell a page in swap from one that it lacks. In a jail it cannot, if it has swap.
    pub(super) fn knows_touched(&self) -> bool {
        #[cfg(test)]
        if self.shared.is_blind.load(std::sync::atomic::Ordering::Relaxed) {
            return false;
        }
        self.shared.has_pagemap || rustix::system::sysinfo().totalswap == 0
    }

    /// The pages of `block` that may have been written to: those in memory, and those in swap. `None` if that is not known.
    pub(super) fn touched_exactly(&self, block: BlockId) -> Result<Option<Mask>, Error> {
        let (pages, mut mask) = (self.clip(block), Mask::NONE);
        match Pagemap::get() {
            _ if self.mode().is_hugetlb() => self.in_core(block).map(Some),
            _ if !self.knows_touched() => Ok(None),
            Some(pagemap) => {
                let result = pagemap.for_each(self.span(pages), Wanted::Touched, |page| mask.insert(page));
                result.map(|()| Some(mask)).map_err(host_call("inspect", pages))
            }
            None => self.in_core(block).map(Some),
        }
    }

    /// The same or more.
    pub(crate) fn touched(&self, block: BlockId) -> Result<Mask, Error> {
        Ok(self.touched_exactly(block)?.unwrap_or_else(|| Mask::of(block, self.clip(block))))
    }

    /// The resident pages of a block, of which the page table has `known`.
    pub(crate) fn resident(&self, block: BlockId, known: Mask, flags: &Flags) -> Result<Mask, Error> {
        match flags {
            // `mincore` would tell of the host's cache.
            Flags { is_lent: true, .. } => self.touched(block),
            Flags { is_delegated: false, .. } if self.is_trapped() => Ok(known),
            _ => self.in_core(block),
        }
    }

    /// The same or more, without a system call.
    #[inline]
    pub(crate) fn maybe_resident(&self, known: Mask) -> Mask {
        if self.is_trapped() { known } else { Mask::ALL }
    }

    /// Visits the blocks of `range` that may have a resident page, each with its share of the range.
    pub(crate) fn for_each_used_block(
        &self,
        table: &PageTable<impl Attachment>,
        range: PageRange,
        mut visit: impl FnMut(BlockId, Mask),
    ) {
        if self.is_trapped() {
            table.existing(range).for_each(|(block, mask)| visit(block, mask));
        } else {
            Mask::per_block(range).for_each(|(block, mask)| visit(block, mask));
        }
    }

    /// Whether one huge page probably backs a block.
    pub(crate) fn is_likely_huge(&self, flags: &Flags) -> bool {
        if self.is_trapped() { flags.huge } else { self.mode().transparent }
    }

    /// Those of a block's `plugged` pages whose content must be read through the mapping. `None` if the block must be
    /// recalled first: a page that the kernel has yet to fill cannot be write-protected, so it must not be among them.
    pub(crate) fn mapped_data(
        &self,
        block: BlockId,
        plugged: Mask,
        pages: &Pages,
        flags: &Flags,
    ) -> Result<Option<Mask>, Error> {
        let owned = plugged & !pages.ballooned;
        Ok(match self.mode() {
            mode if mode.has_pagers() && mode.is_hugetlb() => Some(owned & pages.resident),
            _ if flags.is_delegated => self.touched_exactly(block)?.map(|touched| plugged & touched),
            // A page in the balloon that is still backed has been written to since.
            mode if mode.has_pagers() => Some(plugged & pages.resident),
            _ => Some(owned & (self.touched(block)? | self.shared.handlers_data.of(block))),
        })
    }

    /// Whether every absent page reads as the memory file, whatever the map says.
    pub(crate) fn falls_back_to_image(&self) -> bool {
        self.mode().paging == Paging::File
    }

    /// The pages of `block` that pagers map from a shared image. The host may unmap them at any time.
    /// `None` if there is no such image.
    pub(crate) fn shared_pages(&self, block: BlockId) -> Option<Mask> {
        self.image().filter(|_| self.mode().paging == Paging::SharedImage).map(|image| image.mappable(block))
    }
}

impl Backings {
    /// For tests: as if swap had been switched on outside a jail.
    #[cfg(all(test, not(model)))]
    pub(crate) fn blind(&self) {
        self.shared.is_blind.store(true, std::sync::atomic::Ordering::Relaxed);
    }

    /// How many pages the host says it has in memory. It takes time in proportion to the regions' size.
    pub(crate) fn pages_in_core(&self) -> Result<u64, Error> {
        let mut pages = 0;
        self.iter().try_for_each(|backing| backing.for_each_in_core(backing.range(), |_| pages += 1))?;
        Ok(pages)
    }

    /// How many of the resident pages are a file's, and so may be other guests' too.
    pub(crate) fn shared_pages(&self, table: &PageTable<impl Attachment>) -> Result<u64, Error> {
        let mut count = 0;
        for backing in self.iter().filter(|backing| backing.image().is_some()) {
            if let Some(pagemap) = Pagemap::get().filter(|_| self.mode().paging == Paging::File) {
                let found = pagemap.for_each(backing.span(backing.range()), Wanted::OfAFile, |_| count += 1);
                found.map_err(host_call("inspect", backing.range()))?;
                continue;
            }
            for (block, _) in table.existing(backing.range()) {
                let (pages, flags) = table.read(block);
                let unknown = if flags.has_credit || flags.is_lent { backing.of_a_file(block)? } else { Mask::NONE };
                count += (pages.shared | unknown & pages.resident).count();
            }
        }
        Ok(count)
    }

    /// How many are resident, where the page table has `known` ones.
    pub(crate) fn resident_pages(&self, known: u64) -> Result<u64, Error> {
        if self.mode().has_pagers() { Ok(known) } else { self.pages_in_core() }
    }
}
