//! Eviction, and the cold store that evicted pages go to.
//!
//! A page leaves in two steps. It is compressed and encrypted into a *segment* in memory and unmapped, and
//! is then *staged*: a touch brings it back with no I/O. Only the oldest segment is written to the file, so
//! what goes there has been seen to be unused. Each block of the page table has a [`Shelf`] that says where
//! its cold pages are.
//!
//! Threads: the evictor, or a caller of [`AddressSpace::evict_all`], holds the [`Segments`] and does all
//! writing. Pagers and saves read.
//! Lock order: the segments, a drain, a block, and then a segment's count or its place.
//! Guarantees: a page is unmapped only once its copy is whole, and a segment leaves memory only once the
//! file has taken it (I1). Whoever evicts needs no pager, and no lock of the map (I10).

mod compact;
mod evict;
mod evictor;
mod file;
mod recall;
mod record;
mod segments;
mod shelf;
mod stall;
mod victims;

use std::fs::File;

pub use file::COLD_STORE_MAGIC;
pub(crate) use recall::{Recall, STRIDE};
pub(crate) use shelf::{Guess, Shelf, Shelved};
pub use stall::Stall;

use crate::addr::BlockId;
use crate::counter::Counter;
use crate::ldu::{self, Scope};
use crate::refcache::Refcache;
use crate::space::Core;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use crate::sync::{Mutex, MutexGuard};
use crate::{AddressSpace, ByteSize, Error, Paging};
use file::StoreFile;
use record::Codec;
use segments::{Segment, Segments, Serial};

type OnStall = Box<dyn Fn(Option<Stall>) + Send + Sync>;

pub(crate) struct Store {
    file: StoreFile,
    codec: Codec,
    /// Each has a link for every byte that a cold page has in it.
    counted: Refcache<Segment>,
    /// The blocks that have pages in each segment.
    reverse: ldu::Map<Serial, BlockId>,
    segments: Mutex<Segments>,
    /// The bytes that cold pages take in segments.
    live: Counter,
    /// The pages evicted so far, which is the clock of refault distances, and makes nonces unique. Relaxed, as
    /// are the three figures below: the holder of the segments writes them, and a stale value harms no other.
    era: AtomicU64,
    staged_pages: AtomicU64,
    file_bytes: AtomicU64,
    /// Whether the proven pages leave so much of the limit that a wrong [`Guess`] would cost little.
    affords_guesses: AtomicBool,
    on_stall: OnStall,
}

impl Store {
    pub(crate) fn new(core: &Core, file: File, on_stall: OnStall) -> Result<Self, Error> {
        let arenas = core.drain_arena().0 + 1;
        Ok(Self {
            file: StoreFile::new(file)?,
            codec: Codec::new().map_err(Error::Thread)?,
            counted: Refcache::new(arenas),
            reverse: ldu::Map::new(Scope::PerArena(arenas)),
            segments: Mutex::new(Segments::new()),
            live: Counter::unlimited(arenas, segments::SEGMENT as u64),
            era: AtomicU64::default(),
            staged_pages: AtomicU64::default(),
            file_bytes: AtomicU64::default(),
            affords_guesses: AtomicBool::default(),
            on_stall,
        })
    }

    /// One step of the evictor, for a model to take.
    #[cfg(all(test, loom))]
    pub(crate) fn evict(&self, core: &Core, block: BlockId) -> Result<Option<u64>, Error> {
        evict::evict(core, &mut self.segments.lock(), block, |_, _| crate::table::Mask::ALL)
    }

    pub(crate) fn live(&self) -> ByteSize {
        ByteSize::new(self.live.sum())
    }

    pub(crate) fn staged(&self) -> ByteSize {
        ByteSize::from_pages(self.staged_pages.load(Relaxed))
    }

    pub(crate) fn file_size(&self) -> ByteSize {
        ByteSize::new(self.file_bytes.load(Relaxed))
    }

    pub(crate) fn era(&self) -> u64 {
        self.era.load(Relaxed)
    }

    pub(crate) fn affords_guesses(&self) -> bool {
        self.affords_guesses.load(Relaxed)
    }

    /// Nothing is evicted while the guard lives.
    pub(crate) fn hold(&self) -> MutexGuard<'_, impl Sized> {
        self.segments.lock()
    }
}

impl Core {
    /// For whoever has found a cold page.
    pub(crate) fn store(&self) -> &Store {
        self.cold.get().expect("only a space with a store has cold pages")
    }
}

impl AddressSpace {
    /// The lowest limit. A quarter of it is kept free for eviction to work in.
    pub const MIN_LIMIT: ByteSize = ByteSize::from_mib(32);

    /// Why this space cannot evict, and so have no limit, if it cannot.
    pub fn why_no_eviction(&self) -> Option<&'static str> {
        let host = &self.core.host;
        match host.paging {
            Paging::Managed if host.is_hugetlb() => Some("eviction needs pages that are not of the hugetlb pool"),
            Paging::Managed if !host.features.write_protect => {
                Some("eviction needs write protection, which this host's userfaultfd lacks")
            }
            Paging::Managed => None,
            Paging::Kernel => Some("eviction needs managed paging, and here the host kernel does the paging"),
            Paging::File => Some("eviction needs managed paging, and this memory is a mapping of its memory file"),
            Paging::SharedImage => Some("eviction needs managed paging, and this memory is shared with other clones"),
            Paging::External => Some("eviction needs managed paging, and here a handler does the paging"),
        }
    }

    /// Gives the space a file for evicted pages, and starts the evictor. The file must be open for reading
    /// and writing, and is emptied. Pages go there encrypted, under a key that ends with the space. From here
    /// on, whoever lets the host pin guest memory for a transfer must heed
    /// [`Access::has_met_eviction`](crate::Access::has_met_eviction).
    ///
    /// The evictor calls `on_stall` when the store holds the guest up, and with `None` when that is over.
    /// The faults concerned wait meanwhile. It must not wait for anything that touches guest memory.
    ///
    /// # Errors
    /// [`Self::why_no_eviction`], that there is a store already, or that the file cannot be written.
    pub fn attach_cold_store(
        &self,
        file: File,
        on_stall: impl Fn(Option<Stall>) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        self.why_no_eviction().map_or(Ok(()), |reason| Err(Error::Unsupported(reason)))?;
        let (core, mut threads) = (&self.core, self.threads.lock());
        if self.has_cold_store() {
            return Err(Error::Unsupported("there is a cold store already"));
        }
        let store = Store::new(core, file, Box::new(on_stall))?;
        threads.push(self.spawn(core.on_evictor_start, "evictor".into(), evictor::run)?);
        core.cold.get_or_init(|| Box::new(store));
        Ok(())
    }

    /// Whether [`Self::attach_cold_store`] has succeeded.
    pub fn has_cold_store(&self) -> bool {
        self.core.cold.get().is_some()
    }

    fn require_store(&self) -> Result<&Store, Error> {
        let refusal = || Error::Unsupported(self.why_no_eviction().unwrap_or("eviction needs a cold store"));
        self.core.cold.get().map(|store| &**store).ok_or_else(refusal)
    }

    /// Bounds the resident, stocked and staged memory together, or lifts the bound. It returns at once.
    /// Where more is in use, that falls to the limit while the guest runs.
    ///
    /// # Errors
    /// That there is no cold store, or [`Error::LimitTooLow`].
    pub fn set_limit(&self, limit: Option<ByteSize>) -> Result<(), Error> {
        if let Some(limit) = limit {
            self.require_store()?;
            if limit < Self::MIN_LIMIT {
                return Err(Error::LimitTooLow(limit));
            }
        }
        self.core.budget.set_limit(limit);
        Ok(())
    }

    /// Writes every resident page to the cold store, and returns how much that was. The guest may run, and
    /// keeps what it touches again meanwhile. `progress` hears how much is done.
    ///
    /// # Errors
    /// After [`Error::ColdStore`] the guest is unharmed, and part of its memory is still resident.
    pub fn evict_all(&self, progress: impl FnMut(ByteSize)) -> Result<ByteSize, Error> {
        let result = evictor::evict_all(&self.core, self.require_store()?, progress);
        self.core.budget.rouse_evictor();
        result
    }

    /// Why the cold store holds the guest up, if it does.
    pub fn stall(&self) -> Option<Stall> {
        self.core.budget.stall()
    }
}
