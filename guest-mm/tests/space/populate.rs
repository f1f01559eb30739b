//! Backing a range from the caller's thread.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::Error;

use super::*;

#[test]
fn a_populated_range_takes_no_fault_and_keeps_its_contents() {
    for config in every_config() {
        let space = build(&config);
        let kept = [Gfn::from(300), Gfn::from(1500)];
        write(&space, kept, 1);
        let (before, range) = (space.stats().unwrap(), mib(1, 6));
        space.arena(A).populate(range).unwrap();
        assert_eq!(space.host_resident().unwrap(), range.size());
        check(&space, kept, 1);
        write(&space, range.iter(), 2);
        space.arena(A).populate(range).unwrap();
        check(&space, range.iter(), 2);
        let stats = space.stats().unwrap();
        assert_eq!((stats.faults, stats.resident, stats.stocked), (before.faults, range.size(), ByteSize::ZERO));
        let huge = space.paging() == Paging::Managed && space.features().move_pages && space.features().huge_pages;
        assert_eq!(stats.huge_frames, u64::from(huge), "only one block is whole and untouched");
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn i5_unplugged_memory_is_not_populated() {
    for config in every_config() {
        let space = build(&config);
        space.arena(A).plug(mib(HOTPLUG, 2)).unwrap();
        for range in [mib(HOTPLUG, 4), mib(255, 2), mib(1 << 24, 1)] {
            assert!(matches!(space.arena(A).populate(range), Err(Error::NotPlugged(_))), "{range}");
        }
        assert_eq!(space.host_resident().unwrap(), ByteSize::ZERO);
    }
}

#[test]
fn i10_a_device_populates_what_it_holds_while_an_unplug_waits() {
    let (space, range) = (build(&config()), mib(HOTPLUG, 4));
    space.arena(A).plug(range).unwrap();
    let access = space.arena(A).access();
    access.write_obj(1u8, range.start().into()).unwrap();
    scope(|scope| {
        scope.spawn(|| {
            while let Err(error) = space.arena(ArenaId(1)).unplug(range) {
                assert!(matches!(error, Error::InUse(_)), "{error}");
            }
        });
        space.arena(A).populate(range).unwrap();
        drop(access);
    });
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i1_data_holds_while_populating_races_faults_and_drains() {
    for paging in [Paging::Managed, Paging::Kernel] {
        let mut config = config();
        config.paging = Some(paging);
        let (space, all, done) = (build(&config), mib(0, 8), AtomicBool::new(false));
        scope(|scope| {
            for arena in [1, 2] {
                let (arena, done) = (space.arena(ArenaId(arena)), &done);
                scope.spawn(move || {
                    while !done.load(SeqCst) {
                        arena.populate(all).unwrap();
                        std::thread::yield_now();
                    }
                });
            }
            let guest = scope.spawn(|| {
                for stamp in 0..40 {
                    write(&space, all.iter().step_by(7), stamp);
                    space.arena(A).discard(&[mib(1, 4)]).unwrap();
                    assert!(mib(1, 4).iter().step_by(7).all(|page| read(&space, page) == 0));
                    check(&space, all.iter().step_by(7).filter(|&page| !mib(1, 4).contains(page)), stamp);
                }
            });
            let result = guest.join();
            done.store(true, SeqCst);
            result.unwrap();
        });
        space.arena(A).discard(&[all]).unwrap();
        assert_eq!(space.audit().unwrap(), None);
    }
}
