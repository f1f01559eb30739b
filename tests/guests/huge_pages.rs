//! `huge_pages`, judged by the host's own counts. A hugetlb pool needs root, so the address space's
//! tests that need one are here too.

use std::fs;
use std::num::NonZeroUsize;
use std::sync::mpsc;

use bellows_tests::{GREETING, Process, eventually, kernel_of};
use guest_mm::{
    AddressSpace, ArenaId, ByteSize, Config, Error, Gpa, PageRange, PageSize, Paging, Region, RegionKind, Source,
};
use serde_json::{Value, json};
use vm_memory::{Bytes, GuestMemoryBackend};

use crate::lab::{Cgroup, Guest, MIB, bellows, boot_source, busybox, config, scratch, with_balloon};
use crate::saved::{Saved, pager};

crate::tests![
    i1_a_hugetlb_page_goes_back_only_when_all_of_it_is_given_back[Userfaultfd],
    i2_taking_back_part_of_a_hugetlb_page_keeps_all_of_it[Userfaultfd],
    i5_hugetlb_memory_is_unplugged_whole_and_then_barred[Userfaultfd],
    i6_an_empty_pool_fails_every_access_until_it_has_pages_again[Userfaultfd],
    a_pool_that_cannot_hold_the_kernel_is_named_at_the_start[Userfaultfd],
    i6_the_pager_stops_a_monitor_for_which_the_pool_has_no_page[Userfaultfd],
    a_guest_gives_hugetlb_pages_back_and_stops_when_the_pool_is_dry[Userfaultfd],
    a_balloon_frees_hugetlb_pages_and_a_dry_pool_stops_the_vm_under_kernel_paging,
    i6_a_cgroups_limit_on_hugetlb_pages_stops_the_vm_with_the_cause[Userfaultfd, Linux(6, 7)],
    a_guest_runs_on_transparent_huge_pages_and_gives_them_back[Userfaultfd],
    a_guest_runs_on_transparent_huge_pages_under_kernel_paging,
];

const A: ArenaId = ArenaId(0);
/// Where the hotplug region starts, in MiB.
const HOTPLUG: u64 = 4096;
/// Open the serial port, and wait for a byte.
const AWAIT_INPUT: &[u8] = b"\xb2\xf9\xb0\x01\xee\xb2\xfc\xb0\x02\xee\xb2\xfd\xec\xa8\x01\x74\xf9";
/// mov eax, 4 MiB; and for ever: mov [rax], al; add eax, 2 MiB.
const TOUCH_EVERY_BLOCK: &[u8] = &[0xb8, 0, 0, 0x40, 0, 0x88, 0, 0x05, 0, 0, 0x20, 0, 0xeb, 0xf7];

fn host_figure(name: &str) -> u64 {
    let figures = fs::read_to_string("/proc/meminfo").unwrap();
    let figure = figures.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    figure.trim_end_matches("kB").trim().parse().unwrap()
}

/// The emulated host's hugetlb pool, which is emptied again after the test.
struct Pool;

impl Pool {
    fn of(pages: u64) -> Self {
        let pool = Self;
        pool.resize(pages);
        assert_eq!(host_figure("HugePages_Free"), pages);
        pool
    }

    /// Pages in use stay so, and leave the pool when they are freed.
    fn resize(&self, pages: u64) {
        fs::write("/proc/sys/vm/nr_hugepages", pages.to_string()).unwrap();
    }

    fn taken(&self) -> u64 {
        host_figure("HugePages_Total") - host_figure("HugePages_Free")
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.resize(0);
    }
}

fn mib(start: u64, size: u64) -> PageRange {
    PageRange::new(Gpa::new(start * MIB), ByteSize::from_mib(size)).unwrap()
}

/// Runs `test` in both paging modes, on a pool of eight pages. It is given the failures that are
/// reported, and must take them all. Nothing drains unless it asks.
fn in_both_modes(test: impl Fn(&AddressSpace, &Pool, &mpsc::Receiver<Error>)) {
    for paging in [Paging::Managed, Paging::Kernel] {
        let regions = vec![
            Region { range: mib(0, 64), kind: RegionKind::Ram },
            Region { range: mib(HOTPLUG, 4), kind: RegionKind::Hotplug { slot: ByteSize::BLOCK } },
        ];
        let mut config = Config::new(regions, NonZeroUsize::MIN);
        (config.page_size, config.paging, config.pager_threads) =
            (PageSize::Hugetlb, Some(paging), NonZeroUsize::new(2));
        config.drain_age = std::time::Duration::from_secs(3600);
        let (pool, (failed, failures)) = (Pool::of(8), mpsc::channel());
        let space = AddressSpace::new(&config, move |error| _ = failed.send(error)).unwrap();
        test(&space, &pool, &failures);
        assert_eq!(space.audit().unwrap(), None, "{paging:?}");
        assert_eq!(space.stats().unwrap().resident.bytes(), pool.taken() * 2 * MIB, "{paging:?}");
        assert!(failures.try_recv().is_err(), "{paging:?}");
    }
}

/// Stamps each page as a vCPU would: with no check and no guard.
fn write(space: &AddressSpace, range: PageRange) {
    range.iter().for_each(|page| space.host_memory().write_obj(!page.get(), page.gpa().into()).unwrap());
}

fn holds(space: &AddressSpace, range: PageRange) -> bool {
    range.iter().all(|page| space.host_memory().read_obj::<u64>(page.gpa().into()).unwrap() == !page.get())
}

/// Whether the page can be written, which the kernel finds out without a signal.
fn is_touchable(space: &AddressSpace, at: Gpa) -> bool {
    let mut zeros = fs::File::open("/dev/zero").unwrap();
    assert!(space.host_memory().address_in_range(at.into()));
    space.host_memory().read_exact_volatile_from(at.into(), &mut zeros, 8).is_ok()
}

fn i1_a_hugetlb_page_goes_back_only_when_all_of_it_is_given_back() {
    in_both_modes(|space, pool, _| {
        let arena = space.arena(A);
        write(space, mib(0, 8));
        assert_eq!((pool.taken(), host_figure("HugePages_Rsvd")), (4, 0));
        arena.inflate(&Vec::from_iter(mib(0, 1).iter()));
        arena.discard(&[mib(2, 1)]).unwrap();
        arena.discard(&[mib(3, 1)]).unwrap();
        let stats = space.stats().unwrap();
        assert_eq!((stats.ballooned.mib(), stats.pending, stats.freed), (1, ByteSize::ZERO, ByteSize::ZERO));
        assert_eq!((space.reclaim().unwrap(), pool.taken()), (ByteSize::ZERO, 4));
        assert!(holds(space, mib(0, 8)));

        Vec::from_iter(mib(1, 1).iter()).chunks(50).rev().for_each(|request| _ = arena.inflate(request));
        assert_eq!(space.stats().unwrap().pending, ByteSize::BLOCK);
        assert_eq!((space.reclaim().unwrap(), pool.taken()), (ByteSize::BLOCK, 3));
        arena.discard(&[mib(5, 2), mib(3, 2)]).unwrap();
        assert_eq!((space.stats().unwrap().freed.mib(), pool.taken()), (4, 2));
        assert!(holds(space, mib(2, 2)) && holds(space, mib(6, 2)));
    });
}

fn i2_taking_back_part_of_a_hugetlb_page_keeps_all_of_it() {
    in_both_modes(|space, pool, _| {
        let (arena, pages) = (space.arena(A), Vec::from_iter(mib(2, 2).iter()));
        write(space, mib(2, 2));
        arena.inflate(&pages);
        arena.deflate(&pages[7..8]);
        assert_eq!((space.stats().unwrap().pending, space.reclaim().unwrap()), (ByteSize::ZERO, ByteSize::ZERO));
        assert!(holds(space, mib(2, 2)));
        arena.inflate(&pages[7..8]);
        assert_eq!((space.reclaim().unwrap(), pool.taken()), (ByteSize::BLOCK, 0));

        arena.deflate(&pages[256..]);
        write(space, mib(3, 1));
        assert_eq!((space.reclaim().unwrap(), pool.taken()), (ByteSize::ZERO, 1));
        assert!(holds(space, mib(3, 1)));
    });
}

fn i5_hugetlb_memory_is_unplugged_whole_and_then_barred() {
    struct Blank;
    impl Source for Blank {
        fn read(&self, _: Gpa, _: &mut [u8]) -> std::io::Result<()> {
            Ok(())
        }
    }
    in_both_modes(|space, pool, _| {
        let (arena, block, half) = (space.arena(A), mib(HOTPLUG, 2), mib(HOTPLUG + 1, 1));
        let from_source = arena.plug_from(block, &arena.add_source(Blank));
        for refused in [arena.plug(half), arena.unplug(mib(1, 1)), arena.protect(mib(0, 2)), from_source] {
            assert!(matches!(refused, Err(Error::Unsupported(_))), "{refused:?}");
        }
        for _ in 0..2 {
            arena.plug(block).unwrap();
            write(space, block);
            arena.unplug(block).unwrap();
            assert_eq!((space.reclaim().unwrap(), pool.taken()), (ByteSize::BLOCK, 0));
            assert!(!is_touchable(space, half.start()));
        }
    });
}

fn i6_an_empty_pool_fails_every_access_until_it_has_pages_again() {
    in_both_modes(|space, pool, failures| {
        let (arena, late) = (space.arena(A), mib(41, 1));
        write(space, mib(0, 16));
        assert!(matches!(space.check_hugetlb_pool(), Err(Error::NoHugePages)));
        assert!(matches!(arena.populate(late), Err(Error::NoHugePages)));
        assert!(arena.access().write_obj(1u8, late.start().into()).is_err());
        assert!(matches!(failures.try_recv(), Ok(Error::NoHugePages)));
        assert!(!is_touchable(space, late.start()));
        let reported = failures.try_iter().filter(|error| matches!(error, Error::NoHugePages)).count();
        assert_eq!(reported > 0, space.paging() == Paging::Managed);
        assert_eq!(space.stats().unwrap().resident.mib(), 16);
        assert!(holds(space, mib(0, 16)));

        pool.resize(9);
        arena.access().write_obj(1u8, late.start().into()).unwrap();
        write(space, late);
        assert!(holds(space, mib(0, 16)));
    });
}

fn machine(huge_pages: &str, paging: &str) -> Value {
    let mut config = with_balloon(config(1, 192));
    config["boot-source"] = boot_source("init_on_alloc=0");
    config["machine-config"]["huge_pages"] = huge_pages.into();
    config["memory"]["paging"] = paging.into();
    config
}

#[track_caller]
fn assert_ends_for_want_of_pages(mut monitor: Process) {
    monitor.expect_message("raise vm.nr_hugepages");
    assert_eq!(monitor.wait().code(), Some(1));
}

fn a_pool_that_cannot_hold_the_kernel_is_named_at_the_start() {
    for (pages, paging) in [(0, "managed"), (4, "managed"), (4, "kernel")] {
        let (_pool, folder) = (Pool::of(pages), scratch());
        fs::write(folder.path().join("config"), machine("2M", paging).to_string()).unwrap();
        assert_ends_for_want_of_pages(Process::spawn(bellows(&folder, "--no-api --config-file config")));
    }
}

fn i6_the_pager_stops_a_monitor_for_which_the_pool_has_no_page() {
    let (pool, folder) = (Pool::of(40), scratch());
    let (kernel, saved) = (folder.path().join("kernel"), Saved::at(&folder, "saved"));
    fs::write(&kernel, kernel_of(&[AWAIT_INPUT, TOUCH_EVERY_BLOCK].concat())).unwrap();
    let mut first = Guest::unstarted(|command| command);
    first.api.send("PUT /boot-source", json!({ "kernel_image_path": kernel }));
    first.api.send("PUT /machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 64, "huge_pages": "2M" }));
    first.api.send("PUT /actions", json!({ "action_type": "InstanceStart" }));
    first.console.expect(GREETING);
    first.api.send("PUT /snapshot/create", saved.create(json!({ "pause": true })));
    drop(first);
    eventually("the host has every page back", || pool.taken() == 0);

    let (mut pager, mut second) = (pager(&folder, &saved, ""), Guest::unstarted(|command| command));
    second.api.send("PUT /snapshot/load", saved.through_handler(&folder, json!({})));
    pool.resize(0);
    second.console.send("x");
    pager.expect_message("cannot fill the monitor's page");
    assert!(!second.console.wait().success());
}

fn run_dry(mut guest: Guest, pool: &Pool) {
    pool.resize(0);
    guest.console.send("pattern fill /tmp/more 80\n");
    assert_ends_for_want_of_pages(guest.console);
    eventually("the host has every page back", || pool.taken() == 0);
}

fn a_guest_gives_hugetlb_pages_back_and_stops_when_the_pool_is_dry() {
    let (pool, mut config) = (Pool::of(160), machine("2M", "managed"));
    config["balloon"]["free_page_reporting"] = true.into();
    config["memory-hotplug"] = json!({ "total_size_mib": 128 });
    let mut guest = Guest::boot(&config);
    guest.shell("pattern fill /tmp/kept 8");
    guest.ask_hotplug(128);
    guest.reach_target();
    guest.shell("pattern fill /tmp/scratch 48");
    let before = pool.taken();
    guest.shell("rm /tmp/scratch");
    guest.ask_hotplug(0);
    guest.settle();
    assert!(pool.taken() + 16 <= before, "{} of {before} pages are still taken", pool.taken());

    guest.shell("pattern fill /tmp/scratch 48");
    let before = pool.taken();
    guest.shell("rm /tmp/scratch");
    eventually("free pages are reported", || pool.taken() + 8 <= before);
    // The guest needs 80 of its 192 MiB. What it keeps may be spread over a quarter more pages than it fills.
    guest.ask_balloon(96);
    guest.settle();
    assert!(pool.taken() <= 48 + 12, "{} pages are still taken", pool.taken());
    eventually("the figures agree", || guest.api.figure("resident_bytes") == pool.taken() * 2 * MIB);
    guest.ask_balloon(0);
    guest.settle();
    guest.shell("pattern check /tmp/kept 8");
    run_dry(guest, &pool);
}

fn a_balloon_frees_hugetlb_pages_and_a_dry_pool_stops_the_vm_under_kernel_paging() {
    let pool = Pool::of(96);
    let mut guest = Guest::boot(&machine("2M", "kernel"));
    guest.shell("pattern fill /tmp/kept 8 && pattern fill /tmp/scratch 64 && rm /tmp/scratch");
    let before = pool.taken();
    guest.ask_balloon(96);
    guest.settle();
    assert!(pool.taken() + 16 <= before, "{} of {before} pages are still taken", pool.taken());
    guest.ask_balloon(0);
    guest.settle();
    guest.shell("pattern check /tmp/kept 8");
    eventually("the figures agree", || guest.api.figure("resident_bytes") == pool.taken() * 2 * MIB);
    run_dry(guest, &pool);
}

/// With interrupts on, KVM leaves a fault to a worker, and never tells of its failure. Only the memory controller
/// charges that worker's pages to the guest.
fn i6_a_cgroups_limit_on_hugetlb_pages_stops_the_vm_with_the_cause() {
    const STI: u8 = 0xfb;
    const NOP: u8 = 0x90;
    // It has more than all of the guest.
    let (pool, folder) = (Pool::of(40), scratch());
    busybox("mount -o remount,memory_hugetlb_accounting /sys/fs/cgroup");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+hugetlb").unwrap();
    for (paging, controller, interrupts) in
        [("kernel", "memory", STI), ("kernel", "hugetlb.2MB", NOP), ("managed", "hugetlb.2MB", STI)]
    {
        let config = json!({
            "boot-source": { "kernel_image_path": "kernel" },
            "machine-config": { "vcpu_count": 1, "mem_size_mib": 64, "huge_pages": "2M" },
            "memory": { "paging": paging },
        });
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let code = [AWAIT_INPUT, &[interrupts], TOUCH_EVERY_BLOCK].concat();
        fs::write(folder.path().join("kernel"), kernel_of(&code)).unwrap();
        let (cgroup, limit) = (Cgroup::new(&format!("{paging}-{controller}")), format!("{controller}.max"));
        let mut monitor =
            Process::spawn(cgroup.holding(bellows(&folder, "--no-api --log-path /dev/stderr --config-file config")));
        monitor.expect(GREETING);
        // That leaves the monitor room for everything but another huge page.
        let most = cgroup.figure(&format!("{controller}.current")) + 3 * MIB / 2;
        fs::write(cgroup.0.join(&limit), most.to_string()).unwrap();
        monitor.send("x");
        monitor.expect_message(&limit);
        assert_eq!(monitor.wait().code(), Some(1));
        eventually("the host has every page back", || pool.taken() == 0);
    }
}

fn run_on_transparent_huge_pages(paging: &str) {
    let huge_bytes = || host_figure("AnonHugePages") << 10;
    let mut guest = Guest::boot(&machine("Transparent", paging));
    guest.shell("pattern fill /tmp/kept 8 && pattern fill /tmp/scratch 64 && rm /tmp/scratch");
    let (resident, before) = (guest.api.figure("resident_bytes"), huge_bytes());
    println!("emulated: {} of {} MiB are in huge pages", before / MIB, resident / MIB);
    assert!(before >= resident / 16 * 15, "{} of {} MiB are in huge pages", before / MIB, resident / MIB);
    guest.ask_balloon(96);
    guest.settle();
    assert!(huge_bytes() + 32 * MIB <= before, "{} of {} MiB are left", huge_bytes() / MIB, before / MIB);
    guest.shell("pattern check /tmp/kept 8");
}

fn a_guest_runs_on_transparent_huge_pages_and_gives_them_back() {
    run_on_transparent_huge_pages("managed");
}

fn a_guest_runs_on_transparent_huge_pages_under_kernel_paging() {
    run_on_transparent_huge_pages("kernel");
}
