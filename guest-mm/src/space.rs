//! The address space: its parts, its threads, and the operations on the whole of it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use vm_memory::{GuestMemoryBackend, GuestRegionCollection};

use crate::budget::Budget;
use crate::cold::Store;
use crate::counter::Counter;
use crate::drought::Drought;
use crate::gate::Gate;
use crate::holes::Holes;
use crate::host::{self, Host, Mapping, PAGE, Protection};
use crate::index::{AnyIndex, Design};
use crate::layout::Layout;
use crate::refcache::Weak;
use crate::shootdown::{self, Shootdowns};
use crate::snapshot::{Dirty, Image, LiveCopy, Recording};
use crate::source::Sources;
use crate::stats::{Event, Events};
use crate::sync::Mutex;
use crate::table::PageTable;
use crate::two_level::TwoLevelLock;
use crate::{
    Arena, ArenaId, ByteSize, Config, Error, Extent, Features, Gpa, HostRegion, Mechanisms, PageRange, PageSet, Paging,
    RegionKind, pager,
};

/// What the callers and the threads share.
pub(crate) struct Core {
    pub(crate) layout: Layout,
    pub(crate) host: Host,
    /// What fills copy from.
    pub(crate) zeros: Mapping,
    pub(crate) index: AnyIndex,
    pub(crate) sources: Sources,
    /// The memory file of a restore.
    pub(crate) image: Option<Arc<Image>>,
    /// It as a source, where pagers fill from it. It has a link for good.
    pub(crate) image_source: Option<Weak>,
    /// The pages for which an external handler has data.
    pub(crate) handlers_data: PageSet,
    pub(crate) recording: Option<Recording>,
    pub(crate) dirty: Option<Dirty>,
    pub(crate) copy: LiveCopy,
    pub(crate) table: PageTable,
    pub(crate) modes: TwoLevelLock,
    pub(crate) gate: Gate,
    /// Present with hugetlb pages under kernel paging.
    pub(crate) drought: Option<Drought>,
    /// Present with transparent huge pages under kernel paging.
    pub(crate) holes: Option<Holes>,
    pub(crate) shootdowns: Shootdowns,
    pub(crate) plugged: Counter,
    pub(crate) stocked: Counter,
    pub(crate) budget: Budget,
    /// Set once. Not modelled, since a model sets it before its threads start.
    pub(crate) cold: std::sync::OnceLock<Box<Store>>,
    pub(crate) on_evictor_start: fn(),
    pub(crate) events: Events,
    pub(crate) last_refused: Mutex<Option<Gpa>>,
    pub(crate) access_wait: Duration,
    pub(crate) mechanisms: Mechanisms,
    /// The callers' arenas. After them come one for each pager and one for whoever drains.
    pub(crate) arenas: usize,
    pub(crate) on_failure: Box<dyn Fn(Error) + Send + Sync>,
}

impl Core {
    pub(crate) fn new(config: &Config, on_failure: Box<dyn Fn(Error) + Send + Sync>) -> Result<Self, Error> {
        config.validate()?;
        let host = Host::new(config)?;
        let arenas = config.arenas.get();
        let all = arenas + host.uffds.len() + 1;
        let layout = Layout::new(config);
        let batches = |counter: Counter| counter.batched(config.mechanisms.scalable_counter);
        let (restore, image, sources) = (config.restore.as_ref(), config.image(), Sources::new(all));
        let image_source = image.clone().filter(|_| host.paging.has_pagers()).map(|image| {
            let source = sources.insert(ArenaId(0), Box::new(image));
            sources.local(ArenaId(0)).link(source.weak(), 1);
            source.weak()
        });
        let handled = restore.filter(|_| host.paging == Paging::External);
        let core = Self {
            zeros: pager::zeros().map_err(Error::Thread)?,
            index: AnyIndex::new(config.index, &layout.sections, all),
            sources,
            image,
            image_source,
            handlers_data: handled.map(|restore| restore.manifest.data.clone()).unwrap_or_default(),
            recording: restore.filter(|restore| restore.record).map(|_| Recording::new()),
            dirty: config.track_dirty.then(|| Dirty::new(layout.extent())),
            copy: LiveCopy::default(),
            table: PageTable::new(layout.extent(), all, config),
            modes: TwoLevelLock::new(if config.mechanisms.local_locks { all } else { 1 }),
            gate: Gate::new(&layout.sections),
            drought: (host.is_hugetlb() && host.paging == Paging::Kernel).then(Drought::default),
            holes: Holes::new(&host, &config.regions),
            shootdowns: Shootdowns::new(config),
            plugged: batches(Counter::limited(arenas, config.plug_limit.unwrap_or(ByteSize::new(u64::MAX)).pages())),
            stocked: Counter::unlimited(all, 0),
            budget: Budget::new(all, config.mechanisms.scalable_counter),
            cold: std::sync::OnceLock::new(),
            on_evictor_start: config.on_evictor_start,
            events: Events::new(all),
            last_refused: Mutex::default(),
            access_wait: config.access_wait,
            mechanisms: config.mechanisms,
            layout,
            host,
            arenas,
            on_failure,
        };
        for region in &config.regions {
            match region.kind {
                RegionKind::Ram if restore.is_none() => Arena::new(&core, ArenaId(0)).plug(region.range)?,
                RegionKind::Hotplug { .. } if core.seals_slots() => {
                    core.host.protect(region.range, Protection::None)?
                }
                _ => {}
            }
        }
        restore.map(|restore| core.restore(&restore.manifest)).transpose()?;
        Ok(core)
    }

    /// Whether pagers of ours fill memory, so that the page table knows what is resident.
    pub(crate) fn managed(&self) -> bool {
        self.host.paging.has_pagers()
    }

    /// Whether empty hotplug slots are made inaccessible. After a restore, mappings stay whole instead.
    pub(crate) fn seals_slots(&self) -> bool {
        self.host.paging == Paging::Kernel
    }

    /// Whether there is a source that may come to be unused.
    pub(crate) fn has_sources(&self) -> bool {
        self.sources.len() > usize::from(self.image_source.is_some())
    }

    pub(crate) fn release_sources(&self) {
        if self.has_sources() {
            self.sources.settle(|_, source| drop(source));
        }
    }

    pub(crate) fn pager_arena(&self, shard: usize) -> ArenaId {
        ArenaId(self.arenas + shard)
    }

    pub(crate) fn drain_arena(&self) -> ArenaId {
        self.pager_arena(self.host.uffds.len())
    }
}

/// A guest's physical memory, with the threads that fill and reclaim it.
///
/// Changes go through an [`Arena`]. Dropping the space stops the threads and unmaps the memory.
pub struct AddressSpace {
    pub(crate) core: Arc<Core>,
    stop: Arc<OwnedFd>,
    pub(crate) threads: Mutex<Vec<JoinHandle<()>>>,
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
        let space = Self {
            core: Arc::new(Core::new(config, Box::new(on_failure))?),
            stop: Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| Error::Thread(errno.into()))?),
            threads: Mutex::default(),
        };
        let keep = |thread| space.threads.lock().push(thread);
        space.spawn(config.on_reclaimer_start, "reclaimer".into(), shootdown::run_reclaimer).map(keep)?;
        for shard in 0..space.pager_threads() {
            let stop = space.stop.clone();
            let serve = move |core: &Core| pager::run(core, shard, stop.as_fd());
            space.spawn(config.on_pager_start, format!("pager {shard}"), serve).map(keep)?;
        }
        Ok(space)
    }

    pub(crate) fn spawn(
        &self,
        prepare: fn(),
        name: String,
        body: impl FnOnce(&Core) + Send + 'static,
    ) -> Result<JoinHandle<()>, Error> {
        let core = self.core.clone();
        let thread = std::thread::Builder::new().name(name).spawn(move || {
            prepare();
            body(&core);
        });
        thread.map_err(Error::Thread)
    }

    /// The handle through which one thread at a time best reads and changes the map.
    ///
    /// # Panics
    /// If there are not that many arenas.
    pub fn arena(&self, id: ArenaId) -> Arena<'_> {
        assert!(id.0 < self.core.arenas, "arena {} of {}", id.0, self.core.arenas);
        Arena::new(&self.core, id)
    }

    /// The raw host mappings, for KVM's memory slots and for loaders that run before the guest.
    ///
    /// Nothing is checked: touching an unplugged page or writing a protected one raises `SIGBUS`
    /// or `SIGSEGV`. Devices use [`Arena::access`].
    pub fn host_memory(&self) -> &GuestRegionCollection<HostRegion> {
        &self.core.host.memory
    }

    /// The guest address behind a host address, such as that of a `SIGBUS`. Takes no lock.
    pub fn guest_address(&self, host_address: usize) -> Option<Gpa> {
        let page = self.core.host.page_at(host_address)?;
        Some(Gpa::new(page.gpa().get() + (host_address % PAGE) as u64))
    }

    /// The page that a pager last refused, for signals and errors that carry no address.
    pub fn last_refused(&self) -> Option<Gpa> {
        *self.core.last_refused.lock()
    }

    /// The index in use, for reports.
    pub fn index(&self) -> Design {
        self.core.index.design()
    }

    /// The paging mode in use.
    pub fn paging(&self) -> Paging {
        self.core.host.paging
    }

    /// With [`Paging::External`], what the handler serves. It also tells of discards, each of which waits
    /// until it has been read. Guest memory must not be touched before the handler has it.
    pub fn handlers_userfaultfd(&self) -> Option<BorrowedFd<'_>> {
        (self.paging() == Paging::External).then(|| self.core.host.uffds[0].as_fd())
    }

    /// Explains a signal or an `EFAULT` on plugged memory. With kernel paging, that is the only sign
    /// of a vCPU's touch for which the host had no hugetlb page.
    ///
    /// # Errors
    /// [`Error::NoHugePages`] if this space uses the hugetlb pool, and that is empty, or was within the
    /// last half second.
    pub fn check_hugetlb_pool(&self) -> Result<(), Error> {
        if self.core.drought.as_ref().is_some_and(Drought::is_on) {
            return Err(Error::NoHugePages);
        }
        if self.core.host.is_hugetlb() { host::check_pool() } else { Ok(()) }
    }

    /// Why no pager is in use, if the choice was left open or the image was to be shared.
    pub fn fallback_cause(&self) -> Option<&io::Error> {
        self.core.host.fallback.as_ref()
    }

    /// The number of pager shards; none with kernel paging.
    pub fn pager_threads(&self) -> usize {
        if self.core.managed() { self.core.host.uffds.len() } else { 0 }
    }

    /// The host features that were both allowed and found.
    pub fn features(&self) -> Features {
        self.core.host.features
    }

    /// Does every pending discard now, and returns what was freed during the call. It also drops the
    /// sources that nothing uses.
    pub fn reclaim(&self) -> Result<ByteSize, Error> {
        let before = self.core.events.sum(Event::PageFreed);
        shootdown::drain_all(&self.core)?;
        self.core.release_sources();
        Ok(ByteSize::from_pages(self.core.events.sum(Event::PageFreed) - before))
    }

    /// Asks the reclaimer to do every pending discard, and returns at once.
    pub fn reclaim_soon(&self) {
        self.core.shootdowns.urge();
    }

    /// Makes every ballooned page RAM again, as a reset of the balloon device demands.
    pub fn reset_balloon(&self) {
        let _all = self.core.modes.global_write();
        Arena::new(&self.core, ArenaId(0)).deflate_all();
    }

    /// Every extent, ascending, as they all stood at one moment.
    pub fn extents(&self) -> Vec<(PageRange, Extent)> {
        let _all = self.core.modes.global_read();
        self.core.entries().into_iter().map(|(range, entry)| (range, entry.extent)).collect()
    }

    /// What the host kernel says that it backs. Takes time in proportion to the regions' size.
    pub fn host_resident(&self) -> Result<ByteSize, Error> {
        let mut pages = 0;
        self.host_memory()
            .iter()
            .try_for_each(|region| self.core.host.for_each_in_core(region.range(), |_| pages += 1))?;
        Ok(ByteSize::from_pages(pages))
    }

    /// The memory that the page table takes.
    pub fn page_table_size(&self) -> ByteSize {
        self.core.table.footprint()
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        self.core.shootdowns.stop();
        self.core.budget.stop_evictor();
        rustix::io::write(&self.stop, &1u64.to_ne_bytes()).expect("an eventfd takes its first write");
        for thread in self.threads.lock().drain(..) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
