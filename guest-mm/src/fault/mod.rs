//! Trapped faults: one thread and one userfaultfd per shard.
//!
//! A fault goes through the files in this order. `thread` reads it, `serve` takes the block's lock, `plan` decides
//! what to fill, `serve` claims that, and `fill` or `refault` has the backing put it in.
//!
//! Threads: a stripe belongs to one shard, so no two pagers ever fill the same block. A caller that
//! populates a range claims and fills beside them, in the same steps.
//! Lock order: a pager that holds a claim waits for nothing but the host, a source and the cold store's
//! file. It never waits for room.
//! Guarantee: every fault is filled, barred, woken, or parked for its page's claimant or the evictor to wake (I6).

mod bar;
mod fill;
mod huge_pool;
mod plan;
mod populate;
mod prefetch;
mod refault;
mod serve;
mod thread;
pub(crate) mod window;

use std::sync::Arc;

#[cfg(all(test, not(shuttle)))]
pub(crate) use serve::Step;

use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::{StoreSlot, Table};
use crate::counter::Counter;
use crate::events::Events;
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::memory_file::Recording;
use crate::sync::Mutex;
use crate::{ArenaId, Gpa};
use huge_pool::HugePagePool;

/// What all pagers share.
pub(crate) struct Faults {
    /// The pages in their pools of huge pages.
    pub(crate) pooled: Counter,
    pub(crate) last_refused: Mutex<Option<Gpa>>,
    pub(crate) recording: Option<Recording>,
    /// See [`Mechanisms::lock_free_faults`](crate::Mechanisms::lock_free_faults).
    pub(crate) is_lock_free: bool,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) cold: Arc<StoreSlot>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) events: Arc<Events>,
}

/// One thread's means of filling pages.
pub(crate) struct Pager<'f> {
    faults: &'f Faults,
    arena: ArenaId,
    pool: HugePagePool<'f>,
    /// What a source or a cold page is read into. It goes when the pager is idle.
    buffer: Vec<u8>,
    /// The same for the cold store's records.
    scratch: Vec<u8>,
}

impl Faults {
    pub(crate) fn pager(&self, arena: ArenaId) -> Pager<'_> {
        let pool = HugePagePool::new(&self.budget, &self.pooled, arena);
        Pager { faults: self, arena, pool, buffer: Vec::new(), scratch: Vec::new() }
    }
}
