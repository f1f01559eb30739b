//! The cold store, which evicted pages go to.
//!
//! A page leaves in two steps. It is compressed and encrypted into a *segment* in memory and unmapped, and
//! is then *staged*: a touch brings it back with no I/O. Only the oldest segment is written to the file, so
//! what goes there has been seen to be unused. A block of the page table that has cold pages has a [`ColdBlock`]
//! that says where they are.
//!
//! Threads: whoever evicts holds the [`Segments`], and has helpers pack and write them. Pagers and saves read.
//! Lock order: the segments, a drain, a block, and then a segment's count or its place.
//! Guarantee: a segment leaves memory only once the file has taken it (I1).

mod block;
mod compact;
mod file;
mod packer;
mod read;
mod record;
mod segments;

use std::fs::File;
use std::sync::{Arc, OnceLock};

pub(crate) use block::{ColdBlock, HotGuess};
pub(crate) use compact::{Compaction, Compactor};
pub use file::COLD_STORE_MAGIC;
pub(crate) use packer::{NewRuns, Packer};
pub(crate) use read::{ColdRead, STRIDE};
pub(crate) use segments::Segments;

use crate::addr::BlockId;
use crate::arena_ids::ArenaIds;
use crate::budget::Budget;
use crate::counter::Counter;
use crate::ldu::{self, Scope};
use crate::refcache::Refcache;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use crate::table::PageTable;
use crate::{ArenaId, ByteSize, Error};
use file::StoreFile;
use record::Codec;
use segments::{Segment, Serial};

/// After so many looks that find nothing to tidy, the evictor waits for news.
const REVIEWS: u64 = 4;

/// The page table, with the places of its cold pages.
pub(crate) type Table = PageTable<ColdBlock>;

pub(crate) struct Store {
    file: StoreFile,
    codec: Codec,
    /// Each has a link for every byte that a cold page has in it.
    counted: Refcache<Segment>,
    /// The blocks that have pages in each segment.
    reverse: ldu::Map<Serial, BlockId>,
    /// Nothing is evicted while they are held.
    pub(crate) segments: Mutex<Segments>,
    /// The bytes that cold pages take in segments.
    live: Counter,
    /// Staged segments are charged to it.
    budget: Arc<Budget>,
    /// Of whoever holds the segments.
    arena: ArenaId,
    /// The pages evicted so far, which measures refault distances, and makes nonces unique. Relaxed, as
    /// are the three figures below: the holder of the segments writes them, and a stale value harms no other.
    eviction_clock: AtomicU64,
    staged_pages: AtomicU64,
    file_bytes: AtomicU64,
    /// Whether the active pages leave so much of the limit that a wrong [`HotGuess`] would cost little.
    affords_guesses: AtomicBool,
    /// How many are evicting all memory. Relaxed: it only decides how much one fault reads, and who writes.
    emptying: AtomicU64,
    /// How often the evictor has found nothing to tidy since a record was dropped. Relaxed, and not modelled: a stale value leaves
    /// garbage until the next is dropped.
    quiet_reviews: std::sync::atomic::AtomicU64,
}

impl Store {
    pub(crate) fn new(file: File, budget: Arc<Budget>, arenas: ArenaIds) -> Result<Self, Error> {
        Ok(Self {
            file: StoreFile::new(file)?,
            codec: Codec::new().map_err(Error::Thread)?,
            counted: Refcache::new(arenas.count()),
            reverse: ldu::Map::new(Scope::PerArena(arenas.count())),
            segments: Mutex::new(Segments::new()),
            live: Counter::unlimited(arenas.count(), segments::SEGMENT as u64),
            budget,
            arena: arenas.reclaimer(),
            eviction_clock: AtomicU64::default(),
            staged_pages: AtomicU64::default(),
            file_bytes: AtomicU64::default(),
            affords_guesses: AtomicBool::default(),
            emptying: AtomicU64::default(),
            quiet_reviews: REVIEWS.into(),
        })
    }

    /// Says whether io_uring suits the file, and has [`ColdRead::file_part`] answer if so.
    pub(crate) fn allow_async(&self) -> bool {
        self.file.allow_async()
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

    pub(crate) fn eviction_clock(&self) -> u64 {
        self.eviction_clock.load(Relaxed)
    }

    /// Counts the pages of one eviction, and returns its time, which no other has.
    pub(crate) fn advance_clock(&self, pages: u64) -> u64 {
        self.eviction_clock.fetch_add(pages, Relaxed)
    }

    /// Runs `work`, which evicts all memory.
    pub(crate) fn while_emptying<T>(&self, work: impl FnOnce() -> T) -> T {
        self.emptying.fetch_add(1, Relaxed);
        let result = work();
        self.emptying.fetch_sub(1, Relaxed);
        result
    }

    /// If so, a full block beside a fault has only yet to go, and is no sign of a stream.
    pub(crate) fn is_emptying(&self) -> bool {
        self.emptying.load(Relaxed) > 0
    }

    /// Has the evictor look for garbage, soon or again.
    pub(crate) fn ask_for_review(&self) {
        if self.quiet_reviews.load(Relaxed) != 0 && self.quiet_reviews.swap(0, Relaxed) >= REVIEWS {
            self.budget.wake_evictor();
        }
    }

    /// Notes a look that has found none, and says whether another is due.
    pub(crate) fn note_review(&self) -> bool {
        self.quiet_reviews.fetch_add(1, Relaxed) + 1 < REVIEWS
    }

    pub(crate) fn affords_guesses(&self) -> bool {
        self.affords_guesses.load(Relaxed)
    }

    pub(crate) fn set_affords_guesses(&self, affords: bool) {
        self.affords_guesses.store(affords, Relaxed);
    }
}

/// The store, once there is one. Not modelled, since a model sets it before its threads start.
#[derive(Default)]
pub(crate) struct StoreSlot(pub(crate) OnceLock<Arc<Store>>);

impl StoreSlot {
    pub(crate) fn get(&self) -> Option<&Store> {
        self.0.get().map(Arc::as_ref)
    }

    /// For whoever has found a cold page.
    pub(crate) fn store(&self) -> &Store {
        self.get().expect("only a space with a store has cold pages")
    }
}
