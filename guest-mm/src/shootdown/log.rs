//! The per-arena logs, and the two operations that feed them.

use std::time::{Duration, Instant};

use crate::addr::BlockId;
use crate::ldu::{self, Log, Scope};
use crate::sabotage::Sabotage;
use crate::stats::Event;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{CachePadded, Condvar, Mutex, MutexGuard};
use crate::table::{Mask, Pages};
use crate::{Arena, Config, Error};

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) block: BlockId,
    pub(super) since: Instant,
}

/// Why the reclaimer should look up, in rising order of weight.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Alarm {
    #[default]
    None,
    /// There may be a new deadline.
    Reconsider,
    OverBudget,
    Urgent,
    Stop,
}

pub(crate) struct Shootdowns {
    pub(super) log: Log<Entry>,
    pub(super) draining: CachePadded<Mutex<()>>,
    pub(super) alarm: CachePadded<(Mutex<Alarm>, Condvar)>,
    /// Spares the arenas the alarm's lock once it is raised. Relaxed: a stale value costs one
    /// needless alarm, or leaves the drain to the next give-back or the deadline.
    pub(super) over_budget: CachePadded<AtomicBool>,
    budget_pages: u64,
    pub(super) max_age: Duration,
}

impl Shootdowns {
    pub(crate) fn new(config: &Config) -> Self {
        Self {
            log: Log::new(Scope::PerArena(config.arenas.get())),
            draining: CachePadded::default(),
            alarm: CachePadded::default(),
            over_budget: CachePadded::default(),
            budget_pages: config.drain_budget.pages(),
            max_age: config.drain_age,
        }
    }

    /// No drain runs while the guard lives.
    pub(crate) fn hold_drains(&self) -> MutexGuard<'_, ()> {
        self.draining.lock()
    }

    pub(crate) fn reconsider(&self) {
        self.raise(Alarm::Reconsider);
    }

    pub(crate) fn urge(&self) {
        self.raise(Alarm::Urgent);
    }

    pub(crate) fn stop(&self) {
        self.raise(Alarm::Stop);
    }

    fn raise(&self, alarm: Alarm) {
        let mut raised = self.alarm.0.lock();
        *raised = alarm.max(*raised);
        self.alarm.1.notify_one();
    }
}

impl Arena<'_> {
    /// Logs the discard of the pages that `choose` picks under the block's lock. Pages that were
    /// never resident cost nothing, and cold ones go at once. A hugetlb page is logged whole, if those and the ballooned pages
    /// are all of it, and otherwise not at all.
    pub(crate) fn give_back(self, block: BlockId, choose: impl FnOnce(&mut Pages) -> Mask) {
        let Self { core, id } = self;
        let shootdowns = &core.shootdowns;
        let fresh = core.table.update_shelf(id, block, |pages, flags, shelf| {
            let backed = if core.managed() { pages.resident } else { Mask::ALL };
            let mut chosen = choose(pages);
            if (chosen & pages.cold).any() {
                core.store().forget(id, pages, shelf, chosen);
            }
            if core.host.is_hugetlb() {
                chosen = if (chosen | pages.ballooned).is_full() { Mask::ALL } else { Mask::NONE };
            }
            let (chosen, entry) = (chosen & backed, || Entry { block, since: Instant::now() });
            let deferred = shootdowns.log.defer(id, (&mut pages.pending, &mut flags.ticket), chosen, entry);
            if deferred.began_log {
                shootdowns.reconsider();
            }
            deferred.fresh
        });
        core.events.add(id, Event::Asked, fresh.run_count());
        if fresh.any()
            && core.table.pending.upper_bound() >= shootdowns.budget_pages
            && !shootdowns.over_budget.load(Relaxed)
        {
            shootdowns.over_budget.store(true, Relaxed);
            shootdowns.raise(Alarm::OverBudget);
        }
    }

    /// Without lazy shootdowns, does what is pending in these blocks. The caller holds no lock.
    pub(crate) fn drain_if_eager(self, blocks: impl Iterator<Item = BlockId>) -> Result<(), Error> {
        if self.core.mechanisms.lazy_shootdowns {
            return Ok(());
        }
        let mut blocks: Vec<_> = blocks.collect();
        blocks.dedup();
        blocks.retain(|&block| self.core.table.read(block).0.pending.any());
        if blocks.is_empty() { Ok(()) } else { super::drain_blocks(self.core, blocks) }
    }

    /// Cancels the pending discards of these pages, and waits for the running ones. Any part of a
    /// hugetlb page takes all of it back.
    pub(crate) fn take_back(self, block: BlockId, mask: Mask) {
        if Sabotage::I2.is_on() {
            return;
        }
        let mask = if self.core.host.is_hugetlb() { Mask::ALL } else { mask };
        let cancelled = self.core.table.update_when(
            self.id,
            block,
            |pages, _| !(pages.discarding & mask).any() || Sabotage::HastyTakeBack.is_on(),
            |pages, _| ldu::absorb(&mut pages.pending, mask),
        );
        self.core.events.add(self.id, Event::Cancelled, cancelled.run_count());
    }
}
