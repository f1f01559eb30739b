//! How to build an address space.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::LazyLock;
use std::thread::available_parallelism;
use std::time::Duration;

use crate::addr::BLOCK_PAGES;
use crate::index::Design;
use crate::{ByteSize, Error, FaultScope, Features, HostNode, PageRange, Region, RegionKind, Restore};

/// The page table's directory is flat, which costs 128 KiB per TiB below the highest region.
const ADDRESS_LIMIT: u64 = 1 << 46;

/// Asked once, since a confined process can no longer read its cgroup's quota.
pub(crate) fn cores() -> NonZeroUsize {
    static CORES: LazyLock<NonZeroUsize> = LazyLock::new(|| available_parallelism().unwrap_or(NonZeroUsize::MIN));
    *CORES
}

/// Who fills a page on first touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Paging {
    /// Pager threads in this process, through userfaultfd. They leave a block of zeros with small pages to the host
    /// kernel for as long as nothing there needs them.
    Managed,
    /// The host kernel. Unplugged memory is then inaccessible only in empty slots, and write
    /// protection is refused.
    Kernel,
    /// As `Managed`, but on a private mapping of a memory file that is a memfd or lies on a tmpfs, whose pages all users
    /// share until they write. There are no huge frames, and shared pages count as resident, but towards no limit. Where the
    /// host cannot do that, the mode is `File`.
    SharedImage,
    /// The host kernel, on a private mapping of the memory file, shared through its page cache. A
    /// discard brings the file's bytes back, and unplugged memory is accessible. A tmpfs fills each hole of the file that is touched,
    /// and raises `SIGBUS` if it has no room. It can [become](crate::AddressSpace::trap_all_faults) `Managed`.
    File,
    /// Another process, which is given [`AddressSpace::handlers_userfaultfd`](crate::AddressSpace::handlers_userfaultfd).
    /// It decides what a touch of unplugged memory does.
    External,
}

/// The size of the host pages behind guest memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PageSize {
    /// Small pages, or huge ones where the host gives those to all memory. Managed paging takes transparent huge
    /// pages where memory is dense instead, if the host can move them.
    #[default]
    Adaptive,
    /// A transparent huge page on the first touch of a block that is wholly plugged and free. Giving
    /// part of one back splits it. With kernel paging, memory is plugged and unplugged in whole
    /// blocks, and there is no [`RegionKind::Pool`].
    Transparent,
    /// 2 MiB pages from the host's hugetlb pool, taken on first touch and not reserved. One goes back
    /// only when all of it is given back. Regions, plugs and unplugs are whole blocks, and there is no
    /// [`RegionKind::Pool`], write protection or [`Source`](crate::Source).
    ///
    /// While the pool is empty, [`Arena::populate`](crate::Arena::populate) and an
    /// [`Access`](crate::Access) fail, and any other first touch raises `SIGBUS` or `SIGSEGV`.
    Hugetlb,
}

/// What makes an address space scale. Switch one off only to measure what it buys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mechanisms {
    /// Each arena allocates in a part of the pool of its own. Otherwise all search the whole pool,
    /// from the same hints.
    pub arenas: bool,
    /// Regions are cut into sections of the index. Otherwise each region is one section.
    pub separators: bool,
    /// Arenas count in batches. Otherwise every change goes to one shared word.
    pub scalable_counter: bool,
    /// Faults take no lock of the map. Otherwise each takes LR and the range lock.
    pub lock_free_faults: bool,
    /// Discards are deferred. Otherwise [`Arena::unplug`](crate::Arena::unplug) and
    /// [`Arena::inflate`](crate::Arena::inflate) do theirs before they return.
    pub lazy_shootdowns: bool,
    /// Each arena has its own part of the two-level lock. Otherwise that is one global lock.
    pub local_locks: bool,
    /// With managed paging, the host kernel serves the scattered first touches of a block after its first. Otherwise
    /// each goes to a pager.
    pub delegation: bool,
}

impl Mechanisms {
    /// The default.
    pub const ALL: Self = Self {
        arenas: true,
        separators: true,
        scalable_counter: true,
        lock_free_faults: true,
        lazy_shootdowns: true,
        local_locks: true,
        delegation: true,
    };
}

/// Keeps part of the memory, and the work on it, on one NUMA node of the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// Several bindings may name one node.
    pub node: HostNode,
    /// Each is whole 2 MiB blocks of one region that is no pool.
    pub ranges: Vec<PageRange>,
    /// The arenas whose own parts of the pool lie there too.
    pub arenas: Range<usize>,
}

/// The settings of an [`AddressSpace`](crate::AddressSpace).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// At least one; ascending and disjoint.
    pub regions: Vec<Region>,
    /// Where [files](crate::AddressSpace::add_file) may lie, above all regions.
    pub file_window: Option<PageRange>,
    /// Makes each region a file that [another process can map](crate::AddressSpace::shared_regions). It takes kernel paging, and has
    /// no transparent huge pages. Nothing sees that process's writes, so there is no capture, no eviction and no restore.
    pub is_shared: bool,
    /// One for each vCPU, and for each other thread that changes the map.
    pub arenas: NonZeroUsize,
    /// The host decides where the rest lies. Each node that they name gets at least one pager.
    pub bindings: Vec<Binding>,
    /// `None` takes managed paging where the host allows it, and kernel paging elsewhere. With a
    /// memory file, both `None` and kernel paging mean [`Paging::File`].
    pub paging: Option<Paging>,
    /// A save to start from. Its extents decide what is plugged.
    pub restore: Option<Restore>,
    /// Keeps what [`AddressSpace::take_dirty`](crate::AddressSpace::take_dirty) returns.
    pub track_dirty: bool,
    /// [`PageSize::Adaptive`] by default.
    pub page_size: PageSize,
    /// The number of pager shards. `None` takes one per arena, and at most one per host core.
    pub pager_threads: Option<NonZeroUsize>,
    /// The most threads that share one drain, or evict side by side. `None` takes as many as for `pager_threads`.
    pub reclaim_threads: Option<NonZeroUsize>,
    /// Whose faults the pagers must catch.
    pub fault_scope: FaultScope,
    /// The host features that may be used, if the host has them.
    pub features: Features,
    /// The most memory that may be plugged at once, [`RegionKind::Ram`] included.
    pub plug_limit: Option<ByteSize>,
    /// The reclaimer drains when this much is pending. By default it is 64 MiB for each arena.
    pub drain_budget: ByteSize,
    /// The reclaimer drains when a discard has been pending this long. One second by default.
    pub drain_age: Duration,
    /// How long a lock waits for a device to let go of its range. Five seconds by default.
    pub access_wait: Duration,
    /// The structure that maps ranges.
    pub index: Design,
    /// All of them by default.
    pub mechanisms: Mechanisms,
    /// Called first on each pager's thread, for example to confine it. A pager, the reclaimer and the evictor start
    /// helper threads, which inherit that, and do without them where the host refuses.
    pub on_pager_start: fn(),
    /// The same on each of the reclaimer's, which has one only while it has work.
    pub on_reclaimer_start: fn(),
    /// The same on the evictor's.
    pub on_evictor_start: fn(),
}

impl Config {
    /// The default settings for these regions.
    pub fn new(regions: Vec<Region>, arenas: NonZeroUsize) -> Self {
        Self {
            regions,
            file_window: None,
            is_shared: false,
            arenas,
            bindings: Vec::new(),
            paging: None,
            restore: None,
            track_dirty: false,
            page_size: PageSize::default(),
            pager_threads: None,
            reclaim_threads: None,
            fault_scope: FaultScope::default(),
            features: Features::ALL,
            plug_limit: None,
            drain_budget: ByteSize::from_mib(64 * arenas.get() as u64),
            drain_age: Duration::from_secs(1),
            access_wait: Duration::from_secs(5),
            index: Design::default(),
            mechanisms: Mechanisms::ALL,
            on_pager_start: || {},
            on_reclaimer_start: || {},
            on_evictor_start: || {},
        }
    }

    /// The default number of pager shards for so many vCPUs.
    pub fn default_pager_threads(vcpus: NonZeroUsize) -> NonZeroUsize {
        vcpus.min(cores())
    }

    pub(crate) fn shards(&self) -> usize {
        let wanted = self.pager_threads.unwrap_or_else(|| Self::default_pager_threads(self.arenas));
        wanted.get().max(self.host_nodes().len())
    }

    /// Those of the bindings, once each and ascending.
    pub(crate) fn host_nodes(&self) -> Vec<HostNode> {
        Vec::from_iter(BTreeSet::from_iter(self.bindings.iter().map(|binding| binding.node)))
    }

    /// Each arena's own part of the pool. There are none if the pool is too small to divide.
    pub(crate) fn private_parts(&self) -> Vec<PageRange> {
        let Some(pool) = self.regions.iter().find(|region| region.kind == RegionKind::Pool) else { return Vec::new() };
        match pool.range.pages() / 2 / self.arenas.get() as u64 / BLOCK_PAGES * BLOCK_PAGES {
            0 => Vec::new(),
            each => pool.range.chunks(each).take(self.arenas.get()).collect(),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let refuse = |flaw: String| Err(Error::Config(flaw));
        if self.regions.is_empty() {
            return refuse("there is no region".into());
        }
        let ranges = self.regions.iter().map(|region| region.range).chain(self.file_window);
        if !ranges.is_sorted_by(|a, b| a.end <= b.start) {
            return refuse("the regions overlap or are not in ascending order".into());
        }
        if self.regions.iter().filter(|region| region.kind == RegionKind::Pool).count() > 1 {
            return refuse("there is more than one pool".into());
        }
        for Region { range, kind } in &self.regions {
            if !range.start.is_multiple_of(BLOCK_PAGES) {
                return refuse(format!("{range} does not start on a 2 MiB boundary"));
            }
            if range.end().get() > ADDRESS_LIMIT {
                return refuse(format!("{range} ends above {}", ByteSize::new(ADDRESS_LIMIT)));
            }
            if self.page_size == PageSize::Hugetlb {
                if *kind == RegionKind::Pool {
                    return refuse("a pool hands out 4 KiB pages, so hugetlb pages cannot back it".into());
                }
                if !range.end.is_multiple_of(BLOCK_PAGES) {
                    return refuse(format!("hugetlb pages need a multiple of 2 MiB, and {range} is {}", range.size()));
                }
            }
            if let RegionKind::Hotplug { slot } = kind
                && (*slot == ByteSize::ZERO || !slot.bytes().is_multiple_of(ByteSize::BLOCK.bytes()))
            {
                return refuse(format!("a slot of {slot} is no multiple of 2 MiB"));
            }
        }
        self.validate_bindings().and_then(|()| self.validate_restore())
    }

    fn validate_bindings(&self) -> Result<(), Error> {
        let mut ranges = Vec::from_iter(self.bindings.iter().flat_map(|binding| &binding.ranges).copied());
        ranges.sort_by_key(|range| range.start);
        let fits = |range: &PageRange| {
            let has_it = |region: &Region| region.kind != RegionKind::Pool && region.range.covers(*range);
            let ends_well =
                range.end.is_multiple_of(BLOCK_PAGES) || self.regions.iter().any(|it| it.range.end == range.end);
            range.start.is_multiple_of(BLOCK_PAGES) && ends_well && self.regions.iter().any(has_it)
        };
        match ranges.iter().find(|range| !fits(range)) {
            Some(range) => Err(Error::Config(format!("the bound range {range} is not whole blocks of one region"))),
            None if ranges.is_sorted_by(|a, b| a.end <= b.start) => Ok(()),
            None => Err(Error::Config("the bound ranges overlap".into())),
        }
    }

    fn validate_restore(&self) -> Result<(), Error> {
        let (restore, refuse) = (self.restore.as_ref(), |flaw| Err(Error::Unsupported(flaw)));
        restore.map(|restore| restore.manifest.check(&self.regions)).transpose()?;
        let (has_file, records) = restore.map_or((false, false), |restore| (restore.file.is_some(), restore.record));
        match self.paging {
            paging if self.is_shared && (restore.is_some() || paging.is_some_and(|it| it != Paging::Kernel)) => {
                refuse("memory that another process maps needs kernel paging, and cannot be restored")
            }
            paging if paging != Some(Paging::Managed) && restore.is_some_and(|it| it.manifest.frames.is_some()) => {
                refuse("a compressed memory file needs managed paging")
            }
            Some(Paging::External) if restore.is_none() || has_file => {
                refuse("external paging needs a manifest, and no file")
            }
            Some(Paging::File | Paging::SharedImage) if !has_file => refuse("this paging mode needs a memory file"),
            paging if restore.is_some() && !has_file && paging != Some(Paging::External) => {
                refuse("a restore needs a memory file, or external paging")
            }
            paging if records && paging != Some(Paging::Managed) => {
                refuse("recording a working set needs managed paging")
            }
            _ if has_file && self.page_size == PageSize::Hugetlb => {
                refuse("a memory file cannot back hugetlb pages: use a handler, or other pages")
            }
            _ => Ok(()),
        }
    }
}
