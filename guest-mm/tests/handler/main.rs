//! The handler against a real userfaultfd, with an address space of this process as its monitor.

mod paging;
mod races;
mod refusals;
mod working_set;

use std::fs::File;
use std::io::PipeWriter;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::thread::JoinHandle;

use guest_mm::handler::{Handler, HandlerError, MappedRegion, MemoryFile, Served};
use guest_mm::{
    AddressSpace, ArenaId, ByteSize, Config, Extent, FaultScope, Gpa, Manifest, PageRange, Paging, Region, RegionKind,
    Restore,
};
use vm_memory::Bytes;

/// Pages are numbered by their place in the file. So many lie in the first region, and as many in the second.
const HALF: u64 = 8192;
const PAGES: u64 = 2 * HALF;
const PAGE: u64 = 4096;

fn pages(first: u64, count: u64) -> PageRange {
    let address = if first < HALF { first * PAGE } else { (4 << 30) + (first - HALF) * PAGE };
    PageRange::new(Gpa::new(address), ByteSize::from_pages(count)).unwrap()
}

/// Holes of a few pages, and one of whole blocks.
fn saved(page: u64) -> u64 {
    if page % 100 >= 97 || (1024..2048).contains(&page) { 0 } else { page + 1 }
}

fn memory_file() -> (File, MemoryFile) {
    let file = tempfile::tempfile().unwrap();
    file.set_len(PAGES * PAGE).unwrap();
    for page in (0..PAGES).filter(|&page| saved(page) != 0) {
        file.write_all_at(&saved(page).to_ne_bytes(), page * PAGE).unwrap();
    }
    (file.try_clone().unwrap(), MemoryFile::new(file).unwrap())
}

struct Monitor(AddressSpace);

impl Monitor {
    fn new() -> Self {
        let ranges = [pages(0, HALF), pages(HALF, HALF)];
        let regions = ranges.map(|range| Region { range, kind: RegionKind::Ram });
        let (mut config, mut manifest) = (Config::new(regions.into(), NonZeroUsize::MIN), Manifest::default());
        manifest.extents = ranges.map(|range| (range, Extent::Ram)).into();
        (config.paging, config.fault_scope) = (Some(Paging::External), FaultScope::User);
        config.restore = Some(Restore::new(manifest.into(), None));
        Self(AddressSpace::new(&config, |error| panic!("{error:?}")).unwrap())
    }

    fn uffd(&self) -> OwnedFd {
        self.0.handlers_userfaultfd().unwrap().try_clone_to_owned().unwrap()
    }

    fn handler(&self, file: &MemoryFile) -> Handler {
        Handler::new(file, self.uffd(), &self.0.mapped_regions()).unwrap()
    }

    fn read(&self, page: u64) -> u64 {
        self.0.host_memory().read_obj(pages(page, 1).start().into()).unwrap()
    }

    fn write(&self, page: u64, value: u64) {
        self.0.host_memory().write_obj(value, pages(page, 1).start().into()).unwrap();
    }

    #[track_caller]
    fn check(&self, pages: impl IntoIterator<Item = u64>) {
        pages.into_iter().for_each(|page| assert_eq!(self.read(page), saved(page), "page {page}"));
    }

    fn discard(&self, first: u64, count: u64) {
        self.0.arena(ArenaId(0)).discard(&[pages(first, count)]).unwrap();
    }

    fn resident(&self) -> u64 {
        self.0.host_resident().unwrap().pages()
    }
}

struct Serving(PipeWriter, JoinHandle<Result<Served, HandlerError>>);

impl Serving {
    fn start(handler: Handler) -> Self {
        let (stop, running) = std::io::pipe().unwrap();
        Self(running, std::thread::spawn(move || handler.serve(stop.as_fd())))
    }

    fn end(self) -> Served {
        drop(self.0);
        self.1.join().unwrap().unwrap()
    }
}
