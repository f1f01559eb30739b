//! The per-arena logs, and the two operations that feed them.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use bellows_on_call::Bell;

use super::Reclaim;
use crate::addr::BlockId;
use crate::events::Event;
use crate::ldu::{self, Log, Scope};
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{CachePadded, Condvar, Mutex, RwLock};
use crate::table::Pages;
use crate::{ArenaId, Config};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) block: BlockId,
    pub(super) since: Instant,
}

/// Why the reclaimer should look up, in rising order of weight.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wakeup {
    /// It has no thread.
    Resting,
    #[default]
    None,
    /// There may be a new deadline.
    Reconsider,
    OverBudget,
    Urgent,
    Stop,
}

pub(crate) struct DiscardLog {
    pub(super) entries: Log<Entry>,
    /// Held from taking the entries until they are done, so that the next taker knows them to be.
    pub(super) taking: CachePadded<Mutex<()>>,
    /// Drains share it.
    pub(super) draining: CachePadded<RwLock<()>>,
    pub(super) teardown: CachePadded<Mutex<()>>,
    /// The most that share one drain.
    pub(crate) threads: usize,
    pub(super) wakeup: CachePadded<(Mutex<Wakeup>, Condvar)>,
    /// Ends the reclaimer's rest. Not modelled, since no model has a reclaimer.
    pub(super) bell: OnceLock<Bell>,
    /// Spares the arenas that lock once it is raised. Relaxed: a stale value costs one
    /// needless wakeup, or leaves the drain to the next discard or the deadline.
    pub(super) over_budget: CachePadded<AtomicBool>,
    budget_pages: u64,
    pub(super) max_age: Duration,
    pub(super) is_lazy: bool,
}

impl DiscardLog {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            entries: Log::new(Scope::PerArena(config.arenas.get())),
            taking: CachePadded::default(),
            draining: CachePadded::default(),
            teardown: CachePadded::default(),
            threads: config.reclaim_threads.unwrap_or_else(|| Config::default_pager_threads(config.arenas)).get(),
            wakeup: CachePadded::default(),
            bell: OnceLock::new(),
            over_budget: CachePadded::default(),
            budget_pages: config.drain_budget.pages(),
            max_age: config.drain_age,
            is_lazy: config.mechanisms.lazy_shootdowns,
        }
    }

    pub(crate) fn reconsider(&self) {
        self.raise(Wakeup::Reconsider);
    }

    pub(crate) fn drain_soon(&self) {
        self.raise(Wakeup::Urgent);
    }

    pub(crate) fn stop(&self) {
        self.raise(Wakeup::Stop);
    }

    fn raise(&self, wakeup: Wakeup) {
        let mut raised = self.wakeup.0.lock();
        if *raised == Wakeup::Resting && wakeup != Wakeup::Stop {
            self.bell.get().inspect(|bell| bell.ring());
        }
        *raised = wakeup.max(*raised);
        self.wakeup.1.notify_one();
    }
}

impl Reclaim {
    /// Logs the discard of the pages that `choose` picks under the block's lock, as far as the host can take them.
    /// Pages that were never resident cost nothing, and cold ones go at once.
    pub(crate) fn defer_discard(&self, arena: ArenaId, block: BlockId, choose: impl FnOnce(&mut Pages) -> Mask) {
        let log = &self.log;
        let backing = self.backings.of_block(block);
        let fresh = self.table.update_attached(arena, block, |pages, flags, cold| {
            let freed = choose(pages);
            if (freed & pages.cold).any() {
                self.cold.store().forget(arena, pages, cold, freed);
            }
            let discards =
                backing.discardable(freed, pages.ballooned) & backing.maybe_resident(pages.resident & !pages.barred);
            let entry = || Entry { block, since: Instant::now() };
            let deferred = log.entries.defer(arena, (&mut pages.pending, &mut flags.ticket), discards, entry);
            if deferred.began_log {
                log.reconsider();
            }
            deferred.fresh
        });
        self.events.add(arena, Event::Asked, fresh.run_count());
        if fresh.any() && self.table.pending.upper_bound() >= log.budget_pages && !log.over_budget.load(Relaxed) {
            log.over_budget.store(true, Relaxed);
            log.raise(Wakeup::OverBudget);
        }
    }

    /// Cancels the pending discards of these pages, and waits for the running ones. Any part of a
    /// host page takes all of it back.
    pub(crate) fn cancel_discard(&self, arena: ArenaId, block: BlockId, mask: Mask) {
        if Sabotage::I2.is_on() {
            return;
        }
        let mask = self.backings.of_block(block).round_up(mask);
        let cancelled = self.table.update_when(
            arena,
            block,
            |pages, _| !(pages.discarding & mask).any() || Sabotage::HastyTakeBack.is_on(),
            |pages, _| ldu::absorb(&mut pages.pending, mask),
        );
        self.events.add(arena, Event::Cancelled, cancelled.run_count());
    }
}
