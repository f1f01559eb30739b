//! Trapped faults: one thread and one userfaultfd per shard.
//!
//! A fault goes through the files in this order. `thread` reads it, `serve` takes the block's lock, `plan` decides
//! what to fill, `serve` claims that, and `fill` or `refault` has the backing put it in. After a scattered
//! fault on zeros, `delegate` leaves the rest of the block to the host kernel. `dispatch` keeps the pager from waiting
//! for a disk. `lend` spares a restore the faults on what the host has cached, and `share` serves a clone's writes near its limit.
//!
//! Threads: a stripe belongs to one shard, whose pager alone delegates and bars there. Readers, and a caller that
//! populates a range, fill beside it under claims of their own.
//! Lock order: a pager that holds a claim waits for nothing but the host, a source and the cold store's
//! file. It never waits for room.
//! Guarantee: every fault is filled, barred, woken, or parked for its page's claimant or the evictor to wake (I6).

mod bar;
mod delegate;
mod dispatch;
mod fill;
mod huge_pool;
mod lend;
mod plan;
mod populate;
mod prefetch;
mod readers;
mod refault;
mod serve;
mod share;
mod supply;
mod thread;
pub(crate) mod window;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

#[cfg(all(test, not(shuttle)))]
pub(crate) use serve::Step;

use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::{StoreSlot, Table};
use crate::counter::Counter;
use crate::delegation::Delegation;
use crate::events::Events;
use crate::host::{IoBuffer, Ring};
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::memory_file::Recording;
use crate::sync::Mutex;
use crate::{ArenaId, Gpa};
use huge_pool::HugePagePool;
use lend::Loans;
pub use lend::Recall;
use readers::Read;

/// What all pagers share.
pub(crate) struct Faults {
    /// The pages in their pools of huge pages.
    pub(crate) pooled: Counter,
    pub(crate) last_refused: Mutex<Option<Gpa>>,
    /// Once there is a file that suits them. Each pager takes one.
    pub(crate) rings: OnceLock<Mutex<Vec<Ring>>>,
    pub(crate) recording: Option<Recording>,
    pub(crate) loans: Loans,
    /// See [`Mechanisms::lock_free_faults`](crate::Mechanisms::lock_free_faults).
    pub(crate) is_lock_free: bool,
    /// Whether a pager can run beside the vCPU that it serves.
    pub(crate) has_spare_core: bool,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) cold: Arc<StoreSlot>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) delegation: Arc<Delegation>,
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
    scratch: IoBuffer,
    /// What the latest fault has claimed, and left to be read.
    reads: VecDeque<Read<'f>>,
    /// Whether those go to readers, which have no pool of huge pages.
    hands_over: bool,
    /// Whether the latest fault was read together with one whose answer may have ended it too.
    may_be_answered: bool,
}

impl Faults {
    pub(crate) fn pager(&self, arena: ArenaId) -> Pager<'_> {
        let pool = HugePagePool::new(&self.budget, &self.pooled, arena);
        let (buffer, scratch, reads) = Default::default();
        Pager { faults: self, arena, pool, buffer, scratch, reads, hands_over: false, may_be_answered: false }
    }
}
