//! LDU: updates against the reader that applies them.

use super::*;
use crate::ldu::{Item, Map, Scope};

type Shared = (Map<u8, ()>, Item<u8, ()>);

fn count(map: &Map<u8, ()>) -> usize {
    map.synchronize().starting_at(0).count()
}

#[test]
fn no_update_is_lost_between_absorbing_and_applying() {
    for scope in [Scope::Global, Scope::PerArena(2)] {
        explore(4, move || {
            let update = |(map, item): &Shared| {
                assert!(map.insert(A, item) && map.remove(B, item) && map.insert(B, item));
                assert_eq!(count(map), 1, "an update is lost");
                assert!(map.remove(A, item));
            };
            let shared = race((Map::new(scope), Item::new(1, ())), update, |(map, _)| assert!(count(map) <= 1));
            assert_eq!(count(&shared.0), 0, "an update is lost");
        });
    }
}

#[test]
fn seeded_a_ticket_that_is_not_redeemed() {
    assert_caught(no_update_is_lost_between_absorbing_and_applying, Sabotage::KeptTicket, "an update is lost");
}
