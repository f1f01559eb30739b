//! The adaptive counter: per-arena batches far from the limit, one shared word close to it.
//!
//! An arena buys credit from the shared total before it spends it, so the total bounds the true
//! count from above and the limit is strict under any interleaving. All orderings are relaxed:
//! the counter publishes nothing but its own value.

use crate::ArenaId;
use crate::sabotage::Sabotage;
use crate::sync::CachePadded;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A count that many arenas change, and that never passes its limit.
pub(crate) struct Counter {
    /// The count plus all unspent credit.
    total: CachePadded<AtomicU64>,
    credit: Box<[CachePadded<AtomicU64>]>,
    batch: u64,
    limit: u64,
}

impl Counter {
    /// A counter that refuses to pass `limit`.
    pub(crate) fn limited(arenas: usize, limit: u64) -> Self {
        Self { limit, ..Self::unlimited(arenas, limit) }
    }

    /// A counter whose [`Self::upper_bound`] is within an eighth of `scale` of the truth.
    pub(crate) fn unlimited(arenas: usize, scale: u64) -> Self {
        Self {
            total: CachePadded::default(),
            credit: (0..arenas).map(|_| CachePadded::default()).collect(),
            batch: scale / 16 / arenas as u64,
            limit: u64::MAX,
        }
    }

    /// Without batches, every change goes to the shared word.
    pub(crate) fn batched(self, on: bool) -> Self {
        Self { batch: if on { self.batch } else { 0 }, ..self }
    }

    /// Adds `amount`, unless that would pass the limit.
    #[must_use]
    pub(crate) fn try_add(&self, arena: ArenaId, amount: u64) -> bool {
        let credit = &self.credit[arena.0];
        if credit.fetch_update(Relaxed, Relaxed, |have| have.checked_sub(amount)).is_ok() {
            return true;
        }
        let margin = self.batch * self.credit.len() as u64;
        if self.charge(amount.saturating_add(self.batch), self.limit - margin) {
            credit.fetch_add(self.batch, Relaxed);
            return true;
        }
        // Near the limit every change goes to the total, and idle credit is called in.
        self.charge(amount, self.limit) || {
            self.credit.iter().for_each(|credit| self.refund(credit, 0));
            self.charge(amount, self.limit)
        }
    }

    pub(crate) fn sub(&self, arena: ArenaId, amount: u64) {
        let credit = &self.credit[arena.0];
        if credit.fetch_add(amount, Relaxed) + amount > 2 * self.batch {
            self.refund(credit, self.batch);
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
