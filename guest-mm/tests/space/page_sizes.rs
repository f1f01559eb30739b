//! Transparent huge pages throughout, and what can be seen of hugetlb pages without a pool.

use guest_mm::{Error, PageSize};

use super::*;

fn with(page_size: PageSize, paging: Paging) -> Config {
    let mut config = config();
    config.regions.truncate(2);
    (config.page_size, config.paging) = (page_size, Some(paging));
    config
}

fn refusal(config: &Config) -> String {
    AddressSpace::new(config, drop).err().expect("it is refused").to_string()
}

/// Both paging modes, and managed paging that must copy. On a host without transparent huge pages
/// there is only the refusal to check.
fn transparent_spaces() -> impl Iterator<Item = Checked> {
    let mut configs = [Paging::Managed, Paging::Managed, Paging::Kernel].map(|it| with(PageSize::Transparent, it));
    configs[1].features.move_pages = false;
    configs.into_iter().filter_map(|config| {
        if Features::probe().huge_pages {
            return Some(build(&config));
        }
        assert!(refusal(&config).contains("no transparent huge pages"));
        // Past the harness, which would hide it.
        std::io::Write::write_all(&mut std::io::stderr(), b"SKIPPED: this host gives no huge pages\n").unwrap();
        None
    })
}

/// How much of the space is in huge pages, by the host's account.
fn huge_bytes(space: &AddressSpace) -> ByteSize {
    let (mut ours, mut kib) = (false, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        if let Some(start) = line.split_once('-').and_then(|(start, _)| usize::from_str_radix(start, 16).ok()) {
            ours = space.guest_address(start).is_some();
        } else if let Some(size) = line.strip_prefix("AnonHugePages:").filter(|_| ours) {
            kib += size.trim_end_matches("kB").trim().parse::<u64>().unwrap();
        }
    }
    ByteSize::new(kib << 10)
}

#[test]
fn any_first_touch_brings_a_transparent_huge_page() {
    for space in transparent_spaces() {
        space.arena(A).plug(mib(HOTPLUG, 2)).unwrap();
        let pages = [mib(9, 1), mib(101, 1), mib(HOTPLUG + 1, 1)].map(PageRange::first);
        space.arena(A).populate(page(pages[0])).unwrap();
        write(&space, pages, 1);
        eventually("the pages are huge", || huge_bytes(&space) == ByteSize::from_mib(6));
        assert_eq!(space.stats().unwrap().resident, ByteSize::from_mib(6));
        check(&space, pages, 1);
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn transparent_huge_pages_go_back_whole_or_are_split() {
    for space in transparent_spaces() {
        for block in [0, 8, 16] {
            write(&space, mib(block, 2).iter(), 1);
        }
        eventually("the pages are huge", || huge_bytes(&space) == ByteSize::from_mib(6));
        for request in Vec::from_iter(mib(0, 2).iter().chain(mib(8, 1).iter())).chunks(100) {
            space.arena(A).inflate(request);
        }
        assert_eq!(space.reclaim().unwrap(), ByteSize::from_mib(3));
        assert_eq!((space.host_resident().unwrap(), huge_bytes(&space)), (ByteSize::from_mib(3), ByteSize::BLOCK));
        check(&space, mib(9, 1).iter().chain(mib(16, 2).iter()), 1);
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn a_block_with_a_hole_gets_no_huge_page_until_it_is_whole_again() {
    for space in transparent_spaces() {
        let (arena, hole) = (space.arena(A), Vec::from_iter(mib(4, 1).iter().chain(mib(8, 1).iter())));
        arena.inflate(&hole);
        arena.inflate(&Vec::from_iter(mib(12, 2).iter()));
        space.reclaim().unwrap();
        arena.deflate(&hole[256..]);
        arena.deflate(&Vec::from_iter(mib(13, 1).iter()));
        write(&space, [5, 9, 13].into_iter().flat_map(|start| mib(start, 1).iter()), 1);
        eventually("the whole block is huge", || huge_bytes(&space) == ByteSize::BLOCK);
        assert_eq!(space.host_resident().unwrap(), ByteSize::from_mib(4));
    }
}

#[test]
fn i5_a_transparent_huge_page_never_covers_unplugged_memory() {
    for space in transparent_spaces() {
        let (arena, half) = (space.arena(A), mib(HOTPLUG, 1));
        if space.paging() == Paging::Managed {
            arena.plug(half).unwrap();
            write(&space, half.iter(), 1);
            assert_eq!(space.host_resident().unwrap(), half.size());
        } else {
            for result in [arena.plug(half), arena.unplug(mib(1, 3))] {
                assert!(result.unwrap_err().to_string().contains("whole 2 MiB blocks"));
            }
            let mut pooled = with(PageSize::Transparent, Paging::Kernel);
            pooled.regions = config().regions;
            assert!(refusal(&pooled).contains("needs managed paging"));
        }
    }
}

#[test]
fn what_a_page_size_cannot_honour_is_refused_at_the_start() {
    let mut bare = with(PageSize::Transparent, Paging::Managed);
    bare.features = Features::NONE;
    assert!(refusal(&bare).contains("no transparent huge pages"));

    let mut hugetlb = with(PageSize::Hugetlb, Paging::Managed);
    hugetlb.regions[0].range = mib(0, 255);
    assert!(refusal(&hugetlb).contains("need a multiple of 2 MiB"));
    hugetlb.regions = config().regions;
    assert!(refusal(&hugetlb).contains("a pool hands out 4 KiB pages"));
}

#[test]
fn hugetlb_memory_starts_only_if_the_host_has_a_page() {
    let figure = |name: &str| {
        let text = std::fs::read_to_string(format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{name}_hugepages"));
        Some(text.ok()?.trim().parse::<u64>().unwrap())
    };
    for paging in [Paging::Managed, Paging::Kernel] {
        let result = AddressSpace::new(&with(PageSize::Hugetlb, paging), drop).map(drop);
        match figure("free") {
            None => assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}"),
            free if free == figure("resv") && figure("nr_overcommit") == figure("surplus") => {
                assert!(result.unwrap_err().to_string().contains("raise vm.nr_hugepages"));
            }
            _ => result.unwrap(),
        }
    }
}
