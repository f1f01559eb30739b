//! A device's hold against a closure.

use std::time::Duration;

use super::*;
use crate::PageRange;
use crate::gate::Gate;
use crate::sync::atomic::AtomicU64;

/// The closure spans two sections, and the hold lies in the second.
#[test]
fn i5_a_hold_and_a_closure_exclude_each_other_and_both_get_their_turn() {
    fn pass_through(inside: &AtomicU64) {
        assert_eq!(inside.fetch_add(1, Relaxed), 0, "both are inside");
        inside.fetch_sub(1, Relaxed);
    }
    explore(3, || {
        let gate = Gate::new(&[PageRange::raw(0, 8), PageRange::raw(8, 16)], 2);
        let hold = |(gate, inside): &(Gate, AtomicU64)| {
            let _hold = gate.hold(B, PageRange::raw(9, 10));
            pass_through(inside);
        };
        race((gate, AtomicU64::default()), hold, |(gate, inside)| {
            let _closure = gate.close(PageRange::raw(4, 12), Duration::MAX).unwrap();
            pass_through(inside);
        });
    });
}

#[test]
fn seeded_a_hold_that_looks_before_it_is_listed() {
    let model = i5_a_hold_and_a_closure_exclude_each_other_and_both_get_their_turn;
    assert_caught(model, Sabotage::LateHold, "both are inside");
}
