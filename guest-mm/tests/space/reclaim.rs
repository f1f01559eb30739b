use guest_mm::Extent;

use super::*;

fn list(range: PageRange) -> Vec<Gfn> {
    range.iter().collect()
}

/// Three pages in four of `range`, and the rest.
fn fragments(range: PageRange) -> (Vec<Gfn>, Vec<Gfn>) {
    let mut rng = fastrand::Rng::with_seed(7);
    range.iter().partition(|_| rng.u8(..4) > 0)
}

#[test]
fn an_inflate_is_acknowledged_first_and_freed_later() {
    for config in every_config() {
        let space = build(&config);
        write(&space, mib(0, 8).iter(), 1);
        eventually("the fills end", || space.host_resident().unwrap() == space.stats().unwrap().resident);
        let before = space.host_resident().unwrap();
        assert_eq!(space.arena(A).inflate(&list(mib(2, 4))), 0);
        let (stats, four) = (space.stats().unwrap(), ByteSize::from_mib(4));
        assert_eq!((stats.ballooned, stats.pending, stats.resident), (four, four, before));

        assert_eq!(space.reclaim().unwrap(), four);
        let stats = space.stats().unwrap();
        assert_eq!((stats.pending, stats.freed, stats.shootdowns_issued), (ByteSize::ZERO, four, 1));
        assert_eq!(space.host_resident().unwrap(), before.saturating_sub(four));
        check(&space, mib(0, 2).iter().chain(mib(6, 2).iter()), 1);
    }
}

#[test]
fn i2_taking_memory_back_absorbs_its_discard() {
    for config in every_config() {
        let space = build(&config);
        let (arena, other) = (space.arena(A), space.arena(ArenaId(1)));
        let (ballooned, plugged) = (mib(2, 2), mib(HOTPLUG, 2));
        arena.plug(plugged).unwrap();
        let allocated = arena.alloc(ByteSize::BLOCK).unwrap();
        let all = || [ballooned, plugged, allocated].into_iter().flat_map(PageRange::iter);
        write(&space, all(), 1);

        arena.inflate(&list(ballooned));
        arena.unplug(plugged).unwrap();
        arena.unplug(allocated).unwrap();
        other.deflate(&list(ballooned));
        other.plug(plugged).unwrap();
        assert_eq!(arena.alloc(ByteSize::BLOCK).unwrap(), allocated);
        write(&space, all(), 2);

        assert_eq!(space.reclaim().unwrap(), ByteSize::ZERO);
        check(&space, all(), 2);
        let stats = space.stats().unwrap();
        assert_eq!((stats.shootdowns_asked, stats.shootdowns_cancelled, stats.shootdowns_issued), (3, 3, 0));
    }
}

#[test]
fn i2_a_report_is_discarded_before_it_returns() {
    for config in every_config() {
        let space = build(&config);
        write(&space, mib(0, 4).iter(), 1);
        let refused = space.arena(A).discard(&[mib(2, 2), mib(HOTPLUG, 1), mib(300, 1)]).unwrap();
        assert_eq!((refused, space.host_resident().unwrap()), (512, ByteSize::from_mib(2)));
        assert_eq!(read(&space, mib(2, 2).first()), 0);
        write(&space, mib(2, 2).iter(), 1);
        space.reclaim().unwrap();
        check(&space, mib(0, 4).iter(), 1);
    }
}

#[test]
fn i2_a_balloon_reset_makes_every_page_ram_again() {
    for config in every_config() {
        let space = build(&config);
        let before = space.extents();
        write(&space, mib(0, 8).iter(), 1);
        space.arena(A).inflate(&list(mib(1, 4)));
        space.reset_balloon();
        write(&space, mib(0, 8).iter(), 2);
        assert_eq!(space.reclaim().unwrap(), ByteSize::ZERO);
        check(&space, mib(0, 8).iter(), 2);
        assert_eq!((space.extents(), space.stats().unwrap().ballooned), (before, ByteSize::ZERO));
    }
}

#[test]
fn whole_ballooned_blocks_become_extents_and_fragments_do_not() {
    let space = build(&config());
    let arena = space.arena(A);
    let nodes = space.extents().len();
    let mut pages = list(mib(1, 6));
    fastrand::Rng::with_seed(3).shuffle(&mut pages);
    pages.chunks(256).for_each(|request| assert_eq!(arena.inflate(request), 0));
    assert_eq!(arena.query(mib(3, 1).first()), Some((mib(2, 4), Extent::Ballooned)));
    assert_eq!(arena.query(mib(1, 1).first()), Some((mib(0, 2), Extent::Ram)));
    arena.deflate(&[mib(3, 1).first()]);
    assert_eq!(arena.query(mib(3, 1).first()), Some((mib(0, 4), Extent::Ram)));
    arena.deflate(&pages);
    assert_eq!(space.extents().len(), nodes);
}

#[test]
fn pages_that_were_never_resident_cost_no_shootdown() {
    let space = build(&config());
    space.arena(A).inflate(&list(mib(0, 64)));
    space.reclaim().unwrap();
    let stats = space.stats().unwrap();
    assert_eq!((stats.ballooned.mib(), stats.shootdowns_asked, stats.shootdowns_issued), (64, 0, 0));
}

#[test]
fn gaps_that_are_given_back_already_are_bridged() {
    let mut config = config();
    config.features = Features::NONE;
    let space = build(&config);
    write(&space, mib(0, 16).iter().step_by(1100), 1);
    space.arena(A).inflate(&list(mib(0, 16)));
    assert_eq!(space.reclaim().unwrap(), ByteSize::from_pages(4));
    let stats = space.stats().unwrap();
    assert_eq!((stats.shootdowns_asked, stats.shootdowns_issued), (4, 1));
}

#[test]
fn dense_fragments_cost_one_shootdown_per_stripe_and_spare_the_live_pages() {
    for config in every_config() {
        let space = build(&config);
        let (gone, live) = fragments(mib(0, 32));
        write(&space, mib(0, 32).iter(), 1);
        gone.chunks(256).for_each(|request| _ = space.arena(A).inflate(request));
        assert_eq!(space.reclaim().unwrap().pages(), gone.len() as u64);
        assert_eq!(space.host_resident().unwrap().pages(), live.len() as u64);
        check(&space, live, 1);
        let stats = space.stats().unwrap();
        assert!(stats.shootdowns_asked > 1000, "{stats:?}");
        assert_eq!(stats.shootdowns_issued == 1, space.features().write_protect, "{stats:?}");
    }
}

#[test]
fn i1_a_drain_that_threads_share_frees_all_and_spares_the_live_pages() {
    let mut config = config();
    config.reclaim_threads = NonZeroUsize::new(4);
    let (space, (gone, live)) = (build(&config), fragments(mib(0, 192)));
    write(&space, mib(0, 256).iter(), 1);
    space.arena(A).inflate(&gone);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            gone.iter().step_by(300).for_each(|&at| _ = space.arena(ArenaId(1)).discard(&[page(at)]).unwrap())
        });
        space.reclaim().unwrap();
        assert_eq!(space.host_resident().unwrap().pages(), mib(0, 256).pages() - gone.len() as u64);
    });
    check(&space, live, 1);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn the_reclaimer_drains_by_age_by_budget_and_on_request() {
    let triggers: [fn(&mut Config); 3] = [
        |config| config.drain_age = Duration::from_millis(20),
        |config| config.drain_budget = ByteSize::from_mib(4),
        |_| {},
    ];
    for (index, trigger) in triggers.into_iter().enumerate() {
        let mut config = config();
        trigger(&mut config);
        let space = build(&config);
        write(&space, mib(0, 4).iter(), 1);
        space.arena(A).inflate(&list(mib(0, 4)));
        if index == 2 {
            space.reclaim_soon();
        }
        eventually("the reclaimer drains", || space.stats().unwrap().freed == ByteSize::from_mib(4));
    }
}

#[test]
fn a_touched_page_in_the_balloon_keeps_what_was_written() {
    for delegates in [false, true] {
        let mut config = config();
        config.mechanisms.delegation = delegates;
        let space = build(&config);
        let (touched, beside, later) = (Gfn::from(10), Gfn::from(11), Gfn::from(12));
        write(&space, [beside], 1);
        space.arena(A).inflate(&[touched, beside]);
        if delegates {
            // Nobody knows there which pages the host lacks, so each has a discard to come.
            space.reclaim().unwrap();
        }
        write(&space, [touched, later], 2);
        space.arena(A).inflate(&[later]);
        space.reclaim().unwrap();
        check(&space, [touched], 2);
        check(&super::snapshots::save(&space).restore(Paging::Managed), [touched], 2);
    }
}

/// Linux empties a block that it unplugs by moving each ballooned page: an inflate, and then a deflate.
#[test]
fn i2_a_large_balloon_moves_out_of_the_way_of_an_unplug_page_by_page() {
    for mut config in every_config() {
        config.drain_age = Duration::from_millis(1);
        let space = build(&config);
        let (arena, plugged) = (space.arena(A), mib(HOTPLUG, 32));
        arena.plug(plugged).unwrap();
        write(&space, mib(0, 64).iter().chain(plugged.iter()), 1);
        arena.inflate(&Vec::from_iter(plugged.iter()));
        let mut places = mib(0, 64).iter().step_by(2);
        for block in (0..16).rev().map(|number| mib(HOTPLUG + 2 * number, 2)) {
            for (old, new) in block.iter().zip(places.by_ref()) {
                arena.inflate(&[new]);
                arena.deflate(&[old]);
            }
            arena.unplug(block).unwrap();
        }
        space.reclaim().unwrap();
        let stats = space.stats().unwrap();
        assert_eq!([stats.ballooned, space.host_resident().unwrap()], [ByteSize::from_mib(32); 2]);
        check(&space, mib(0, 64).iter().skip(1).step_by(2), 1);
        assert_eq!(space.audit().unwrap(), None);
    }
}
