//! The limit: what may be resident, and who waits for room (I7).
//!
//! Memory is charged before the host backs it, and refunded once the host has it again. Fills and pools of huge pages
//! stop a *reserve* short of the limit, so the evictor always has room to work in.
//!
//! Threads: all charge and refund. The evictor alone rests here, and wakes those who wait.
//! Lock order: a block of the page table, and then the state.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::addr::BLOCK_PAGES;
use crate::counter::Counter;
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{CachePadded, Condvar, Mutex};
use crate::{ArenaId, ByteSize, Gfn, Stall};

pub(crate) const MIN_LIMIT: ByteSize = ByteSize::from_mib(2);
/// The batches of a counter without a limit are a share of this.
const NO_SCALE: u64 = u32::MAX as u64;

/// The most pages that one fill or one eviction takes under a limit. That is a block from 32 MiB on, and all else scales with it.
pub(crate) fn grain(limit: u64) -> u64 {
    1 << (limit / 16).clamp(MIN_LIMIT.pages() / 16, BLOCK_PAGES).ilog2()
}

/// The pages of a limit that only the evictor may use, for each of its threads.
fn reserve(limit: u64) -> u64 {
    2 * grain(limit)
}

/// How far below the ceiling eviction begins, so that a fault seldom has to wait for it.
fn headroom(limit: u64) -> u64 {
    (limit / 32).clamp(2 * grain(limit), 32 * BLOCK_PAGES)
}

/// The reserve of so many threads, and the mark above which they evict.
fn reserve_and_mark(limit: u64, evicting_threads: usize) -> (u64, u64) {
    // Beyond the first thread's, it takes a 32nd of the limit at most.
    let reserve = reserve(limit) * (limit / 32 / reserve(limit)).clamp(1, evicting_threads as u64);
    (reserve, limit - reserve - headroom(limit))
}

/// The lowest limit, in whole MiB, under which `size` stays resident on any host.
pub(crate) fn limit_for(size: ByteSize) -> ByteSize {
    let holds = |limit: &ByteSize| reserve_and_mark(limit.pages(), usize::MAX).1 >= size.pages();
    let mut candidates = std::iter::successors(Some(size.mib().max(MIN_LIMIT.mib())), |mib| Some(mib + 1 + mib / 256));
    candidates.find_map(|mib| Some(ByteSize::from_mib(mib)).filter(holds)).expect("there is no end to them")
}

#[derive(Default)]
struct State {
    limit: Option<u64>,
    reserve: u64,
    /// Faults that found no room.
    starved: Vec<Gfn>,
    /// Since when there have been some, and how long there were before.
    starved_since: Option<Instant>,
    starved_for: Duration,
    /// Whether cold pages leave while there is room.
    evicts_ahead: bool,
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
    /// The limit's [`grain`]. The same.
    grain: std::sync::atomic::AtomicU64,
    /// Whether any block has credit for shared pages. The same: it is set under the block's lock, and cleared before a look at all.
    has_credit: std::sync::atomic::AtomicBool,
    /// Whether `on_fill` is to hear of the next charge. The same: a stale value leaves that to the one after it.
    is_fill_awaited: std::sync::atomic::AtomicBool,
    pub(crate) on_fill: OnceLock<Box<dyn Fn() + Send + Sync>>,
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
            grain: BLOCK_PAGES.into(),
            has_credit: false.into(),
            is_fill_awaited: false.into(),
            on_fill: OnceLock::new(),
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
        let (reserve, mark) = state.limit.map_or((0, u64::MAX), |limit| reserve_and_mark(limit, evicting_threads));
        let (ceiling, scale) = state.limit.map_or((u64::MAX, NO_SCALE), |limit| {
            (self.used.limit().min(self.used.sum()).max(limit - reserve), 2 * headroom(limit))
        });
        state.reserve = reserve;
        self.grain.store(state.limit.map_or(BLOCK_PAGES, grain), Relaxed);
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
        if self.is_fill_awaited.load(Relaxed) && self.is_fill_awaited.swap(false, Relaxed) {
            self.on_fill.get().inspect(|tell| tell());
        }
        charged
    }

    pub(crate) fn watch_for_a_fill(&self) {
        self.is_fill_awaited.store(true, Relaxed);
    }

    /// The pages around `offset` that one fill may take.
    pub(crate) fn window(&self, offset: usize) -> Mask {
        let grain = self.grain.load(Relaxed) as usize;
        Mask::span(offset / grain * grain..(offset / grain + 1) * grain)
    }

    /// The most that one eviction may take. On the way down to a new limit, that goes by the ceiling.
    pub(crate) fn eviction_grain(&self) -> u64 {
        grain(self.used.limit().saturating_add(self.state.lock().reserve))
    }

    /// The most that can be in use from here on. On the way down to a new limit, the evictor has the reserve of one thread.
    fn bound_in(&self, state: &State) -> u64 {
        let ceiling = self.used.limit();
        ceiling.saturating_add(reserve(ceiling.saturating_add(state.reserve))).max(state.limit.unwrap_or(0))
    }

    pub(crate) fn bound(&self) -> Option<ByteSize> {
        let state = self.state.lock();
        state.limit.map(|_| ByteSize::from_pages(self.bound_in(&state)))
    }

    /// For the evictor.
    #[must_use]
    pub(crate) fn try_charge_reserve(&self, pages: u64) -> bool {
        let state = self.state.lock();
        self.used.try_add_beyond(pages, self.bound_in(&state) - self.used.limit())
    }

    pub(crate) fn note_credit(&self) {
        if !self.has_credit.load(Relaxed) {
            self.has_credit.store(true, Relaxed);
        }
    }

    /// Says whether there is any, for a caller that takes all of it back.
    pub(crate) fn take_credit(&self) -> bool {
        self.has_credit.swap(false, Relaxed)
    }

    /// A page that comes back before so many more have been evicted has been used recently.
    pub(crate) fn horizon(&self) -> u64 {
        let state = self.state.lock();
        state.limit.unwrap_or(if state.evicts_ahead { self.used.upper_bound() } else { 0 })
    }

    pub(crate) fn set_evicts_ahead(&self, on: bool) {
        let mut state = self.state.lock();
        state.evicts_ahead = on;
        self.tell(&mut state);
    }

    pub(crate) fn evicts_ahead(&self) -> bool {
        self.state.lock().evicts_ahead
    }

    /// How long there have been faults that found no room.
    pub(crate) fn starved_for(&self) -> Duration {
        let state = self.state.lock();
        state.starved_for + state.starved_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether so many more pages would push out no other.
    pub(crate) fn has_spare(&self, pages: u64) -> bool {
        self.used.upper_bound().saturating_add(pages) <= self.mark.load(Relaxed)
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

    /// What may be used without any eviction.
    pub(crate) fn mark(&self) -> u64 {
        self.mark.load(Relaxed)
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
        self.used.upper_bound().saturating_add(self.grain.load(Relaxed)) <= self.used.limit()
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
        self.enlist(page, |state| {
            state.starved_since.get_or_insert_with(Instant::now);
            &mut state.starved
        });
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
        if !self.has_room() {
            return Vec::new();
        }
        state.starved_since.take().inspect(|since| state.starved_for += since.elapsed());
        std::mem::take(&mut state.starved)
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

    const RESERVE: u64 = 2 * BLOCK_PAGES;

    #[test]
    fn the_limit_for_a_size_leaves_the_evictor_nothing_to_do_and_little_room() {
        for pages in (0..40).map(|power| 1.6f64.powi(power) as u64) {
            let (budget, limit) = (Budget::new(1, false), limit_for(ByteSize::from_pages(pages)));
            budget.set_limit(Some(limit), 256);
            assert!(budget.try_charge(ArenaId(0), pages) && !budget.is_pressed() && budget.bound() == Some(limit));
            assert!(limit.pages() <= pages + pages / 3 + MIN_LIMIT.pages(), "{limit} for {pages} pages");
        }
    }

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
