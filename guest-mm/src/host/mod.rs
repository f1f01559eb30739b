//! The host's side of guest memory: mappings, userfaultfds and discards. It holds no page state.

mod bisect;
mod features;
mod hugetlb;
mod mapping;
mod mode;
mod page_sizes;
mod pagemap;
mod region;
mod split;
mod thp;
mod uffd;

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use vm_memory::{GuestMemoryBackend, GuestRegionCollection};

pub use features::{Features, probe_userfaultfd};
pub(crate) use hugetlb::check_pool;
pub(crate) use mapping::{Advice, BLOCK, Bytes, Mapping, PAGE, Protection, Span};
pub use pagemap::prepare_for_confinement;
pub use region::HostRegion;
pub use uffd::FaultScope;
pub(crate) use uffd::{Event, Message, Partial, Uffd};

use crate::addr::{BlockId, overlapping};
use crate::error::{Error, host_call};
use crate::snapshot::FileLayout;
use crate::table::Mask;
use crate::{Config, Gfn, PageRange, PageSize, Paging, Region, RegionKind, layout};
use mode::Mode;
use page_sizes::Sizing;
use pagemap::Pagemap;
use split::SplitProbe;
use thp::Policy;

pub(crate) struct Host {
    pub(crate) memory: GuestRegionCollection<HostRegion>,
    pub(crate) paging: Paging,
    pub(crate) page_size: PageSize,
    /// Whether guest memory may hold transparent huge pages.
    pub(crate) transparent: bool,
    /// Why the host kernel does the paging when nobody asked for that.
    pub(crate) fallback: Option<io::Error>,
    pub(crate) features: Features,
    /// One per pager shard. Kernel paging has at most one, which only drops spans from the EPT,
    /// and external paging has the handler's.
    pub(crate) uffds: Vec<Uffd>,
    /// Ascending. Each is one host mapping, and stripe `i` belongs to shard `i % shards`.
    stripes: Vec<PageRange>,
    /// Present where discards can be vectored.
    pidfd: Option<OwnedFd>,
    /// Present where a huge page may be write-protected.
    split_probe: Option<SplitProbe>,
}

impl Host {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let policy = Policy::read();
        let mut features = config.features.offered(policy);
        match config.page_size {
            PageSize::Transparent if !features.huge_pages => {
                return Err(Error::Unsupported(
                    "this host gives no transparent huge pages: set transparent_hugepage/enabled to madvise or always",
                ));
            }
            PageSize::Hugetlb => {
                hugetlb::check_host()?;
                (features.write_protect, features.move_pages, features.huge_pages) = (false, false, false);
                features.huge_by_default = false;
            }
            _ => {}
        }
        let Mode { paging, uffds, fallback } = Mode::choose(config, &mut features)?;
        let managed = paging.has_pagers();
        let is_in_doubt = policy == Policy::Unknown && features.huge_pages && config.features.huge_by_default;
        let Sizing { page_size, transparent, advice } = Sizing::choose(
            config.page_size,
            paging,
            config.restore.is_some(),
            features,
            features.huge_by_default || is_in_doubt,
        );
        let has_pool = config.regions.iter().any(|region| region.kind == RegionKind::Pool);
        if page_size == PageSize::Transparent && !managed && has_pool {
            return Err(Error::Unsupported("a pool with transparent huge pages throughout needs managed paging"));
        }
        let (mut regions, layout) = (Vec::new(), FileLayout::of(&config.regions));
        let file = config.restore.as_ref().and_then(|restore| restore.file.as_deref()).filter(|_| paging.maps_a_file());
        for &Region { range, kind } in &config.regions {
            let len = range.size().bytes() as usize;
            let mapping = match file {
                Some(file) => Mapping::of_file(file, layout.offset(range.first()), len),
                None if page_size == PageSize::Hugetlb => Mapping::hugetlb(len),
                None => Mapping::new(len),
            };
            let mapping = mapping.map_err(host_call("map", range))?;
            // A pool hands out single pages, and only a pager can keep a huge one off the rest.
            match if kind == RegionKind::Pool && !managed { Some(Advice::SmallPages) } else { advice } {
                // Fails only where the kernel has no huge pages, which is the wish anyway.
                Some(Advice::SmallPages) => _ = mapping.all().advise(Advice::SmallPages),
                Some(advice) => mapping.all().advise(advice).map_err(host_call("advise", range))?,
                None => {}
            }
            regions.push(HostRegion { range, mapping });
        }
        let host = Self {
            memory: GuestRegionCollection::from_regions(regions).expect("the regions were validated"),
            paging,
            page_size,
            transparent,
            fallback,
            features,
            stripes: layout::stripes(&config.regions, uffds.len()),
            uffds,
            pidfd: features.vectored_discard.then(features::own_pidfd).and_then(Result::ok),
            split_probe: (managed && transparent && features.write_protect).then(SplitProbe::new).flatten(),
        };
        if !host.uffds.is_empty() {
            for &stripe in &host.stripes {
                host.uffd(stripe.first())
                    .register(host.span(stripe), paging, features.write_protect)
                    .map_err(host_call("register", stripe))?;
            }
        }
        Ok(host)
    }

    pub(crate) fn is_hugetlb(&self) -> bool {
        self.page_size == PageSize::Hugetlb
    }

    /// Whether the host may lose the write protection of a page of zeros when it splits a huge page.
    pub(crate) fn splits_may_unprotect(&self) -> bool {
        self.split_probe.as_ref().is_some_and(|probe| !probe.keeps_protection())
    }

    /// The pages that share a host page with `page` whatever happens.
    pub(crate) fn granule(&self, page: Gfn) -> PageRange {
        if self.is_hugetlb() { page.block().range() } else { page.range() }
    }

    /// The host memory behind `pages`, which must lie in one region.
    pub(crate) fn span(&self, pages: PageRange) -> Span<'_> {
        let region = self.memory.find_region(pages.start().into());
        region.expect("the pages lie in a region").span(pages)
    }

    pub(crate) fn page_at(&self, host_address: usize) -> Option<Gfn> {
        self.memory.iter().find_map(|region| region.page_at(host_address))
    }

    fn stripe_index(&self, page: Gfn) -> usize {
        overlapping(&self.stripes, page.range()).start
    }

    /// The stripe of a page that lies in a region.
    pub(crate) fn stripe(&self, page: Gfn) -> PageRange {
        self.stripes[self.stripe_index(page)]
    }

    /// The pages of `block` that lie in a region.
    pub(crate) fn clip(&self, block: BlockId) -> PageRange {
        let block = block.range();
        PageRange::raw(block.start, block.end.min(self.stripe(block.first()).end))
    }

    pub(crate) fn uffd(&self, page: Gfn) -> &Uffd {
        &self.uffds[self.stripe_index(page) % self.uffds.len()]
    }

    /// Wakes the faults that wait on `pages` of one stripe.
    pub(crate) fn wake(&self, pages: PageRange) -> Result<(), Error> {
        self.uffd(pages.first()).wake(self.span(pages)).map_err(host_call("wake the faults on", pages))
    }

    pub(crate) fn write_protect(&self, pages: PageRange, on: bool) -> Result<(), Error> {
        let stripes = self.stripes[overlapping(&self.stripes, pages)].iter();
        stripes.filter_map(|stripe| stripe.intersect(pages)).try_for_each(|part| {
            let uffd = self.uffd(part.first());
            let result = bisect::across_mappings(part, &mut |pages| uffd.write_protect(self.span(pages), on));
            result.map_err(host_call("change the write protection of", part))
        })
    }

    pub(crate) fn protect(&self, pages: PageRange, protection: Protection) -> Result<(), Error> {
        self.span(pages).protect(protection).map_err(host_call("change the protection of", pages))
    }

    /// Has the host kernel back `pages` of one region, as a write to each would.
    pub(crate) fn populate(&self, pages: PageRange) -> Result<(), Error> {
        self.span(pages).advise(Advice::PopulateWrite).or_else(|error| match error.raw_os_error() {
            // The last is for a block that is barred for want of a page.
            Some(libc::EFAULT | libc::ENOMEM | libc::EINVAL) if self.is_hugetlb() => Err(Error::NoHugePages),
            // Older hosts lack the advice, and leave it to the touch.
            Some(libc::EINVAL) => Ok(()),
            _ => Err(host_call("fill", pages)(error)),
        })
    }

    /// Gives the memory behind `ranges` back to the host.
    pub(crate) fn discard(&self, ranges: &[PageRange]) -> Result<(), Error> {
        if let Some(pidfd) = self.pidfd.as_ref().filter(|_| ranges.len() > 1) {
            let spans: Vec<_> = ranges.iter().map(|&range| self.span(range)).collect();
            if mapping::discard_vectored(pidfd.as_fd(), &spans).is_ok() {
                return Ok(());
            }
            // The plain calls below either succeed or name the range that fails.
        }
        ranges
            .iter()
            .try_for_each(|&range| self.span(range).advise(Advice::DontNeed).map_err(host_call("discard", range)))
    }

    /// Calls `found` with the index of each of `pages`, of one region, that the host backs.
    pub(crate) fn for_each_in_core(&self, pages: PageRange, found: impl FnMut(usize)) -> Result<(), Error> {
        let result = match self.paging.maps_a_file().then(Pagemap::get).flatten() {
            Some(pagemap) => pagemap.for_each(self.span(pages), false, found),
            None => self.span(pages).for_each_in_core(found),
        };
        result.map_err(host_call("inspect", pages))
    }

    /// The pages of `block` that the host has in memory.
    pub(crate) fn in_core(&self, block: BlockId) -> Result<Mask, Error> {
        let mut mask = Mask::NONE;
        self.for_each_in_core(self.clip(block), |page| mask.insert(page)).map(|()| mask)
    }

    /// The pages of `block` that may have been written to: those in memory, and those in swap.
    pub(crate) fn touched(&self, block: BlockId) -> Result<Mask, Error> {
        let (pages, mut mask) = (self.clip(block), Mask::NONE);
        match Pagemap::get() {
            _ if self.is_hugetlb() => self.in_core(block),
            Some(pagemap) => {
                let result = pagemap.for_each(self.span(pages), true, |page| mask.insert(page));
                result.map(|()| mask).map_err(host_call("inspect", pages))
            }
            None if rustix::system::sysinfo().totalswap == 0 => self.in_core(block),
            None => Ok(Mask::of(block, pages)),
        }
    }
}
