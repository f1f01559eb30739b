//! The limit: what may be resident, and who waits for room (I7).
//!
//! Memory is charged before the host backs it, and refunded once the host has it again. Fills and pools of huge pages
//! stop a *reserve* short of the limit, so the evictor always has room to work in.
//!
//! Threads: all charge and refund. The evictor alone rests here, and wakes those who wait.
//! Lock order: a block of the page table, and then the state.

use std::time::Duration;

use crate::addr::BLOCK_PAGES;
use crate::counter::Counter;
use crate::sabotage::Sabotage;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{CachePadded, Condvar, Mutex};
use crate::{ArenaId, ByteSize, Gfn, Stall};

pub(crate) const MIN_LIMIT: ByteSize = ByteSize::from_mib(32);
/// The pages of a limit that only the evictor may use, for each of its threads.
pub(crate) const RESERVE: u64 = 2 * BLOCK_PAGES;
/// The batches of a counter without a limit are a share of this.
const NO_SCALE: u64 = u32::MAX as u64;

/// How far below the ceiling eviction begins, so that a fault seldom has to wait for it.
fn headroom(limit: u64) -> u64 {
    (limit / 32).clamp(2 * BLOCK_PAGES, 32 * BLOCK_PAGES)
}

#[derive(Default)]
struct State {
    limit: Option<u64>,
    reserve: u64,
    /// Faults that found no room.
    starved: Vec<Gfn>,
    /// Faults that the cold store could not serve.
    unserved: Vec<Gfn>,
    stall: Option<Stall>,
    /// The evictor should look up.
    has_news: bool,
    is_over: bool,
}

pub(crate) struct Budget {
    /// Resident, delegated, stocked and staged pages. Its own limit is the ceiling for fills.
    used: Counter,
    /// The evictor works while more is used. Relaxed, and not modelled: a stale value only leaves the
    /// alarm to the next charge, or to the fault that finds no room.
    mark: std::sync::atomic::AtomicU64,
    /// Spares the pagers the lock once the evictor has been told. Relaxed, for the same reason.
    is_told: CachePadded<AtomicBool>,
    state: CachePadded<Mutex<State>>,
    news: Condvar,
    room: Condvar,
}

impl Budget {
    pub(crate) fn new(arenas: usize, batched: bool) -> Self {
        Self {
            used: Counter::unlimited(arenas, NO_SCALE).batched(batched),
            mark: u64::MAX.into(),
            is_told: CachePadded::default(),
            state: CachePadded::default(),
            news: Condvar::default(),
            room: Condvar::default(),
        }
    }

    pub(crate) fn limit(&self) -> Option<ByteSize> {
        self.state.lock().limit.map(ByteSize::from_pages)
    }

    /// Where more than that is in use, the ceiling stays above it, and comes down by [`Self::lower_ceiling`].
    pub(crate) fn set_limit(&self, limit: Option<ByteSize>, evicting_threads: usize) {
        let mut state = self.state.lock();
        state.limit = limit.map(ByteSize::pages);
        // Beyond the first thread's, it takes a 32nd of the limit at most.
        state.reserve = RESERVE * (state.limit.unwrap_or(0) / 32 / RESERVE).clamp(1, evicting_threads as u64);
        let (ceiling, scale, mark) = state.limit.map_or((u64::MAX, NO_SCALE, u64::MAX), |limit| {
            let (goal, headroom) = (limit - state.reserve, headroom(limit));
            (self.used.limit().min(self.used.sum()).max(goal), 2 * headroom, goal - headroom)
        });
        self.used.rescale(ceiling, scale);
        self.mark.store(mark, Relaxed);
        self.tell(&mut state);
    }

    /// On the way down to a new limit, half of what is `freed` goes to the guest, which so keeps running.
    pub(crate) fn lower_ceiling(&self, freed: u64) {
        if let State { limit: Some(limit), reserve, .. } = *self.state.lock() {
            let lower = self.used.limit().saturating_sub(freed / 2).min(self.used.upper_bound() + headroom(limit));
            self.used.set_limit(lower.max(limit - reserve));
        }
    }

    #[must_use]
    pub(crate) fn try_charge(&self, arena: ArenaId, pages: u64) -> bool {
        let charged =
            self.used.try_add(arena, pages) || Sabotage::I7.is_on() && self.used.try_add_beyond(pages, u64::MAX);
        if self.is_pressed() && !self.is_told.load(Relaxed) {
            self.is_told.store(true, Relaxed);
            self.tell(&mut self.state.lock());
        }
        charged
    }

    /// For the evictor. On the way down to a new limit it has the reserve of one thread.
    #[must_use]
    pub(crate) fn try_charge_reserve(&self, pages: u64) -> bool {
        let state = self.state.lock();
        self.used.try_add_beyond(pages, state.limit.unwrap_or(0).saturating_sub(self.used.limit()).max(RESERVE))
    }

    /// For an evictor that holds nothing. It finds its reserve taken only on the way down to a new limit.
    pub(crate) fn force_charge(&self, pages: u64) {
        assert!(self.used.try_add_beyond(pages, u64::MAX), "the count of used pages overflowed");
    }

    pub(crate) fn refund(&self, arena: ArenaId, pages: u64) {
        if pages > 0 {
            self.used.sub(arena, pages);
        }
    }

    /// Exact at rest.
    pub(crate) fn used(&self) -> u64 {
        self.used.sum()
    }

    /// Whether the evictor has work to do.
    pub(crate) fn is_pressed(&self) -> bool {
        let mark = self.mark.load(Relaxed);
        mark != u64::MAX && self.used.upper_bound() > mark
    }

    /// Whether there is room to charge for pages that may never be touched.
    pub(crate) fn is_far(&self) -> bool {
        let mark = self.mark.load(Relaxed);
        mark == u64::MAX || self.used.upper_bound() + BLOCK_PAGES <= mark / 2
    }

    /// Whether any one fill would find room.
    fn has_room(&self) -> bool {
        self.used.upper_bound().saturating_add(BLOCK_PAGES) <= self.used.limit()
    }

    fn tell(&self, state: &mut State) {
        state.has_news = true;
        self.news.notify_one();
    }

    fn enlist(&self, page: Gfn, list: impl FnOnce(&mut State) -> &mut Vec<Gfn>) {
        let mut state = self.state.lock();
        let list = list(&mut state);
        if !list.contains(&page) {
            list.push(page);
            self.tell(&mut state);
        }
    }

    /// Has the fault on `page` woken once there is room.
    pub(crate) fn park_starved(&self, page: Gfn) {
        self.enlist(page, |state| &mut state.starved);
    }

    /// Has it woken once the cold store can be read there.
    pub(crate) fn park_unserved(&self, page: Gfn) {
        self.enlist(page, |state| &mut state.unserved);
    }

    /// For a caller that fills on its own thread.
    pub(crate) fn await_room(&self) -> Result<(), Stall> {
        let mut state = self.state.lock();
        self.tell(&mut state);
        self.room.wait_while(&mut state, |state| !self.has_room() && state.stall.is_none());
        state.stall.filter(|_| !self.has_room()).map_or(Ok(()), Err)
    }

    /// The faults to wake, if there is room for them now.
    pub(crate) fn take_starved(&self) -> Vec<Gfn> {
        let mut state = self.state.lock();
        self.room.notify_all();
        if self.has_room() { std::mem::take(&mut state.starved) } else { Vec::new() }
    }

    pub(crate) fn first_unserved(&self) -> Option<Gfn> {
        self.state.lock().unserved.first().copied()
    }

    pub(crate) fn forget_unserved(&self, page: Gfn) {
        self.state.lock().unserved.retain(|&other| other != page);
    }

    pub(crate) fn stall(&self) -> Option<Stall> {
        self.state.lock().stall
    }

    /// Says whether that is news.
    pub(crate) fn set_stall(&self, stall: Option<Stall>) -> bool {
        std::mem::replace(&mut self.state.lock().stall, stall) != stall
    }

    pub(crate) fn wake_evictor(&self) {
        self.tell(&mut self.state.lock());
    }

    pub(crate) fn stop_evictor(&self) {
        let mut state = self.state.lock();
        state.is_over = true;
        self.tell(&mut state);
    }

    /// Waits for news, or at most for `nap`. Says whether the evictor is to go on.
    pub(crate) fn rest(&self, nap: Option<Duration>) -> bool {
        let mut state = self.state.lock();
        match nap {
            Some(nap) => _ = self.news.wait_while_for(&mut state, |state| !state.has_news, nap),
            None => self.news.wait_while(&mut state, |state| !state.has_news),
        }
        state.has_news = false;
        !state.is_over
    }

    /// Lets the next charge above the mark end a nap.
    pub(crate) fn listen(&self) {
        self.is_told.store(false, Relaxed);
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn i7_further_evicting_threads_get_their_reserve_only_below_the_limit() {
        let (arena, limit) = (ArenaId(0), ByteSize::from_mib(2048));
        let threads = |used: u64| {
            let budget = Budget::new(1, true);
            assert!(budget.try_charge(arena, used));
            budget.set_limit(Some(limit), 16);
            while budget.try_charge(arena, BLOCK_PAGES) {}
            (0..).take_while(|_| budget.try_charge_reserve(RESERVE)).count()
        };
        assert_eq!([0, limit.pages() - 2 * RESERVE, limit.pages() - 1].map(threads), [16, 2, 1]);
    }
}
