//! Refcache. Releasing an object writes its value, so a release under a reader is a data race.

use super::*;
use crate::refcache::Refcache;

/// The object is dying, and the next epoch will release it unless a weak reference comes first.
#[test]
fn a_weak_reference_against_a_release() {
    explore(4, || {
        let counted = Refcache::new(2);
        let weak = counted.insert(A, 7).weak();
        counted.advance(|_, _| panic!("too early"));
        let read = |counted: &Refcache<u64>| {
            let seen = counted.local(A).get(weak).copied();
            let held = counted.try_get(B, weak);
            assert!([seen, held.as_deref().copied()].iter().flatten().all(|&value| value == 7));
        };
        let counted = race(counted, |counted| (0..2).for_each(|_| counted.advance(|_, _| {})), read);
        counted.settle(|_, _| {});
        assert!(counted.is_empty());
    });
}

#[test]
fn seeded_a_reference_that_does_not_revive() {
    assert_caught(a_weak_reference_against_a_release, Sabotage::NoRevival, "it has a name");
}

/// One link moves to and fro between the arenas, and may dodge every flush.
#[test]
fn a_dirty_zero_releases_nothing() {
    explore(6, || {
        let counted = Refcache::new(2);
        let weak = counted.insert(A, 7).weak();
        counted.local(B).link(weak, 1);
        let hop = |counted: &Refcache<u64>| {
            for (from, to) in [(B, A), (A, B), (B, A)] {
                counted.local(to).link(weak, 1);
                counted.local(from).link(weak, -1);
            }
        };
        let end_epochs = |counted: &Refcache<u64>| (0..2).for_each(|_| counted.advance(|_, _| panic!("it is linked")));
        let counted = race(counted, end_epochs, hop);
        counted.local(B).link(weak, -1);
        counted.settle(|_, _| {});
        assert!(counted.is_empty());
    });
}

#[test]
fn seeded_a_flush_that_skips_deltas_of_zero() {
    assert_caught(a_dirty_zero_releases_nothing, Sabotage::CleanZero, "it is linked");
}
