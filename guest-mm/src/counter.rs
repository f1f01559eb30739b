//! The adaptive counter: per-arena batches far from the limit, one shared word close to it.
//!
//! An arena buys credit from the shared total before it spends it, so the total bounds the true
//! count from above and the limit is strict under any interleaving. All orderings are relaxed:
//! the counter publishes nothing but its own value.

use crate::ArenaId;
use crate::sabotage::Sabotage;
use crate::sync::CachePadded;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicU64, fence};

/// A count that many arenas change, and that never passes its limit.
pub(crate) struct Counter {
    /// The count plus all unspent credit.
    total: CachePadded<AtomicU64>,
    credit: Box<[CachePadded<AtomicU64>]>,
    batch: Setting,
    limit: Setting,
    is_batched: bool,
}

/// Read on every change and hardly ever written, so models and traces take it for a constant.
type Setting = std::sync::atomic::AtomicU64;

impl Counter {
    /// A counter that refuses to pass `limit`.
    pub(crate) fn limited(arenas: usize, limit: u64) -> Self {
        Self { limit: limit.into(), ..Self::unlimited(arenas, limit) }
    }

    /// A counter whose [`Self::upper_bound`] is within an eighth of `scale` of the truth.
    pub(crate) fn unlimited(arenas: usize, scale: u64) -> Self {
        Self {
            total: CachePadded::default(),
            credit: (0..arenas).map(|_| CachePadded::default()).collect(),
            batch: Self::batch_for(arenas, scale).into(),
            limit: u64::MAX.into(),
            is_batched: true,
        }
    }

    fn batch_for(arenas: usize, scale: u64) -> u64 {
        scale / 16 / arenas as u64
    }

    /// Without batches, every change goes to the shared word.
    pub(crate) fn batched(self, on: bool) -> Self {
        if on { self } else { Self { batch: 0.into(), is_batched: false, ..self } }
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// It may be below the count, which then cannot rise, but by credit that has been bought.
    pub(crate) fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    /// The same with batches for a new `scale`. All credit is called in.
    pub(crate) fn rescale(&self, limit: u64, scale: u64) {
        self.batch.store(if self.is_batched { Self::batch_for(self.credit.len(), scale) } else { 0 }, Relaxed);
        // Against the fence in `try_add`: either this finds a batch of the old size, or its buyer sees the
        // new size and returns it.
        fence(SeqCst);
        self.call_in();
        self.set_limit(limit);
    }

    /// Adds `amount`, unless that would pass the limit.
    #[must_use]
    pub(crate) fn try_add(&self, arena: ArenaId, amount: u64) -> bool {
        let credit = &self.credit[arena.0];
        if credit.fetch_update(Relaxed, Relaxed, |have| have.checked_sub(amount)).is_ok() {
            return true;
        }
        let batch = self.batch.load(Relaxed);
        if self.charge(amount.saturating_add(batch), self.limit().saturating_sub(batch * self.credit.len() as u64)) {
            credit.fetch_add(batch, Relaxed);
            fence(SeqCst); // See `rescale`.
            if self.batch.load(Relaxed) != batch {
                self.refund(credit, 0);
            }
            return true;
        }
        self.try_add_beyond(amount, 0)
    }

    /// Adds `amount` to the shared word, unless that would pass the limit by more than `allowance`. Idle
    /// credit is called in before it refuses.
    #[must_use]
    pub(crate) fn try_add_beyond(&self, amount: u64, allowance: u64) -> bool {
        let ceiling = self.limit().saturating_add(allowance);
        self.charge(amount, ceiling) || {
            self.call_in();
            self.charge(amount, ceiling)
        }
    }

    fn call_in(&self) {
        self.credit.iter().for_each(|credit| self.refund(credit, 0));
    }

    pub(crate) fn sub(&self, arena: ArenaId, amount: u64) {
        let (credit, batch) = (&self.credit[arena.0], self.batch.load(Relaxed));
        if credit.fetch_add(amount, Relaxed) + amount > 2 * batch {
            self.refund(credit, batch);
        }
    }

    /// Follows a quantity from `before` to `after`. For counters without a limit.
    pub(crate) fn track(&self, arena: ArenaId, before: u64, after: u64) {
        if after > before {
            assert!(self.try_add(arena, after - before), "an unlimited counter overflowed");
        } else if before > after {
            self.sub(arena, before - after);
        }
    }

    /// The count: exact at rest. Reads every arena's cache line.
    pub(crate) fn sum(&self) -> u64 {
        let credit: u64 = self.credit.iter().map(|credit| credit.load(Relaxed)).sum();
        self.upper_bound().saturating_sub(credit)
    }

    /// At least the count, from one cache line that only batch flushes write.
    pub(crate) fn upper_bound(&self) -> u64 {
        self.total.load(Relaxed)
    }

    fn charge(&self, amount: u64, ceiling: u64) -> bool {
        let add = |total: u64| total.checked_add(amount).filter(|&sum| sum <= ceiling);
        if Sabotage::CheckThenAdd.is_on() {
            return add(self.total.load(Relaxed)).map(|_| self.total.fetch_add(amount, Relaxed)).is_some();
        }
        self.total.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    fn refund(&self, credit: &AtomicU64, keep: u64) {
        let surplus = credit.fetch_min(keep, Relaxed).saturating_sub(keep);
        self.total.fetch_sub(surplus, Relaxed);
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn credit_left_in_other_arenas_does_not_cause_a_refusal() {
        let counter = Counter::limited(4, 6400);
        for arena in 0..4 {
            assert!(counter.try_add(ArenaId(arena), 1));
        }
        assert!(counter.try_add(ArenaId(0), 6396));
        assert!(!counter.try_add(ArenaId(1), 1));
        counter.sub(ArenaId(2), 5);
        assert!(!counter.try_add(ArenaId(3), 6));
        assert!(counter.try_add(ArenaId(3), 5));
        assert_eq!(counter.sum(), 6400);
    }

    #[test]
    fn far_from_the_limit_the_shared_word_is_left_alone() {
        let counter = Counter::limited(2, 32_000);
        assert!(counter.try_add(ArenaId(0), 1));
        let total = counter.upper_bound();
        for _ in 0..1000 {
            assert!(counter.try_add(ArenaId(0), 500));
            assert_eq!(counter.upper_bound(), total);
            counter.sub(ArenaId(0), 500);
        }
    }

    #[test]
    fn credit_from_before_a_limit_is_not_spent_past_it() {
        let counter = Counter::unlimited(2, 1 << 32);
        assert!(counter.try_add(ArenaId(0), 10));
        counter.rescale(100, 64);
        assert!(!counter.try_add(ArenaId(0), 91) && counter.try_add(ArenaId(1), 90));
        assert!(!counter.try_add_beyond(6, 5) && counter.try_add_beyond(5, 5));
        assert_eq!(counter.sum(), 105);
    }

    #[test]
    fn threads_never_pass_the_limit() {
        const LIMIT: u64 = 10_000;
        let (counter, granted) = (Counter::limited(8, LIMIT), AtomicU64::new(0));
        std::thread::scope(|scope| {
            for arena in (0..8).map(ArenaId) {
                let (counter, granted) = (&counter, &granted);
                scope.spawn(move || {
                    for _ in 0..200 {
                        let mut mine = 0;
                        while counter.try_add(arena, 7) {
                            mine += 7;
                            assert!(granted.fetch_add(7, Relaxed) + 7 <= LIMIT);
                        }
                        granted.fetch_sub(mine, Relaxed);
                        counter.sub(arena, mine);
                    }
                });
            }
        });
        assert_eq!(counter.sum(), 0);
    }
}
