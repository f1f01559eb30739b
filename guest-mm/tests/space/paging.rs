use super::*;

#[test]
fn scattered_touches_bring_in_only_their_own_pages() {
    let space = build(&config());
    let pages: Vec<_> = mib(0, 256).iter().step_by(97).collect();
    write(&space, pages.iter().copied(), 1);
    let touched = ByteSize::from_pages(pages.len() as u64);
    assert_eq!((space.stats().unwrap().resident, space.host_resident().unwrap()), (touched, touched));
}

#[test]
fn a_stream_takes_few_faults_and_overshoots_little() {
    for features in [Features::ALL, Features::NONE] {
        let mut config = config();
        config.features = features;
        let space = build(&config);
        write(&space, mib(0, 128).iter(), 1);
        check(&space, mib(0, 128).iter(), 1);
        let stats = space.stats().unwrap();
        assert!(stats.faults < 100, "{stats:?}");
        assert!((128..=144).contains(&stats.resident.mib()), "{stats:?}");
        eventually("the stock empties when idle", || space.stats().unwrap().stocked == ByteSize::ZERO);
        assert_eq!(stats.resident, space.host_resident().unwrap());
        if space.features().move_pages && space.features().huge_pages {
            // A move wakes its fault before it is counted.
            eventually("nearly every block came as a frame", || space.stats().unwrap().huge_frames >= 60);
        } else {
            assert_eq!(stats.huge_frames, 0);
        }
    }
}

/// Of its 128 blocks, the first 8 take a fault each, the next 48 take 13, and the rest come 8 at a time.
#[test]
fn a_stream_that_outruns_its_pager_still_gets_whole_batches() {
    let mut config = config();
    config.pager_threads = NonZeroUsize::new(1);
    let space = build(&config);
    write(&space, mib(0, 256).iter(), 1);
    let has_frames = space.features().move_pages && space.features().huge_pages;
    assert_eq!(space.stats().unwrap().faults, if has_frames { 8 + 13 + 9 } else { 128 });
}

#[test]
fn a_descending_stream_is_recognised_too() {
    let space = build(&config());
    write(&space, mib(0, 32).iter().rev(), 1);
    assert!(space.stats().unwrap().faults < 40, "{:?}", space.stats());
}

#[test]
fn the_neighbours_of_a_filled_page_never_show_old_contents() {
    for config in every_config() {
        let space = build(&config);
        let all = mib(0, 8);
        for page in all.iter() {
            space.host_memory().write_slice(&[0xff; 4096], page.gpa().into()).unwrap();
        }
        space.arena(A).discard(&[all]).unwrap();
        write(&space, [Gfn::from(1024 + 77)], 1);
        for page in all.iter().filter(|page| page.get() != 1024 + 77) {
            let mut contents = [0xff; 4096];
            space.host_memory().read_slice(&mut contents, page.gpa().into()).unwrap();
            assert_eq!(contents, [0; 4096]);
        }
    }
}

#[test]
fn a_window_stops_at_ballooned_and_unplugged_pages() {
    let space = build(&config());
    let arena = space.arena(A);
    arena.inflate(&mib(5, 1).iter().collect::<Vec<_>>());
    arena.unplug(mib(9, 1)).unwrap();
    write(&space, mib(0, 5).iter().chain(mib(6, 3).iter()), 1);
    assert_eq!(space.stats().unwrap().resident, ByteSize::from_mib(8));
}

#[test]
fn an_untouched_terabyte_costs_next_to_nothing() {
    let (mut config, terabyte) = (config(), mib(HOTPLUG, 1 << 20));
    config.regions.truncate(2);
    config.regions[1].range = terabyte;
    let space = build(&config);
    space.arena(A).plug(terabyte).unwrap();
    write(&space, terabyte.iter().next_back(), 1);
    space.arena(A).unplug(terabyte).unwrap();
    assert_eq!(space.reclaim().unwrap(), ByteSize::PAGE);
    assert!(space.page_table_size() < ByteSize::new(256 << 10), "{}", space.page_table_size());
}

#[test]
fn dense_memory_folds_in_the_page_table() {
    let space = build(&config());
    let empty = space.page_table_size();
    write(&space, mib(0, 256).iter(), 1);
    eventually("the table folds", || space.page_table_size().saturating_sub(empty) == ByteSize::new(128 * 64));
}

#[test]
fn kernel_paging_reports_the_hosts_figures_and_refuses_protection() {
    let mut config = config();
    config.paging = Some(Paging::Kernel);
    let space = build(&config);
    write(&space, mib(0, 3).iter(), 1);
    let stats = space.stats().unwrap();
    assert_eq!((stats.resident, stats.faults, space.pager_threads()), (ByteSize::from_mib(3), 0, 0));
    let error = space.arena(A).protect(mib(0, 1)).unwrap_err();
    assert_eq!(error.to_string(), "write protection needs managed paging");
}

#[test]
fn a_small_allocation_takes_one_fault_and_is_reused_whoever_frees_it() {
    let space = build(&config());
    for stamp in 0..10 {
        let range = space.arena(A).alloc(ByteSize::from_pages(16)).unwrap();
        write(&space, range.iter(), stamp);
        space.arena(ArenaId(1)).unplug(range).unwrap();
    }
    assert_eq!(space.stats().unwrap().faults, 1);
}
