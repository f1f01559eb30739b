//! Lock, Swap and Query of the skiplist, and the same steps on the other designs.

use super::*;
use crate::index::{AnyIndex, Design, Index, Transaction, Value};
use crate::{Gfn, PageRange};

fn map(index: &AnyIndex, arena: ArenaId, (start, end): (u64, u64), value: Option<u64>) {
    let range = PageRange::raw(start, end);
    index.lock(arena, range).map(range, value.map(Value::new));
}

fn get(index: &AnyIndex, page: u64) -> Option<u64> {
    index.get(B, Gfn(page)).map(Value::get)
}

/// With these ranges mapped to 0.
fn holding(design: Design, ranges: &[(u64, u64)]) -> AnyIndex {
    let index = AnyIndex::new(design, &[PageRange::raw(0, 16)], 2);
    ranges.iter().for_each(|&range| map(&index, A, range, Some(0)));
    index
}

fn add_one(index: &AnyIndex, arena: ArenaId, start: u64) {
    let (range, mut count) = (PageRange::raw(start, start + 2), 0);
    let mut guard = index.lock(arena, range);
    guard.visit(range, |_, value| count = value.get());
    guard.map(range, Some(Value::new(count + 1)));
}

/// One thread swaps out the other's predecessor, and then both want the same gap.
fn lock(design: Design) {
    let one = |index: &AnyIndex| [0, 4].into_iter().for_each(|start| add_one(index, A, start));
    let index = race(holding(design, &[(0, 2)]), one, |index| add_one(index, B, 4));
    assert_eq!([1, 5].map(|page| get(&index, page)), [Some(1), Some(2)], "an update is lost");
    index.check().unwrap();
}

/// A swap splits an interval in three under a reader.
fn swap(design: Design) {
    let read = |index: &AnyIndex| {
        let [first, beside, second] = [3, 6, 4].map(|page| get(index, page).expect("a query fell into a gap"));
        assert!(first <= second && beside == 0, "a swap is seen half made");
    };
    race(holding(design, &[(0, 8)]), |index| map(index, A, (3, 5), Some(1)), read).check().unwrap();
}

/// A writer goes through enough epochs to free or reuse the node that a reader may be in.
fn reclaim(design: Design) {
    let write = |index: &AnyIndex| {
        for start in [4, 8, 4] {
            map(index, A, (start, start + 4), None);
            map(index, A, (12 - start, 14 - start), Some(12 - start));
        }
    };
    let read = |index: &AnyIndex| assert_ne!(get(index, 5), Some(8), "a query has read a reused node");
    race(holding(design, &[(4, 6)]), write, read).check().unwrap();
}

#[test]
fn skiplist_lock_loses_no_update() {
    explore(2, || lock(Design::Skiplist));
}

#[test]
fn seeded_old_nodes_that_are_not_invalidated() {
    assert_caught(skiplist_lock_loses_no_update, Sabotage::NoInvalidation, "an update is lost");
}

#[test]
fn skiplist_swap_is_seen_whole() {
    explore(2, || swap(Design::Skiplist));
}

#[test]
fn seeded_links_without_release() {
    assert_caught(skiplist_swap_is_seen_whole, Sabotage::RelaxedLink, "a query fell into a gap");
}

#[test]
fn skiplist_query_is_never_in_a_reused_node() {
    explore(2, || reclaim(Design::Skiplist));
}

#[test]
fn seeded_an_epoch_that_ignores_pins() {
    assert_caught(skiplist_query_is_never_in_a_reused_node, Sabotage::EarlyEpoch, RACE);
}

/// A node with a shortcut is swapped out, and then another one after its table has been replaced.
#[test]
fn skiplist_shortcuts_lead_to_no_dead_node() {
    explore(2, || {
        let write = |index: &AnyIndex| {
            for (page, value) in [(6, None), (8, Some(1)), (12, Some(1)), (8, None)] {
                map(index, A, (page, page + 1), value);
            }
        };
        let read =
            |index: &AnyIndex| assert!(get(index, 8).is_none() || get(index, 6).is_none(), "a dead node answers");
        race(holding(Design::Skiplist, &[(0, 1), (2, 3), (4, 5), (6, 7)]), write, read).check().unwrap();
    });
}

#[test]
fn seeded_a_shortcut_that_outlives_its_node() {
    assert_caught(skiplist_shortcuts_lead_to_no_dead_node, Sabotage::StaleShortcut, ENDLESS);
}

macro_rules! other_designs {
    ($($module:ident: $design:ident, $preemptions:expr, $mistake:ident, $message:expr;)*) => {
        $(mod $module {
            use super::*;

            #[test]
            fn locks_swaps_and_reclaims_soundly() {
                for (model, preemptions) in [swap, lock, reclaim].into_iter().zip($preemptions) {
                    explore(preemptions, move || model(Design::$design));
                }
            }

            #[test]
            fn seeded_mistake() {
                assert_caught(locks_swaps_and_reclaims_soundly, Sabotage::$mistake, $message);
            }
        })*

        #[test]
        fn no_design_is_left_out() {
            assert_eq!([Design::Skiplist, $(Design::$design),*], Design::ALL);
        }
    };
}

other_designs! {
    radix: Radix, [2; 3], UnlockedExpansion, "an update is lost";
    page_table: PageTable, [2; 3], EarlyEpoch, RACE;
    page_table_rw: PageTableRw, [2; 3], TornMap, "a swap is seen half made";
    // Its steps are several times as long, and its lock has models of its own.
    range_lock: RangeLock, [2, 1, 1], TornMap, "a query fell into a gap";
    global: Global, [2; 3], TornMap, "a query fell into a gap";
}
