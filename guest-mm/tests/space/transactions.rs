use guest_mm::{Error, Extent};

use super::*;

#[test]
fn a_refused_operation_changes_nothing() {
    let mut config = config();
    config.plug_limit = Some(ByteSize::from_mib(256 + 16));
    let space = build(&config);
    let arena = space.arena(A);
    arena.plug(mib(HOTPLUG + 2, 2)).unwrap();
    let before = (space.extents(), space.stats().unwrap());

    assert!(matches!(arena.plug(mib(HOTPLUG, 8)), Err(Error::Plugged(at)) if at == mib(HOTPLUG + 2, 2)));
    assert!(matches!(arena.unplug(mib(HOTPLUG + 2, 4)), Err(Error::NotPlugged(at)) if at == mib(HOTPLUG + 4, 2)));
    assert!(matches!(arena.protect(mib(HOTPLUG, 4)), Err(Error::NotPlugged(_))));
    assert!(matches!(arena.plug(mib(HOTPLUG + 255, 2)), Err(Error::OutOfBounds(_))));
    assert!(matches!(arena.plug(mib(HOTPLUG + 8, 15)), Err(Error::OverLimit(_))));
    assert!(matches!(arena.alloc(ByteSize::from_mib(15)), Err(Error::OverLimit(_))));
    assert!(matches!(arena.alloc(ByteSize::from_mib(200)), Err(Error::Exhausted(_))));
    assert!(matches!(arena.lock(mib(0, 2)).unwrap().unplug(mib(0, 4)), Err(Error::OutOfBounds(_))));
    assert_eq!(arena.inflate(&[mib(HOTPLUG, 1).first(), Gfn::from(u32::MAX)]), 2);
    arena.deflate(&[Gfn::from(u32::MAX)]);

    assert_eq!((space.extents(), space.stats().unwrap()), before);
    arena.plug(mib(HOTPLUG + 8, 14)).unwrap();
}

#[test]
fn a_cursor_reads_and_changes_under_one_lock() {
    let space = build(&config());
    let mut cursor = space.arena(A).lock(mib(HOTPLUG, 10)).unwrap();
    cursor.plug(mib(HOTPLUG, 8)).unwrap();
    cursor.unplug(mib(HOTPLUG + 2, 2)).unwrap();
    cursor.protect(mib(HOTPLUG + 6, 2)).unwrap();
    let expected = [(0, Extent::Ram), (4, Extent::Ram), (6, Extent::ReadOnly)];
    assert!(cursor.extents().eq(expected.map(|(at, extent)| (mib(HOTPLUG + at, 2), extent))));
    assert_eq!(cursor.plugged(), ByteSize::from_mib(6));
}

#[test]
fn each_arena_allocates_in_its_own_range_and_then_in_the_shared_one() {
    let space = build(&config());
    let alloc = |arena, size| space.arena(ArenaId(arena)).alloc(ByteSize::from_mib(size)).unwrap();
    assert_eq!([alloc(0, 20), alloc(3, 20)], [mib(POOL, 20), mib(POOL + 96, 20)]);
    assert_eq!([alloc(0, 20), alloc(3, 20)], [mib(POOL + 128, 20), mib(POOL + 148, 20)]);
    assert_eq!(alloc(0, 12), mib(POOL + 20, 12));
}

#[test]
fn a_bad_layout_is_refused_with_its_flaw() {
    let flaw = |regions: &[PageRange]| {
        let mut config = config();
        config.regions = regions.iter().map(|&range| Region { range, kind: RegionKind::Ram }).collect();
        AddressSpace::new(&config, drop).err().expect("a refusal").to_string()
    };
    assert!(flaw(&[]).contains("no region"));
    assert!(flaw(&[mib(0, 4), mib(2, 4)]).contains("overlap"));
    assert!(flaw(&[mib(1, 4)]).contains("2 MiB boundary"));
    assert!(flaw(&[mib(1 << 26, 2)]).contains("above 64 TiB"));
}

#[test]
fn a_region_may_end_inside_a_block() {
    for mut config in every_config() {
        config.regions[0].range = mib(0, 5);
        let space = build(&config);
        write(&space, mib(0, 5).iter(), 1);
        space.arena(A).inflate(&scattered(mib(0, 6)));
        space.arena(A).unplug(mib(0, 5)).unwrap();
        assert_eq!(space.reclaim().unwrap(), ByteSize::from_mib(5));
        assert_eq!(space.host_resident().unwrap(), ByteSize::ZERO);
    }

    fn scattered(range: PageRange) -> Vec<Gfn> {
        range.iter().step_by(3).collect()
    }
}
