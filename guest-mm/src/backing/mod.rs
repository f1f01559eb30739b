//! What lies behind each region in the host. This layer alone knows the paging mode and the page size.
//!
//! The layers above ask a [`Backing`] what they need to know, such as which pages it holds or how much one fault must
//! fill, and have it fill, protect and discard. A region is cut into stripes. Each is one host mapping, and belongs to
//! one shard's userfaultfd.
//!
//! | File | A backing's part in |
//! |---|---|
//! | `mode`, `page_sizes` | choosing how memory is paged, and what that allows |
//! | `residency` | knowing which pages the host holds |
//! | `fill` | faults |
//! | `delegate` | leaving a block's faults to the host kernel, and trapping them again |
//! | `lend` | the same with a mapping of the memory file |
//! | `share` | telling a guest's own pages from a shared image's |
//! | `discard` | drains and evictions |
//! | `plug` | keeping a guest off memory that it does not have |
//! | `holes`, `exhaustion` | kernel paging with huge pages |
//! | `placement` | keeping pages and their shards on the host's NUMA nodes |
//! | `export` | memory that another process maps too |
//! | `file_regions` | files beside memory |
//! | `file`, `external` | restores from a mapped file, or through a handler |

mod cached;
mod delegate;
mod discard;
mod exhaustion;
mod export;
mod external;
mod file;
mod file_regions;
mod fill;
mod holes;
mod lend;
mod mode;
mod page_sizes;
mod placement;
mod plug;
mod region;
mod residency;
mod share;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use vm_memory::GuestRegionCollection;

pub(crate) use cached::CacheSurvey;
pub(crate) use delegate::Delegable;
pub(crate) use discard::FreedParts;
pub use external::MappedRegion;
pub(crate) use fill::{FillRules, FillUnit};
pub(crate) use lend::SetAside;
pub(crate) use region::Backing;

use crate::addr::BlockId;
use crate::host::{Mapping, Pagemap, SplitProbe, own_pidfd};
use crate::memory_file::Image;
use crate::{Config, Error, Features, Gfn, HostRegion, PageRange, PageSet, Paging};
use exhaustion::HugetlbExhaustion;
use file_regions::FileRegions;
pub use mode::can_limit_clones;
use mode::{Choice, Mode, Modes};
use placement::Placement;
use region::Shared;

/// The backings of all regions.
pub(crate) struct Backings {
    /// Ascending.
    regions: Box<[Backing]>,
    pub(crate) memory: GuestRegionCollection<HostRegion>,
    pub(crate) files: FileRegions,
    shared: Arc<Shared>,
    /// Why the host kernel does the paging when nobody asked for that.
    pub(crate) fallback: Option<io::Error>,
    /// Present with hugetlb pages under kernel paging.
    exhaustion: Option<HugetlbExhaustion>,
}

impl Backings {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let Choice { mode, later, uffds, fallback } = Mode::choose(config)?;
        let restore = config.restore.as_ref();
        let handled = restore.filter(|_| mode.paging == Paging::External);
        let may_protect_huge_pages = mode.has_pagers() && mode.transparent && mode.features.write_protect;
        let mut image = restore.and_then(|restore| restore.image(&config.regions));
        if let Some(image) = image.as_mut().filter(|image| mode.paging == Paging::SharedImage && image.is_raw()) {
            image.prepare_for_sharing()?;
        }
        let shared = Arc::new(Shared {
            modes: Modes { first: mode, later, is_later: false.into() },
            uffds,
            placement: Placement::new(config),
            pidfd: mode.features.vectored_discard.then(own_pidfd).and_then(Result::ok),
            split_probe: may_protect_huge_pages.then(SplitProbe::new).flatten(),
            has_pagemap: Pagemap::get().is_some(),
            #[cfg(test)]
            is_blind: false.into(),
            zeros: Mapping::zeros().map_err(Error::Thread)?,
            image: image.map(Arc::new),
            handlers_data: handled.map_or_else(PageSet::default, |restore| restore.manifest.data.clone()),
        });
        let regions = Backing::of_all(&config.regions, mode, &shared)?;
        let hosts = regions.iter().map(|backing| backing.host.clone()).collect();
        Ok(Self {
            memory: GuestRegionCollection::from_arc_regions(hosts).expect("the regions were validated"),
            files: FileRegions::new(config.file_window),
            exhaustion: mode.hides_exhaustion().then(HugetlbExhaustion::default),
            regions,
            shared,
            fallback,
        })
    }

    #[inline]
    fn mode(&self) -> Mode {
        self.shared.modes.now()
    }

    /// Of a page that lies in a region.
    #[inline]
    pub(crate) fn of(&self, page: Gfn) -> &Backing {
        &self.regions[self.regions.partition_point(|backing| backing.range().end <= page.0)]
    }

    /// Regions start on a block boundary, so no block has two.
    #[inline]
    pub(crate) fn of_block(&self, block: BlockId) -> &Backing {
        self.of(block.range().first())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Backing> {
        self.regions.iter()
    }

    /// The backings that `range` meets, each with its part of it.
    pub(crate) fn parts(&self, range: PageRange) -> impl Iterator<Item = (&Backing, PageRange)> {
        self.iter().filter_map(move |backing| Some((backing, backing.range().intersect(range)?)))
    }

    pub(crate) fn page_at(&self, host_address: usize) -> Option<Gfn> {
        self.iter().find_map(|backing| backing.host.page_at(host_address))
    }

    /// The memory file of a restore.
    pub(crate) fn image(&self) -> Option<&Arc<Image>> {
        self.shared.image.as_ref()
    }

    /// The same, if it is for pagers to fill from.
    pub(crate) fn image_for_pagers(&self) -> Option<&Arc<Image>> {
        self.image().filter(|_| self.mode().has_pagers())
    }

    /// The same, if it is or may come to be.
    pub(crate) fn image_as_source(&self) -> Option<&Arc<Image>> {
        self.image().filter(|_| self.mode().has_pagers() || self.shared.modes.later.is_some())
    }

    /// How many userfaultfds there are. Kernel paging has at most one, which only drops spans from the EPT.
    pub(crate) fn shards(&self) -> usize {
        self.shared.uffds.len()
    }

    /// How many of them need a pager of ours.
    pub(crate) fn pagers(&self) -> usize {
        if self.mode().has_pagers() { self.shards() } else { 0 }
    }

    /// Readable while a fault of the shard waits.
    pub(crate) fn descriptor(&self, shard: usize) -> BorrowedFd<'_> {
        self.shared.uffds[shard].as_fd()
    }

    /// For reports. No other layer decides by it.
    pub(crate) fn paging(&self) -> Paging {
        self.mode().paging
    }

    /// The same.
    pub(crate) fn features(&self) -> Features {
        self.mode().features
    }
}
