//! The page table: what state each page is in, allocated on first use and folded per 2 MiB.
//!
//! Threads: all. Each block has a lock that is held for bit operations only, never across a system
//! call or a touch of guest memory. Slow work is announced by a claim (`filling`, `discarding`).
//! Lock order: one block at a time; under it only a log, a count of Refcache's, the budget, and queries,
//! which wait for no transaction.
//! Guarantee: the counters follow the bits, because both change in the same critical section.
//!
//! Whoever changes the index does so first and visits [`PageTable::existing`] blocks afterwards.
//! Whoever claims pages takes the block's lock first and queries the index under it. So a claim
//! either sees the change, or is seen by the one who made it.

mod block;

use std::time::Instant;

pub(crate) use block::{CopyState, Flags, Pages, is_filled};

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::counter::Counter;
use crate::mask::Mask;
use crate::sync::atomic::{Ordering, fence};
use crate::sync::{Condvar, Mutex, OnceLock, scaled};
use crate::{ArenaId, ByteSize, Config, PageRange};
use block::Stored;

/// Blocks that are allocated together: 128 MiB of guest memory in 4 KiB of table.
const CHUNK_BLOCKS: u64 = scaled(64, 2) as u64;

/// What a higher layer keeps with some blocks, under their locks.
pub(crate) trait Attachment {
    /// Follows a change of the block's pages, and says whether it is still needed.
    fn update(&mut self, pages: &Pages) -> bool;
}

#[repr(align(64))]
struct Slot<A> {
    state: Mutex<(Stored, Flags, Option<Box<A>>)>,
    changed: Condvar,
}

type Chunk<A> = [Slot<A>; CHUNK_BLOCKS as usize];

pub(crate) struct PageTable<A> {
    chunks: Box<[OnceLock<Box<Chunk<A>>>]>,
    pub(crate) resident: Counter,
    pub(crate) pending: Counter,
    pub(crate) ballooned: Counter,
    pub(crate) cold: Counter,
    made: Instant,
}

impl<A: Attachment> PageTable<A> {
    /// A table for the pages of `extent` and below.
    pub(crate) fn new(extent: PageRange, arenas: usize, config: &Config) -> Self {
        let chunks = extent.end.div_ceil(CHUNK_BLOCKS * BLOCK_PAGES);
        let counter = |scale| Counter::unlimited(arenas, scale).batched(config.mechanisms.scalable_counter);
        Self {
            chunks: (0..chunks).map(|_| OnceLock::new()).collect(),
            resident: counter(u32::MAX.into()),
            pending: counter(config.drain_budget.pages()),
            ballooned: counter(u32::MAX.into()),
            cold: counter(u32::MAX.into()),
            made: Instant::now(),
        }
    }

    /// A time that needs no shared counter, in nanoseconds.
    pub(crate) fn now(&self) -> u64 {
        self.made.elapsed().as_nanos() as u64
    }

    /// Changes a block under its lock.
    pub(crate) fn update<R>(
        &self,
        arena: ArenaId,
        block: BlockId,
        change: impl FnOnce(&mut Pages, &mut Flags) -> R,
    ) -> R {
        self.update_when(arena, block, |_, _| true, change)
    }

    /// Waits until a block is `ready`, and changes it in the same critical section.
    pub(crate) fn update_when<R>(
        &self,
        arena: ArenaId,
        block: BlockId,
        ready: impl Fn(&Pages, &Flags) -> bool,
        change: impl FnOnce(&mut Pages, &mut Flags) -> R,
    ) -> R {
        self.update_attached_when(arena, block, ready, |pages, flags, _| change(pages, flags))
    }

    /// As [`Self::update`], with the block's attachment.
    pub(crate) fn update_attached<R>(
        &self,
        arena: ArenaId,
        block: BlockId,
        change: impl FnOnce(&mut Pages, &mut Flags, &mut Option<Box<A>>) -> R,
    ) -> R {
        self.update_attached_when(arena, block, |_, _| true, change)
    }

    /// As [`Self::update_when`], with the same.
    pub(crate) fn update_attached_when<R>(
        &self,
        arena: ArenaId,
        block: BlockId,
        ready: impl Fn(&Pages, &Flags) -> bool,
        change: impl FnOnce(&mut Pages, &mut Flags, &mut Option<Box<A>>) -> R,
    ) -> R {
        let chunk = self.chunks[(block.0 / CHUNK_BLOCKS) as usize].get_or_init(|| {
            Box::new(std::array::from_fn(|_| Slot { state: Mutex::default(), changed: Condvar::default() }))
        });
        // Against the fence in `existing`: either that sees this chunk, or a query in `change`
        // sees what was swapped into the index before it.
        fence(Ordering::SeqCst);
        let slot = &chunk[(block.0 % CHUNK_BLOCKS) as usize];
        let mut state = slot.state.lock();
        let mut before = state.0.load();
        while !ready(&before, &state.1) {
            slot.changed.wait(&mut state);
            before = state.0.load();
        }
        let mut pages = before;
        let (_, flags, attached) = &mut *state;
        let result = change(&mut pages, flags, attached);
        attached.take_if(|attached| !attached.update(&pages));
        for (counter, before, after) in [
            (&self.resident, &before.resident, &pages.resident),
            (&self.pending, &before.pending, &pages.pending),
            (&self.ballooned, &before.ballooned, &pages.ballooned),
            (&self.cold, &before.cold, &pages.cold),
        ] {
            if before != after {
                counter.track(arena, before.count(), after.count());
            }
        }
        state.0.store(&mut pages);
        slot.changed.notify_all();
        result
    }

    /// A copy of a block's state. Any block may be asked for.
    pub(crate) fn read(&self, block: BlockId) -> (Pages, Flags) {
        self.inspect(block, |pages, flags, _| (pages, flags))
    }

    /// Looks at any block under its lock.
    pub(crate) fn inspect<R>(&self, block: BlockId, look: impl FnOnce(Pages, Flags, Option<&A>) -> R) -> R {
        let Some(chunk) = self.chunks.get((block.0 / CHUNK_BLOCKS) as usize).and_then(OnceLock::get) else {
            return look(Pages::default(), Flags::default(), None);
        };
        let state = chunk[(block.0 % CHUNK_BLOCKS) as usize].state.lock();
        look(state.0.load(), state.1, state.2.as_deref())
    }

    /// The blocks of `range` that may hold any state, each with its share of the range.
    pub(crate) fn existing(&self, range: PageRange) -> impl Iterator<Item = (BlockId, Mask)> {
        fence(Ordering::SeqCst); // See `update_attached_when`.
        let pages = CHUNK_BLOCKS * BLOCK_PAGES;
        (range.start / pages..range.end.div_ceil(pages))
            .filter(|&chunk| self.chunks[chunk as usize].get().is_some())
            .filter_map(move |chunk| PageRange::raw(chunk * pages, (chunk + 1) * pages).intersect(range))
            .flat_map(Mask::per_block)
    }

    /// The memory that the table takes.
    pub(crate) fn footprint(&self) -> ByteSize {
        let slots = self.chunks.iter().filter_map(OnceLock::get).flat_map(|chunk| chunk.iter());
        let blocks = slots.map(|slot| match slot.state.lock().0 {
            Stored::Folded(_) => size_of::<Slot<A>>(),
            Stored::Unfolded(_) => size_of::<Slot<A>>() + size_of::<Pages>(),
        });
        ByteSize::new((size_of_val(&*self.chunks) + blocks.sum::<usize>()) as u64)
    }
}
