//! Switching blocks of managed memory between their pager and a private mapping of the memory file.

use super::Backing;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, BLOCK, Mapping, PAGE, Pagemap, Protection, Span, Wanted};
use crate::mask::Mask;
use crate::memory_file::Image;
use crate::{Error, PageRange, PageSize, Paging, RegionKind};

/// A mapping of the memory file that the guest no longer reaches, with the pages that it has written there.
pub(crate) struct SetAside {
    range: PageRange,
    mapping: Mapping,
}

impl SetAside {
    fn span(&self, pages: PageRange) -> Span<'_> {
        let offset = (pages.start - self.range.start) as usize * PAGE;
        self.mapping.all().part(offset, pages.size().bytes() as usize)
    }
}

impl Backing {
    /// A view of the region's part of `image` in which to see what the host has cached, if blocks can be lent here.
    pub(crate) fn lendable_view(&self, image: &Image) -> Option<Mapping> {
        let suits = self.mode.paging == Paging::Managed && self.mode.page_size == PageSize::Adaptive;
        // Only the page map tells which pages have been written.
        let suits = suits && self.kind == RegionKind::Ram && self.shared.has_pagemap && image.is_raw();
        let map = |len| Mapping::of_file(&image.file(), image.layout.offset(self.range().first()), len).ok();
        let can_be_set_aside = || map(BLOCK).is_some_and(|trial| trial.all().set_aside().is_ok());
        (suits && can_be_set_aside()).then(|| map(self.range().size().bytes() as usize))?
    }

    /// Puts a private mapping of the file in the place of whole blocks that hold nothing.
    pub(crate) fn lend(&self, image: &Image, run: PageRange) -> Result<(), Error> {
        self.span(run).map_file(&image.file(), image.layout.offset(run.first())).map_err(host_call("map", run))
    }

    /// Moves the page tables of lent blocks of one stripe away, and traps their faults again. It copies no page.
    pub(crate) fn set_aside(&self, run: PageRange) -> Result<SetAside, Error> {
        let span = self.span(run);
        let mapping = span.set_aside().map_err(host_call("move", run))?;
        // One of KVM's workers may still fault here, and must not get zeros before the trap is set.
        span.map_closed().map_err(host_call("map", run))?;
        // As for the rest of the stripe, with which it must merge again.
        self.mode.advice.inspect(|&advice| _ = span.advise(advice));
        self.set_up_stripe(run)?;
        self.protect(run, Protection::ReadWrite).map(|()| SetAside { range: run, mapping })
    }

    /// Moves the pages that the guest has written in `block` back to it, and says which they are.
    pub(crate) fn bring_back(&self, aside: &SetAside, block: BlockId) -> Result<Mask, Error> {
        let (all, mut written) = (aside.span(block.range()), Mask::NONE);
        let pagemap = Pagemap::get().expect("no block is lent without it");
        pagemap
            .for_each(all, Wanted::Private, |page| written.insert(page))
            .map_err(host_call("inspect", block.range()))?;
        for run in written.ranges(block) {
            self.copy_in(run, false, |offset| aside.span(run).after(offset).into())?;
        }
        all.advise(Advice::DontNeed).map_err(host_call("discard", block.range())).map(|()| written)
    }
}
