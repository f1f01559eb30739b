//! One region's host mapping, and its stripes.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::export::Export;
use super::holes::Holes;
use super::mode::{Mode, Modes};
use super::placement::Placement;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, Mapping, PAGE, Protection, Span, SplitProbe, Uffd, across_mappings};
use crate::mask::Mask;
use crate::memory_file::Image;
use crate::table::{Attachment, PageTable};
use crate::{ArenaId, ByteSize, Error, Gfn, HostRegion, PageRange, PageSet, Paging, Region, RegionKind};

const MIN_STRIPE: u64 = ByteSize::from_mib(32).pages();
/// Each stripe is a host mapping of its own, so their number is kept to about this.
const MAX_STRIPES: u64 = 1000;

/// What the backings of one address space have in common.
pub(super) struct Shared {
    pub(super) modes: Modes,
    /// One for each shard.
    pub(super) uffds: Vec<Uffd>,
    pub(super) placement: Placement,
    /// Present where discards can be vectored.
    pub(super) pidfd: Option<OwnedFd>,
    /// Present where a huge page may be write-protected.
    pub(super) split_probe: Option<SplitProbe>,
    pub(super) has_pagemap: bool,
    #[cfg(test)]
    pub(super) is_blind: std::sync::atomic::AtomicBool,
    pub(super) zeros: Mapping,
    pub(super) image: Option<Arc<Image>>,
    /// The pages for which an external handler has data.
    pub(super) handlers_data: PageSet,
}

/// What lies behind one region. Every page, block and range that its methods take lies in that region.
pub(crate) struct Backing {
    pub(super) host: Arc<HostRegion>,
    pub(super) kind: RegionKind,
    pub(super) shared: Arc<Shared>,
    stripe_pages: u64,
    /// How many stripes the regions before it have.
    first_stripe: usize,
    /// Present where a huge page can come unasked.
    pub(super) holes: Option<Holes>,
    pub(super) export: Option<Export>,
}

fn map(
    Region { range, kind }: Region,
    mode: Mode,
    image: Option<&Image>,
) -> Result<(HostRegion, Option<Export>), Error> {
    let (len, mut export) = (range.size().bytes() as usize, None);
    let mapping = match image.filter(|_| mode.maps_a_file()) {
        Some(image) => Mapping::of_file(&image.file(), image.layout.offset(range.first()), len),
        None if mode.is_shared => Export::new(len, mode.is_hugetlb()).map(|(made, mapping)| {
            export = Some(made);
            mapping
        }),
        None if mode.is_hugetlb() => Mapping::hugetlb(len),
        None => Mapping::new(len),
    };
    let mapping = mapping.map_err(host_call("map", range))?;
    // A pool hands out single pages, and only a pager can keep a huge one off the rest.
    match if kind == RegionKind::Pool && !mode.has_pagers() { Some(Advice::SmallPages) } else { mode.advice } {
        // Fails only where the kernel has no huge pages, which is the wish anyway.
        Some(Advice::SmallPages) => _ = mapping.all().advise(Advice::SmallPages),
        Some(advice) => mapping.all().advise(advice).map_err(host_call("advise", range))?,
        None => {}
    }
    Ok((HostRegion { range, mapping }, export))
}

impl Backing {
    /// With a single shard each region is one stripe.
    pub(super) fn of_all(regions: &[Region], mode: Mode, shared: &Arc<Shared>) -> Result<Box<[Self]>, Error> {
        let total: u64 = regions.iter().map(|region| region.range.pages()).sum();
        let stripe_pages =
            if shared.uffds.len() > 1 { total.div_ceil(MAX_STRIPES).next_multiple_of(MIN_STRIPE) } else { total };
        let mut stripes = 0;
        let back = |&region: &Region| {
            let (host, export) = map(region, mode, shared.image.as_deref())?;
            let backing = Self {
                host: host.into(),
                export,
                kind: region.kind,
                shared: shared.clone(),
                stripe_pages,
                first_stripe: stripes,
                holes: Holes::new(mode, region.kind, total),
            };
            stripes += region.range.pages().div_ceil(stripe_pages) as usize;
            backing.bind(region.range)?;
            backing.stripes(region.range).try_for_each(|stripe| backing.set_up_stripe(stripe))?;
            backing.seal_all_slots().map(|()| backing)
        };
        regions.iter().map(back).collect()
    }

    /// Traps the faults on `pages` of one stripe.
    pub(super) fn set_up_stripe(&self, pages: PageRange) -> Result<(), Error> {
        // Neighbouring mappings with the same flags get one `anon_vma`, under whose lock Linux splits each huge page. So every
        // other stripe gets a flag that changes nothing, since no child inherits guest memory. Only anonymous memory takes it.
        if self.stripe_index(pages.first()) % 2 == 1 {
            let _ = self.span(pages).advise(Advice::WipeOnFork);
        }
        if self.shared.uffds.is_empty() || self.mode().paging == Paging::File {
            return Ok(());
        }
        self.uffd(pages.first()).register(self.span(pages), self.mode().traps()).map_err(host_call("register", pages))
    }

    /// Gives `pages` of one stripe a mapping that holds nothing of its own, whatever they had. For a moment a touch raises a signal.
    pub(crate) fn map_afresh(&self, pages: PageRange) -> Result<(), Error> {
        let span = self.span(pages);
        // One of KVM's workers may still fault here, and must get no page before the trap is set.
        let mapped = match self.image().filter(|_| self.mode().maps_a_file()) {
            Some(image) => span.map_file_closed(&image.file(), image.layout.offset(pages.first())),
            None => span.map_closed(),
        };
        mapped.map_err(host_call("map", pages))?;
        // As for the rest of the stripe, with which it must merge again.
        self.mode().advice.inspect(|&advice| _ = span.advise(advice));
        self.bind(pages)?;
        self.set_up_stripe(pages)?;
        self.protect(pages, Protection::ReadWrite)
    }

    #[inline]
    pub(super) fn mode(&self) -> Mode {
        self.shared.modes.now()
    }

    #[inline]
    pub(crate) fn range(&self) -> PageRange {
        self.host.range
    }

    /// The host memory behind `pages`.
    pub(crate) fn span(&self, pages: PageRange) -> Span<'_> {
        self.host.span(pages)
    }

    /// Copies the pages of `mask`, which the host backs, to their places in a block's worth of bytes.
    pub(crate) fn copy_out(&self, block: BlockId, mask: Mask, into: &mut [u8]) {
        for run in mask.runs() {
            self.span(block.pages(run.clone())).volatile().copy_to(&mut into[run.start * PAGE..run.end * PAGE]);
        }
    }

    /// The pages of `block` that lie in the region.
    pub(crate) fn clip(&self, block: BlockId) -> PageRange {
        let block = block.range();
        PageRange::raw(block.start, block.end.min(self.range().end))
    }

    fn stripe_index(&self, page: Gfn) -> u64 {
        (page.0 - self.range().start) / self.stripe_pages
    }

    pub(crate) fn stripe(&self, page: Gfn) -> PageRange {
        let start = self.range().start + self.stripe_index(page) * self.stripe_pages;
        PageRange::raw(start, self.range().end.min(start + self.stripe_pages))
    }

    /// `pages`, cut where a stripe ends.
    pub(crate) fn stripes(&self, pages: PageRange) -> impl Iterator<Item = PageRange> + use<> {
        let stripes = PageRange::raw(self.stripe(pages.first()).start, pages.end).chunks(self.stripe_pages);
        stripes.filter_map(move |stripe| stripe.intersect(pages))
    }

    pub(crate) fn shard(&self, page: Gfn) -> usize {
        let index = self.stripe_index(page);
        let first = Gfn(self.range().start + index * self.stripe_pages);
        self.shared.placement.shard(self.first_stripe + index as usize, first, self.shared.uffds.len())
    }

    pub(super) fn uffd(&self, page: Gfn) -> &Uffd {
        &self.shared.uffds[self.shard(page)]
    }

    /// The memory file of a restore.
    pub(crate) fn image(&self) -> Option<&Arc<Image>> {
        self.shared.image.as_ref()
    }

    /// Wakes the faults that wait on `pages` of one stripe.
    pub(crate) fn wake(&self, pages: PageRange) -> Result<(), Error> {
        self.uffd(pages.first()).wake(self.span(pages)).map_err(host_call("wake the faults on", pages))
    }

    /// Wakes a block's faults, if any `is_parked`.
    pub(crate) fn wake_if(&self, is_parked: bool, block: BlockId) -> Result<(), Error> {
        if is_parked { self.wake(self.clip(block)) } else { Ok(()) }
    }

    pub(crate) fn can_write_protect(&self) -> bool {
        self.mode().features.write_protect
    }

    /// Either way, the host drops the pages from the EPT.
    pub(crate) fn write_protect(&self, pages: PageRange, on: bool) -> Result<(), Error> {
        self.stripes(pages).try_for_each(|part| {
            let uffd = self.uffd(part.first());
            let result = across_mappings(part, &mut |pages| uffd.write_protect(self.span(pages), on));
            result.map_err(host_call("change the write protection of", part))
        })
    }

    /// Lets others change a block's write protection again, and its writers go on.
    pub(crate) fn unlock_protection(
        &self,
        table: &PageTable<impl Attachment>,
        arena: ArenaId,
        block: BlockId,
    ) -> Result<(), Error> {
        let is_parked = table.update(arena, block, |_, flags| {
            flags.protection_locked = false;
            std::mem::take(&mut flags.parked)
        });
        self.wake_if(is_parked, block)
    }

    pub(super) fn protect(&self, pages: PageRange, protection: Protection) -> Result<(), Error> {
        self.span(pages).protect(protection).map_err(host_call("change the protection of", pages))
    }
}
