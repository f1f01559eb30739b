//! The counter at its limit (I7).

use super::*;
use crate::counter::Counter;

const LIMIT: u64 = 64;

/// Both arenas have idle credit, and there is room for one of their larger requests.
#[test]
fn i7_the_limit_holds_and_no_credit_is_lost() {
    explore(2, || {
        let counter = Counter::limited(2, LIMIT);
        assert!(counter.try_add(A, 50) && counter.try_add(B, 4));
        let work = |arena| {
            move |(counter, granted): &(Counter, AtomicUsize)| {
                for amount in [7, 1] {
                    if counter.try_add(arena, amount as u64) {
                        assert!(granted.fetch_add(amount, Relaxed) + amount <= LIMIT as usize, "the limit is passed");
                    }
                }
                granted.fetch_sub(1, Relaxed);
                counter.sub(arena, 1);
            }
        };
        let (counter, granted) = &*race((counter, AtomicUsize::new(54)), work(A), work(B));
        assert_eq!(counter.sum(), granted.load(Relaxed) as u64);
        assert!(counter.try_add(A, LIMIT - counter.sum()) && !counter.try_add(B, 1));
    });
}

#[test]
fn seeded_a_check_apart_from_its_addition() {
    assert_caught(i7_the_limit_holds_and_no_credit_is_lost, Sabotage::CheckThenAdd, "the limit is passed");
}
