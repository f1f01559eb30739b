//! Blocks that the host kernel fills, and what takes them back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::Pace;

use super::cold::with_store;
use super::snapshots::{mappings, write_out};
use super::*;

/// Never at either end of a block, where a touch would look like a stream.
fn scattered(range: PageRange) -> impl Iterator<Item = Gfn> {
    range.iter().skip(5).step_by(8)
}

fn delegated(space: &AddressSpace) -> u64 {
    space.stats().unwrap().delegated.mib()
}

#[test]
fn scattered_touches_trap_once_for_each_block_and_bring_only_their_pages() {
    let space = build(&config());
    write(&space, scattered(mib(0, 64)), 1);
    let (stats, touched) = (space.stats().unwrap(), ByteSize::from_mib(8));
    assert_eq!((stats.delegations, stats.delegated.mib(), stats.resident), (32, 64, touched));
    assert!(stats.faults < 2 * 32, "{stats:?}");
    assert_eq!((space.occupancy(mib(0, 256)).unwrap().resident, space.host_resident().unwrap()), (touched, touched));
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn a_block_that_is_given_up_whole_is_trapped_again_and_joins_its_mapping() {
    let space = build(&config());
    let (before, blocks) = (mappings(&space), [2, 8, 14].map(|start| mib(start, 2)));
    write(&space, blocks.into_iter().flat_map(scattered), 1);
    eventually("each is a mapping of its own", || mappings(&space) == before + 6);
    space.arena(A).unplug(blocks[0]).unwrap();
    space.arena(A).discard(&[blocks[1]]).unwrap();
    for half in [14, 15] {
        assert!(delegated(&space) > 0);
        space.arena(A).inflate(&Vec::from_iter(mib(half, 1).iter()));
        space.reclaim().unwrap();
    }
    assert_eq!((delegated(&space), mappings(&space), space.host_resident().unwrap()), (0, before, ByteSize::ZERO));
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn small_allocations_come_and_go_in_a_block_that_stays_the_kernels() {
    let space = build(&config());
    for stamp in 1..4 {
        let held = Vec::from_iter((0..20).map(|_| space.arena(A).alloc(ByteSize::from_pages(4)).unwrap()));
        assert!(held.iter().all(|range| read(&space, range.first()) == 0));
        write(&space, held.iter().flat_map(|range| range.iter()), stamp);
        held.into_iter().for_each(|range| space.arena(A).unplug(range).unwrap());
        assert_eq!(space.reclaim().unwrap(), ByteSize::from_pages(80));
        assert_eq!(space.audit().unwrap(), None);
    }
    assert_eq!(space.stats().unwrap().delegations, u64::from(space.features().poison));
}

#[test]
fn i7_credit_is_given_only_far_from_the_limit_and_taken_back_before_any_eviction() {
    let space = with_store(&config());
    write(&space, scattered(mib(0, 128)), 1);
    space.set_limit(Some(ByteSize::from_mib(96))).unwrap();
    assert_eq!(delegated(&space), 0);
    write(&space, scattered(mib(128, 64)), 1);
    assert!((2..=32).contains(&delegated(&space)), "{:?}", space.stats());
    // What has been touched fits under the limit, and with the credit it would not.
    space.arena(A).populate(mib(192, 56)).unwrap();
    eventually("the credit is taken back", || delegated(&space) == 0);
    assert_eq!(space.stats().unwrap().evicted, ByteSize::ZERO);
    check(&space, scattered(mib(0, 192)), 1);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i4_a_live_copy_has_none_of_what_the_kernel_fills_meanwhile() {
    let space = build(&config());
    write(&space, scattered(mib(0, 16)), 1);
    let capture = space.capture(Pace::Live).unwrap();
    let fresh = || mib(0, 16).iter().skip(1).step_by(8);
    write(&space, fresh(), 2);
    let saved = scope(|scope| {
        scope.spawn(|| write(&space, scattered(mib(0, 16)), 2));
        write_out(capture)
    });
    let clone = saved.restore(Paging::Managed);
    check(&clone, scattered(mib(0, 16)), 1);
    assert!(fresh().all(|page| read(&clone, page) == 0));
    check(&space, fresh().chain(scattered(mib(0, 16))), 2);
    assert_eq!(delegated(&space), 16);
}

/// A recall that missed a page would leave it out of the save.
#[test]
fn i1_blocks_change_hands_under_their_writers_and_lose_nothing() {
    let (space, done) = (with_store(&config()), AtomicBool::new(false));
    let pages = |thread: usize| mib(0, 32).iter().skip(1 + thread).step_by(4);
    scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                space.set_limit(Some(ByteSize::from_mib(4096))).unwrap();
                std::thread::yield_now();
            }
        });
        let space = &space;
        let work = move |thread| {
            while space.stats().unwrap().recalls < 300 {
                space.arena(ArenaId(thread)).discard(&Vec::from_iter(pages(thread).map(page))).unwrap();
                write(space, pages(thread), 1);
            }
            write(space, pages(thread), 1);
        };
        let results = [0, 1].map(|thread| scope.spawn(move || work(thread))).map(|thread| thread.join());
        done.store(true, SeqCst);
        results.into_iter().for_each(Result::unwrap);
    });
    assert_eq!(space.audit().unwrap(), None);
    check(&super::snapshots::save(&space).restore(Paging::Managed), pages(0).chain(pages(1)), 1);
}
