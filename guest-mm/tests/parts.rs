//! Refcache and LDU's map, through their public API.

use std::collections::BTreeSet;
use std::thread::scope;

use guest_mm::ArenaId;
use guest_mm::ldu::{Item, Map, Scope};
use guest_mm::refcache::Refcache;

const A: ArenaId = ArenaId(0);
const B: ArenaId = ArenaId(1);

/// How many epochs end until one releases something.
fn epochs<T>(counted: &Refcache<T>) -> Option<usize> {
    (1..10).find(|_| {
        let mut released = false;
        counted.advance(|_, _| released = true);
        released
    })
}

#[test]
fn a_zero_must_stand_for_a_whole_epoch_and_a_dirty_one_waits_again() {
    let counted = Refcache::new(2);
    drop(counted.insert(A, ()));
    assert_eq!(epochs(&counted), Some(2));

    let weak = counted.insert(A, ()).weak();
    counted.advance(|_, _| panic!("too early"));
    [1, -1].into_iter().for_each(|change| counted.local(B).link(weak, change));
    assert_eq!(epochs(&counted), Some(2));
}

#[test]
fn a_global_count_of_zero_is_not_believed_while_another_arena_has_a_link() {
    let counted = Refcache::new(2);
    let weak = counted.insert(A, ()).weak();
    counted.local(B).link(weak, 1);
    assert_eq!((epochs(&counted), counted.links(weak)), (None, 1));
    counted.local(A).link(weak, -1);
    assert_eq!(epochs(&counted), Some(2));
}

#[test]
fn a_weak_reference_does_not_reach_the_next_occupant_and_links_do_not_cancel_a_ref() {
    let counted = Refcache::new(1);
    let old = counted.insert(A, "old").weak();
    counted.settle(|_, _| {});
    let new = counted.insert(A, "new");
    assert!(counted.try_get(A, old).is_none() && counted.local(A).get(old).is_none());
    counted.local(A).link(old, 1);
    counted.local(A).link(new.weak(), -1);
    assert_eq!((epochs(&counted), *new, counted.links(new.weak())), (None, "new", -1));
}

#[test]
fn more_objects_than_a_cache_holds_are_all_released_once() {
    let counted = Refcache::new(2);
    let held = Vec::from_iter((0..1000).map(|number| counted.insert(ArenaId(number % 2), number)));
    counted.settle(|_, number| panic!("{number} is held"));
    drop(held);
    let mut released = BTreeSet::new();
    counted.settle(|_, number| assert!(released.insert(number)));
    assert_eq!((released.len(), counted.len()), (1000, 0));
}

#[test]
fn a_map_shows_what_racing_owners_did_last() {
    for log in [Scope::Global, Scope::PerArena(3)] {
        let map = Map::new(log);
        // Owners share keys, and move between arenas.
        let own = |owner: usize| {
            let (mut rng, mut present) = (fastrand::Rng::with_seed(owner as u64), BTreeSet::new());
            let items = Vec::from_iter((0..50).map(|key| Item::new(key, owner)));
            for _ in 0..20_000 {
                let (key, arena) = (rng.usize(..50), ArenaId(rng.usize(..3)));
                match rng.u8(..100) {
                    0..45 => assert_eq!(map.insert(arena, &items[key]), present.insert(key)),
                    45..98 => assert_eq!(map.remove(arena, &items[key]), present.remove(&key)),
                    _ => {
                        let view = map.synchronize();
                        let mine = view.starting_at(key).filter(|item| *item.1 == owner);
                        assert!(mine.map(|item| item.0).eq(present.range(key..)));
                    }
                }
            }
            present.len()
        };
        let counts = scope(|scope| [0, 1, 2].map(|owner| scope.spawn(move || own(owner))).map(|it| it.join().unwrap()));
        assert_eq!(map.synchronize().starting_at(0).count(), counts.iter().sum::<usize>());
    }
}
