//! The address space: the layers below put together, their threads, and all that callers use.

mod access;
mod arena;
mod arrival;
mod audit;
mod balloon;
mod copies;
mod cursor;
mod departure;
mod limit;
mod occupancy;
mod parts;
#[cfg(traced)]
mod played;
mod replacement;
mod saves;
mod stats;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use bellows_on_call::OnCall;
use rustix::event::{EventfdFlags, eventfd};
use vm_memory::GuestRegionCollection;

pub use access::Access;
pub use arena::Arena;
pub use audit::Flaw;
pub use cursor::Cursor;
pub use departure::Packer;
pub use occupancy::Occupancy;
pub use stats::{ArenaStats, Stats, Worker};

use crate::arena_ids::ArenaIds;
use crate::backing::Backings;
use crate::budget::Budget;
use crate::capture::Captures;
use crate::cold::Table;
use crate::delegation::Delegation;
use crate::dirty::DirtyLog;
use crate::error::OnFailure;
use crate::events::{Event, Events};
use crate::evict::{Evictor, OnShortage};
use crate::fault::Faults;
use crate::host::{PAGE, on_node};
use crate::index::Design;
use crate::map::Map;
use crate::reclaim::Reclaim;
use crate::sync::Mutex;
use crate::{ArenaId, ByteSize, Config, Error, Extent, Features, FileRegion, Gpa, HostRegion, PageRange, Paging};

/// A guest's physical memory, with the threads that fill and reclaim it.
///
/// Changes go through an [`Arena`]. Dropping the space stops the threads and unmaps the memory.
pub struct AddressSpace {
    pub(crate) arenas: ArenaIds,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) delegation: Arc<Delegation>,
    pub(crate) events: Arc<Events>,
    pub(crate) faults: Arc<Faults>,
    pub(crate) reclaim: Arc<Reclaim>,
    /// Present with a cold store. Not modelled, since a model sets it before its threads start.
    pub(crate) evictor: OnceLock<Arc<Evictor>>,
    on_shortage: Arc<OnShortage>,
    /// Relaxed, and not modelled: it only puts a hibernation off.
    had_input: std::sync::atomic::AtomicBool,
    captures: Captures,
    dirty: DirtyLog,
    on_failure: OnFailure,
    threads: Mutex<Threads>,
}

struct Threads {
    running: Vec<JoinHandle<()>>,
    reclaimer: Option<OnCall>,
    /// Ends the pagers.
    stop: Option<Arc<OwnedFd>>,
    /// How many of those have been started.
    pagers: usize,
    on_pager_start: fn(),
    on_evictor_start: fn(),
}

impl Threads {
    fn spawn(&mut self, name: String, prepare: fn(), body: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            prepare();
            body();
        });
        thread.map(|thread| self.running.push(thread)).map_err(Error::Thread)
    }
}

impl AddressSpace {
    /// Maps the regions and starts the threads.
    ///
    /// A pager, the reclaimer or the evictor calls `on_failure` when the host fails it. No data is lost, and a
    /// fault that could not be served is tried again, but the owner should stop the guest.
    ///
    /// It is also called with [`Error::NoHugePages`], by a pager or by whoever uses an
    /// [`Access`](crate::Access). A fault is then not tried again, and ends in a signal.
    pub fn new(config: &Config, on_failure: impl Fn(Error) + Send + Sync + 'static) -> Result<Self, Error> {
        let space = Self::without_threads(config, Arc::new(on_failure))?;
        space.start_threads(config).map(|()| space)
    }

    fn start_threads(&self, config: &Config) -> Result<(), Error> {
        let mut threads = self.threads.lock();
        let stop = Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::Thread(errno.into()))?);
        threads.stop = Some(stop);
        threads.reclaimer = Some(self.reclaim.start_reclaimer(config.on_reclaimer_start, self.on_failure.clone())?);
        if self.features().async_reads && self.backings.image_for_pagers().is_some_and(|image| image.allow_async()) {
            self.faults.open_rings();
        }
        self.start_pagers(&mut threads, self.pager_threads())
    }

    fn start_pagers(&self, threads: &mut Threads, count: usize) -> Result<(), Error> {
        for shard in threads.pagers..count {
            let (faults, on_failure) = (self.faults.clone(), self.on_failure.clone());
            let (arena, stop) = (self.arenas.pager(shard), threads.stop.clone().expect("the space has threads"));
            let node = self.backings.node_of_shard(shard);
            let serve = move || on_node(node, || faults.pager(arena).run(shard, stop.as_fd(), &*on_failure));
            threads.spawn(format!("pager {shard}"), threads.on_pager_start, serve)?;
            threads.pagers += 1;
        }
        Ok(())
    }

    /// The handle through which one thread at a time best reads and changes the map.
    ///
    /// # Panics
    /// If there are not that many arenas.
    pub fn arena(&self, id: ArenaId) -> Arena<'_> {
        assert!(id.0 < self.arenas.callers, "arena {} of {}", id.0, self.arenas.callers);
        Arena::new(self, id)
    }

    /// The raw host mappings, for KVM's memory slots and for loaders that run before the guest.
    ///
    /// Nothing is checked: touching an unplugged page or writing a protected one raises `SIGBUS`
    /// or `SIGSEGV`. Devices use [`Arena::access`].
    pub fn host_memory(&self) -> &GuestRegionCollection<HostRegion> {
        &self.backings.memory
    }

    /// Maps a file into a free part of [`Config::file_window`], and returns its host address, for a KVM memory slot.
    pub fn add_file(&self, region: &FileRegion) -> Result<*mut u8, Error> {
        self.backings.files.add(region)
    }

    /// Takes the file at `range` out again. An [`Access`] that is older raises `SIGSEGV` if it touches that.
    pub fn remove_file(&self, range: PageRange) -> Result<(), Error> {
        self.backings.files.remove(range)
    }

    /// Each region with the file that another process can map it by. There are none unless [`Config::is_shared`].
    pub fn shared_regions(&self) -> impl Iterator<Item = (&HostRegion, &std::fs::File)> {
        self.backings.iter().filter_map(|backing| backing.exported())
    }

    /// The guest address behind a host address, such as that of a `SIGBUS`. Takes no lock.
    pub fn guest_address(&self, host_address: usize) -> Option<Gpa> {
        let page = self.backings.page_at(host_address)?;
        Some(Gpa::new(page.gpa().get() + (host_address % PAGE) as u64))
    }

    /// The page that a pager last refused, for signals and errors that carry no address.
    pub fn last_refused(&self) -> Option<Gpa> {
        *self.faults.last_refused.lock()
    }

    /// The index in use, for reports.
    pub fn index(&self) -> Design {
        self.map.index.design()
    }

    /// The paging mode in use.
    pub fn paging(&self) -> Paging {
        self.backings.paging()
    }

    /// Explains a signal or an `EFAULT` on plugged memory. With kernel paging, that is the only sign
    /// of a vCPU's touch for which the host had no hugetlb page.
    ///
    /// # Errors
    /// [`Error::NoHugePages`] if this space uses the hugetlb pool, and that is empty, or was within the
    /// last half second.
    pub fn check_hugetlb_pool(&self) -> Result<(), Error> {
        self.backings.check_hugetlb_pool()
    }

    /// Why no pager is in use, if the choice was left open or the image was to be shared.
    pub fn fallback_cause(&self) -> Option<&io::Error> {
        self.backings.fallback.as_ref()
    }

    /// The number of pager shards; none with kernel paging.
    pub fn pager_threads(&self) -> usize {
        self.backings.pagers()
    }

    /// The host features that were both allowed and found.
    pub fn features(&self) -> Features {
        self.backings.features()
    }

    /// Does every pending discard now, and returns what was freed during the call. It also drops the
    /// sources that nothing uses.
    pub fn reclaim(&self) -> Result<ByteSize, Error> {
        let before = self.events.sum(Event::PageFreed);
        self.reclaim.drain_all()?;
        self.map.release_unused_sources();
        Ok(ByteSize::from_pages(self.events.sum(Event::PageFreed) - before))
    }

    /// Asks the reclaimer to do every pending discard, and returns at once.
    pub fn reclaim_soon(&self) {
        self.reclaim.log.drain_soon();
    }

    /// Makes every ballooned page RAM again, as a reset of the balloon device demands.
    pub fn reset_balloon(&self) {
        let _all = self.map.two_level.global_write();
        Arena::new(self, ArenaId(0)).deflate_all();
    }

    /// Every extent, ascending, as they all stood at one moment.
    pub fn extents(&self) -> Vec<(PageRange, Extent)> {
        let _all = self.map.two_level.global_read();
        self.map.entries().into_iter().map(|(range, entry)| (range, entry.extent)).collect()
    }

    /// What the host kernel says that it backs. Takes time in proportion to the regions' size.
    pub fn host_resident(&self) -> Result<ByteSize, Error> {
        self.backings.pages_in_core().map(ByteSize::from_pages)
    }

    /// The memory that the page table takes.
    pub fn page_table_size(&self) -> ByteSize {
        self.table.footprint()
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        let mut threads = self.threads.lock();
        let Some(stop) = threads.stop.take() else { return };
        self.reclaim.log.stop();
        self.budget.stop_evictor();
        rustix::io::write(&stop, &1u64.to_ne_bytes()).expect("an eventfd takes its first write");
        threads.reclaimer = None;
        for thread in threads.running.drain(..) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
