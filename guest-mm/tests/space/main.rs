//! The address space through its public API, with threads for vCPUs and the host's real paging.

mod access;
mod async_reads;
mod cold;
mod compressed;
mod delegation;
mod exported;
mod file_regions;
mod increments;
mod layers;
mod limit;
mod live;
mod loans;
mod page_sizes;
mod paging;
mod populate;
mod reclaim;
mod shared_files;
mod sharing;
mod signals;
mod snapshots;
mod sources;
mod threads;
mod transactions;

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use guest_mm::index::Design;
use guest_mm::{
    AddressSpace, ArenaId, ByteSize, Config, FaultScope, Features, Gfn, Gpa, PageRange, Paging, Region, RegionKind,
};
use vm_memory::Bytes;

const A: ArenaId = ArenaId(0);
/// Where the hotplug region and the pool start, in MiB. RAM starts at 0, and each has 256 MiB.
const HOTPLUG: u64 = 4096;
const POOL: u64 = 8192;

fn mib(start: u64, size: u64) -> PageRange {
    PageRange::new(Gpa::new(start << 20), ByteSize::from_mib(size)).unwrap()
}

fn page(at: Gfn) -> PageRange {
    PageRange::new(at.gpa(), ByteSize::PAGE).unwrap()
}

/// Managed paging on two shards. Nothing drains unless the test asks.
fn config() -> Config {
    let regions = vec![
        Region { range: mib(0, 256), kind: RegionKind::Ram },
        Region { range: mib(HOTPLUG, 256), kind: RegionKind::Hotplug { slot: ByteSize::from_mib(128) } },
        Region { range: mib(POOL, 256), kind: RegionKind::Pool },
    ];
    let mut config = Config::new(regions, NonZeroUsize::new(4).unwrap());
    config.paging = Some(Paging::Managed);
    config.fault_scope = FaultScope::User;
    // The counts of pages are then the same whatever the host gives unasked.
    config.features.huge_by_default = false;
    config.pager_threads = NonZeroUsize::new(2);
    config.reclaim_threads = NonZeroUsize::new(3);
    config.drain_budget = ByteSize::from_mib(1 << 20);
    config.drain_age = Duration::from_secs(3600);
    config
}

fn every_design() -> impl Iterator<Item = Config> {
    Design::ALL.iter().map(|&design| {
        let mut config = config();
        config.index = design;
        config
    })
}

/// Every index in both paging modes, and the default one also with none of the host's features.
fn every_config() -> impl Iterator<Item = Config> {
    [Paging::Managed, Paging::Kernel].into_iter().flat_map(|paging| {
        let mut bare = config();
        bare.features = Features::NONE;
        [bare].into_iter().chain(every_design()).map(move |mut config| {
            config.paging = Some(paging);
            config
        })
    })
}

/// A space whose index is checked when the test is done with it.
struct Checked(AddressSpace);

impl std::ops::Deref for Checked {
    type Target = AddressSpace;

    fn deref(&self) -> &AddressSpace {
        &self.0
    }
}

impl Drop for Checked {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.check_index().unwrap();
        }
    }
}

fn build(config: &Config) -> Checked {
    println!("{}, {:?} paging, {:?}", config.index, config.paging, config.features);
    let on_failure = |error| {
        eprintln!("a memory thread failed: {error:?}");
        std::process::abort();
    };
    Checked(AddressSpace::new(config, on_failure).unwrap())
}

/// Stamps each page as a vCPU would: with no check and no guard.
fn write(space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>, stamp: u64) {
    for page in pages {
        space.host_memory().write_obj(page.get() << 24 | stamp, page.gpa().into()).unwrap();
    }
}

fn read(space: &AddressSpace, page: Gfn) -> u64 {
    space.host_memory().read_obj(page.gpa().into()).unwrap()
}

#[track_caller]
fn check(space: &AddressSpace, pages: impl IntoIterator<Item = Gfn>, stamp: u64) {
    for page in pages {
        assert_eq!(read(space, page), page.get() << 24 | stamp, "the page at {} changed", page.gpa());
    }
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
