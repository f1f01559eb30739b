use std::thread::scope;

use guest_mm::Error;

use super::*;

#[test]
fn i5_a_device_cannot_reach_outside_ram_or_write_to_protected_pages() {
    let space = build(&config());
    let arena = space.arena(A);
    arena.plug(mib(HOTPLUG, 2)).unwrap();
    arena.protect(mib(2, 2)).unwrap();
    let memory = arena.access();
    let before = |at: Gpa| vm_memory::GuestAddress(at.get() - 4);
    assert!(memory.read_obj::<u32>(before(mib(HOTPLUG, 2).end())).is_ok());
    assert!(memory.read_obj::<u64>(before(mib(HOTPLUG, 2).end())).is_err());
    assert!(memory.read_obj::<u64>(before(mib(0, 256).end())).is_err());
    assert!(memory.read_obj::<u64>(before(Gpa::new(u64::MAX))).is_err());
    assert!(memory.read_obj::<u64>(before(mib(2, 2).start())).is_ok());
    assert!(memory.write_obj(1u64, before(mib(2, 2).start())).is_err());
    assert_eq!(space.stats().unwrap().refused_faults, 0);
}

#[test]
fn i10_an_unplug_waits_for_a_device_and_holds_up_neither_its_faults_nor_its_next_access() {
    let space = build(&config());
    let range = mib(HOTPLUG, 256);
    space.arena(A).plug(range).unwrap();
    let last = range.iter().next_back().unwrap();
    scope(|scope| {
        let memory = space.arena(A).access();
        memory.write_obj(1u64, last.gpa().into()).unwrap();
        let unplug = scope.spawn(|| space.arena(A).unplug(range));
        std::thread::sleep(Duration::from_millis(100));
        // A first touch, in a section that the waiting unplug has already passed.
        memory.write_obj(2u64, range.start().into()).unwrap();
        space.reclaim().unwrap();
        assert!(!unplug.is_finished());
        drop(memory);
        unplug.join().unwrap().unwrap();
    });
    assert!(space.arena(A).access().read_obj::<u64>(last.gpa().into()).is_err());
}

#[test]
fn i10_faults_and_discards_go_on_under_a_held_cursor() {
    for config in every_design() {
        let space = build(&config);
        write(&space, mib(0, 2).iter(), 1);
        space.arena(A).inflate(&mib(0, 2).iter().collect::<Vec<_>>());
        let _cursor = space.arena(A).lock(mib(0, 256)).unwrap();
        write(&space, mib(8, 8).iter(), 1);
        space.reclaim_soon();
        eventually("the reclaimer drains", || space.stats().unwrap().freed == ByteSize::BLOCK);
    }
}

#[test]
fn a_device_that_never_lets_go_fails_the_change() {
    let mut config = config();
    config.access_wait = Duration::from_millis(20);
    let space = build(&config);
    let memory = space.arena(A).access();
    memory.write_obj(1u64, Gpa::new(0).into()).unwrap();
    assert!(matches!(space.arena(A).unplug(mib(0, 2)), Err(Error::InUse(_))));
    space.arena(A).unplug(mib(2, 2)).unwrap();
}
