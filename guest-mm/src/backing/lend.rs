//! Switching blocks of managed memory between their pager and a private mapping of the memory file.

use std::sync::atomic::Ordering::Release;

use super::{Backing, Backings};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::host::{Advice, BLOCK, Mapping, PAGE, Pagemap, Span, Wanted};
use crate::mask::Mask;
use crate::memory_file::Image;
use crate::{Error, PageRange, PageSize, Paging, RegionKind};

/// A mapping of the memory file that the guest no longer reaches, with the pages that it has written there.
pub(crate) struct SetAside {
    pub(crate) range: PageRange,
    mapping: Mapping,
}

impl SetAside {
    fn span(&self, pages: PageRange) -> Span<'_> {
        let offset = (pages.start - self.range.start) as usize * PAGE;
        self.mapping.all().part(offset, pages.size().bytes() as usize)
    }
}

fn can_set_aside(image: &Image) -> bool {
    Mapping::of_file(&image.file(), 0, BLOCK).is_ok_and(|trial| trial.all().set_aside().is_ok())
}

impl Backings {
    /// Whether all memory is a mapping of the memory file, which pagers could take over.
    pub(crate) fn awaits_pagers(&self) -> bool {
        self.mode().paging == Paging::File && self.why_no_eviction().is_none()
    }

    /// Checks that they can.
    pub(crate) fn check_takeover(&self) -> Result<(), Error> {
        let can = self.image().is_some_and(|image| can_set_aside(image));
        can.then_some(()).ok_or(Error::Unsupported("taking a file's mapping over needs Linux 5.13"))
    }

    /// Every stripe must be set aside before the guest goes on.
    pub(crate) fn switch_to_pagers(&self) {
        self.shared.modes.is_later.store(true, Release);
    }
}

impl Backing {
    /// A view of the region's part of `image` in which to see what the host has cached, if blocks can be lent here.
    pub(crate) fn lendable_view(&self, image: &Image) -> Option<Mapping> {
        let suits = self.mode().paging == Paging::Managed && self.mode().page_size == PageSize::Adaptive;
        // Only the page map tells which pages have been written.
        let suits = suits && self.kind == RegionKind::Ram && self.shared.has_pagemap && image.is_raw();
        let map = |len| Mapping::of_file(&image.file(), image.layout.offset(self.range().first()), len).ok();
        (suits && can_set_aside(image)).then(|| map(self.range().size().bytes() as usize))?
    }

    /// Puts a private mapping of the file in the place of whole blocks that hold nothing.
    pub(crate) fn lend(&self, image: &Image, run: PageRange) -> Result<(), Error> {
        self.span(run).map_file(&image.file(), image.layout.offset(run.first())).map_err(host_call("map", run))?;
        self.bind(run)
    }

    /// Moves the page tables of lent blocks of one stripe away, and traps their faults again. It copies no page.
    pub(crate) fn set_aside(&self, run: PageRange) -> Result<Vec<SetAside>, Error> {
        let move_away = |range| self.span(range).set_aside().map(|mapping| SetAside { range, mapping });
        // One call moves one host mapping, and a change of the memory file may have left one for each block.
        let moved = move_away(run).map(|all| vec![all]).or_else(|_| run.chunks(BLOCK_PAGES).map(move_away).collect());
        let moved = moved.map_err(host_call("move", run))?;
        self.map_afresh(run).map(|()| moved)
    }

    /// Moves the pages that the guest has written among the `plugged` ones of `block` back to it, and says which they are.
    pub(crate) fn bring_back(&self, aside: &SetAside, block: BlockId, plugged: Mask) -> Result<Mask, Error> {
        let (all, mut written) = (aside.span(self.clip(block)), Mask::NONE);
        let pagemap = Pagemap::get().expect("no block is lent without it");
        pagemap
            .for_each(all, Wanted::Private, |page| written.insert(page))
            .map_err(host_call("inspect", block.range()))?;
        written &= plugged;
        for run in written.ranges(block) {
            self.copy_in(run, false, |offset| aside.span(run).after(offset).into())?;
        }
        all.advise(Advice::DontNeed).map_err(host_call("discard", block.range())).map(|()| written)
    }
}
