//! The races behind the invariants, each forced into its worst order. In most, no pager or
//! reclaimer thread runs: the tests take those steps themselves.

use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{Scope, ScopedJoinHandle, scope, sleep};
use std::time::Duration;

use vm_memory::{Bytes, GuestMemory, Permissions};

use crate::addr::BlockId;
use crate::delegation::{MAX_BLOCKS, TENURE};
use crate::events::Event;
use crate::fault::{Pager, Step};
use crate::host::Advice;
use crate::mask::Mask;
use crate::reclaim::Batch;
use crate::{
    AddressSpace, Arena, ArenaId, ByteSize, Capture, Config, FaultScope, Gfn, Pace, PageRange, Paging, Region,
    RegionKind, Restore,
};

const PAGE: Gfn = Gfn(100);

fn config() -> Config {
    let ram = Region { range: PageRange::raw(0, 8192), kind: RegionKind::Ram };
    let mut config = Config::new(vec![ram], NonZeroUsize::MIN);
    (config.paging, config.fault_scope) = (Some(Paging::Managed), FaultScope::User);
    config.mechanisms.delegation = false;
    config
}

fn unthreaded() -> AddressSpace {
    AddressSpace::without_threads(&config(), Arc::new(|error| panic!("{error}"))).unwrap()
}

fn parts(space: &AddressSpace) -> (Arena<'_>, Pager<'_>) {
    (space.arena(ArenaId(0)), space.faults.pager(space.arenas.pager(0)))
}

fn in_core(space: &AddressSpace, page: Gfn) -> bool {
    space.backings.of(PAGE).in_core(page.block()).unwrap().has(page.offset())
}

/// Starts `work` and checks that it does not finish by itself. A slow machine can only make this
/// miss a fault, never invent one.
fn blocked<'s, T: Send + 's>(
    scope: &'s Scope<'s, '_>,
    work: impl FnOnce() -> T + Send + 's,
) -> ScopedJoinHandle<'s, T> {
    let thread = scope.spawn(work);
    sleep(Duration::from_millis(100));
    assert!(!thread.is_finished(), "it did not wait");
    thread
}

fn next_fault(space: &AddressSpace) -> Gfn {
    let mut first = None;
    for _ in 0..20_000 {
        space.backings.read_faults(0, |page, _| _ = first.get_or_insert(page)).unwrap();
        if let Some(page) = first {
            return page;
        }
        sleep(Duration::from_millis(1));
    }
    panic!("no fault arrived");
}

#[test]
fn i3_a_fill_claimed_before_a_discard_lands_before_it() {
    let give_backs: [fn(Arena<'_>); 3] = [
        |arena| assert_eq!(arena.inflate(&[PAGE]), 0),
        |arena| arena.unplug(PAGE.range()).unwrap(),
        |arena| assert_eq!(arena.discard(&[PAGE.range()]).unwrap(), 0),
    ];
    for give_back in give_backs {
        let space = unthreaded();
        let (arena, mut pager) = parts(&space);
        let Step::Fill(fill) = pager.claim(PAGE) else { panic!("no fill") };
        scope(|scope| {
            let _discard = blocked(scope, || {
                give_back(arena);
                space.reclaim.drain_all().unwrap();
            });
            pager.fill(fill).unwrap();
        });
        assert!(!in_core(&space, PAGE));
        assert_eq!(space.table.resident.sum(), 0);
    }
}

#[test]
fn i6_a_lone_fault_that_races_a_discard_is_parked_and_woken() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    let neighbour = Gfn(PAGE.0 + 1);
    pager.serve(PAGE, false).unwrap();
    arena.inflate(&[PAGE, neighbour]);
    // The neighbour was never resident, so it is claimed as a bridge and a touch faults.
    let batch = Batch::claim(&space.reclaim, &mut &[PAGE.block()][..], true);
    scope(|scope| {
        let toucher = scope.spawn(|| space.host_memory().read_obj::<u64>(neighbour.gpa().into()).unwrap());
        pager.serve(next_fault(&space), false).unwrap();
        assert_eq!(space.events.sum(Event::ParkedFault), 1);
        batch.discard().unwrap();
        pager.serve(next_fault(&space), false).unwrap();
        assert_eq!(toucher.join().unwrap(), 0);
    });
}

#[test]
fn i2_deflate_waits_for_a_running_discard_or_bridge() {
    for page in [PAGE, Gfn(PAGE.0 + 1)] {
        let space = unthreaded();
        let (arena, mut pager) = parts(&space);
        pager.serve(PAGE, false).unwrap();
        arena.inflate(&[PAGE, page]);
        let batch = Batch::claim(&space.reclaim, &mut &[PAGE.block()][..], true);
        scope(|scope| {
            let _deflate = blocked(scope, || arena.deflate(&[page]));
            batch.discard().unwrap();
        });
        assert_eq!(space.table.read(page.block()).0.discarding.count(), 0);
    }
}

#[test]
fn i2_plug_waits_for_a_bridge_over_blocks_that_were_never_touched() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    pager.serve(PAGE, false).unwrap();
    pager.serve(Gfn(PAGE.0 + 4 * 512), false).unwrap();
    arena.unplug(PageRange::raw(0, 5 * 512)).unwrap();
    let batch = Batch::claim(&space.reclaim, &mut &[BlockId(0), BlockId(4)][..], true);
    scope(|scope| {
        let _plug = blocked(scope, || arena.plug(BlockId(2).range()).unwrap());
        batch.discard().unwrap();
    });
    assert_eq!(space.events.sum(Event::Issued), 1);
}

#[test]
fn i2_memory_that_the_guest_owns_is_never_bridged() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    let (before, after) = (Gfn(PAGE.0 - 2), Gfn(PAGE.0 + 2));
    [before, after].into_iter().for_each(|page| pager.serve(page, false).unwrap());
    arena.inflate(&[before, after]);
    let batch = Batch::claim(&space.reclaim, &mut &[PAGE.block()][..], true);
    assert_eq!(space.table.read(PAGE.block()).0.discarding.count(), 2);
    batch.discard().unwrap();
}

#[test]
fn i5_a_fault_message_alone_does_no_harm() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    arena.unplug(PAGE.range()).unwrap();
    pager.serve(PAGE, false).unwrap();
    assert_eq!(space.last_refused(), Some(PAGE.gpa()));
    assert!(!in_core(&space, PAGE));

    arena.plug(PAGE.range()).unwrap();
    pager.serve(PAGE, false).unwrap();
    arena.protect(PAGE.range()).unwrap();
    pager.serve(PAGE, true).unwrap();
    assert_eq!(space.events.sum(Event::RefusedFault), 2);
    assert_eq!(arena.access().read_obj::<u64>(PAGE.gpa().into()).unwrap(), 0);

    arena.unprotect(PAGE.range()).unwrap();
    arena.access().write_obj(7u64, PAGE.gpa().into()).unwrap();
}

#[test]
fn a_stale_message_leaves_a_resident_page_as_it_is() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    pager.serve(PAGE, false).unwrap();
    arena.access().write_obj(7u64, PAGE.gpa().into()).unwrap();
    pager.serve(PAGE, false).unwrap();
    pager.serve(PAGE, true).unwrap();
    assert_eq!(arena.access().read_obj::<u64>(PAGE.gpa().into()).unwrap(), 7);
    assert_eq!(space.table.resident.sum(), 1);
}

#[test]
fn a_huge_fill_that_the_kernel_cuts_short_is_completed() {
    let space = unthreaded();
    let (arena, mut pager) = parts(&space);
    (0..512).for_each(|page| pager.serve(Gfn(page), false).unwrap());
    // A page that the table does not know of stops both MOVE and COPY half way.
    let stray = Gfn(512 + 200);
    space.backings.of(stray).fill_zeros(stray.range(), false).unwrap();
    arena.access().write_obj(7u64, stray.gpa().into()).unwrap();

    pager.serve(Gfn(512), false).unwrap();
    assert!(space.backings.of(PAGE).in_core(BlockId(1)).unwrap().is_full());
    assert_eq!(space.table.resident.sum(), 1024);
    assert_eq!(arena.access().read_obj::<u64>(stray.gpa().into()).unwrap(), 7);
}

#[test]
fn i6_a_fill_that_fails_names_its_cause_and_releases_its_claim() {
    let space = unthreaded();
    let (_, mut pager) = parts(&space);
    space.backings.zeros().protect(crate::host::Protection::None).unwrap();
    let error = pager.serve(PAGE, false).unwrap_err();
    space.backings.zeros().protect(crate::host::Protection::Read).unwrap();
    assert_eq!(error.to_string(), "cannot fill 0x64000..0x65000");
    pager.serve(PAGE, false).unwrap();
    assert!(in_core(&space, PAGE));
}

#[test]
fn i6_i7_a_delegation_that_fails_leaves_its_block_trapped_and_uncharged() {
    let mut config = config();
    config.mechanisms.delegation = true;
    let space = AddressSpace::without_threads(&config, Arc::new(|error| panic!("{error}"))).unwrap();
    let (_, mut pager) = parts(&space);
    space.backings.zeros().protect(crate::host::Protection::None).unwrap();
    assert_eq!(pager.serve(PAGE, false).unwrap_err().to_string(), "cannot fill 0x64000..0x65000");
    space.backings.zeros().protect(crate::host::Protection::Read).unwrap();
    let (pages, flags) = space.table.read(PAGE.block());
    assert_eq!((pages, flags.is_delegated, flags.protection_locked), (Default::default(), false, false));
    assert_eq!((space.budget.used(), space.stats().unwrap().recalls), (0, 1));
    pager.serve(PAGE, false).unwrap();
    assert!(in_core(&space, PAGE) && space.table.read(PAGE.block()).1.is_delegated);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i9_delegated_blocks_are_bounded_and_the_oldest_makes_way_in_time() {
    let mut config = config();
    (config.regions[0].range, config.mechanisms.delegation) = (PageRange::raw(0, 64 * 512), true);
    let space = AddressSpace::without_threads(&config, Arc::new(|error| panic!("{error}"))).unwrap();
    let (_, mut pager) = parts(&space);
    let is_delegated = |block| space.table.read(BlockId(block)).1.is_delegated;
    (0..40).for_each(|block| pager.serve(BlockId(block).page(100), false).unwrap());
    assert_eq!((0..40).filter(|&block| is_delegated(block)).count(), MAX_BLOCKS);
    sleep(TENURE);
    pager.serve(BlockId(50).page(100), false).unwrap();
    assert!(is_delegated(50) && !is_delegated(0));
    assert_eq!(space.stats().unwrap().delegated.pages(), MAX_BLOCKS as u64 * 512);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i4_a_live_copy_recalls_the_blocks_of_which_the_host_cannot_say_what_it_has() {
    let mut config = config();
    config.mechanisms.delegation = true;
    let space = AddressSpace::new(&config, |error| panic!("{error}")).unwrap();
    let write = |page: Gfn| space.host_memory().write_obj(7u64, page.gpa().into()).unwrap();
    write(PAGE);
    assert_eq!(space.stats().unwrap().delegated, ByteSize::BLOCK);
    space.backings.blind();
    let (capture, file) = (space.capture(Pace::Live).unwrap(), tempfile::tempfile().unwrap());
    file.set_len(capture.file_size().bytes()).unwrap();
    scope(|scope| {
        let _write = blocked(scope, || write(Gfn(PAGE.0 + 1)));
        assert_eq!(capture.write(&file, drop).unwrap().data.size(), ByteSize::PAGE);
    });
    write(Gfn(PAGE.0 + 512));
    assert_eq!(space.stats().unwrap().delegated, ByteSize::ZERO);
}

#[test]
fn i5_a_device_cannot_reach_an_allocation_whose_bars_are_still_there() {
    let mut config = config();
    config.regions[0].kind = RegionKind::Pool;
    let space = AddressSpace::without_threads(&config, Arc::new(|error| panic!("{error}"))).unwrap();
    let (arena, mut pager) = parts(&space);
    pager.serve(Gfn(0), false).unwrap();
    let set_claim = |mask| space.table.update(ArenaId(0), BlockId(0), |pages, _| pages.filling = mask);
    set_claim(Mask::ALL);
    let is_reached = || arena.access().check_range(Gfn(0).gpa().into(), 8, Permissions::Read);
    scope(|scope| {
        let alloc = blocked(scope, || arena.alloc(ByteSize::PAGE).unwrap());
        let was_reached = is_reached();
        set_claim(Mask::NONE);
        assert_eq!((was_reached, alloc.join().unwrap()), (false, Gfn(0).range()));
    });
    assert!(is_reached());
}

#[test]
fn i11_protection_does_not_change_while_a_span_runs() {
    let space = unthreaded();
    let (arena, _) = parts(&space);
    let set_span = |on| space.table.update(ArenaId(0), PAGE.block(), |_, flags| flags.protection_locked = on);
    set_span(true);
    scope(|scope| {
        let _protect = blocked(scope, || arena.protect(PAGE.range()).unwrap());
        set_span(false);
    });
    assert!(space.table.read(PAGE.block()).0.protected.has(PAGE.offset()));
}

#[test]
fn a_block_that_the_host_made_huge_is_split_for_a_small_discard() {
    let splits = || {
        let figures = std::fs::read_to_string("/proc/vmstat").unwrap();
        figures.lines().find_map(|line| line.strip_prefix("thp_split_page ")?.parse::<u64>().ok()).unwrap()
    };
    if !unthreaded().features().huge_frames() {
        // Past the harness, which would hide it.
        return std::io::stderr().write_all(b"SKIPPED: this host gives guests no huge pages\n").unwrap();
    }
    let round = |_| {
        let space = unthreaded();
        let (arena, mut pager) = parts(&space);
        let blocks = (0..16).map(BlockId);
        for block in blocks.clone() {
            // Starting in the middle keeps it from looking like a stream.
            let pages = block.range().iter().skip(1).chain([block.range().first()]);
            pages.for_each(|page| pager.serve(page, false).unwrap());
            // The host gives up while any of the pages is locked or on its way between lists.
            while let Err(error) = space.backings.of(PAGE).span(block.range()).advise(Advice::Collapse) {
                assert_eq!(error.raw_os_error(), Some(libc::EAGAIN), "{error}");
            }
        }
        // The count is the whole host's, so other work can only make this miss a fault.
        let before = splits();
        arena.inflate(&blocks.map(|block| block.range().first()).collect::<Vec<_>>());
        space.reclaim.drain_all().unwrap();
        assert_eq!([Event::HugeFrame, Event::Split].map(|event| space.events.sum(event)), [0, 16]);
        splits() - before
    };
    // Every round must ask for all 16. Linux ignores the advice, with no error, for a page that one of its own threads
    // holds just then, such as DAMON's, and leaves that one to its deferred split. So only its answer may vary.
    let answers = Vec::from_iter((0..5).map(round));
    assert!(answers.iter().any(|&split| split >= 16), "the host split {answers:?}");
}

/// A host that is short of memory unmaps shared pages, which no write protection outlives by itself.
#[test]
fn i4_a_shared_page_that_the_host_has_unmapped_comes_back_with_its_data_and_protected() {
    let image = File::from(rustix::fs::memfd_create("image", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    let mut config = config();
    let parent = AddressSpace::new(&config, |error| panic!("{error}")).unwrap();
    parent.host_memory().write_obj(7u64, PAGE.gpa().into()).unwrap();
    let save = |capture: Capture<'_>, file: &File| {
        file.set_len(capture.file_size().bytes()).unwrap();
        capture.write(file, drop).unwrap()
    };
    let manifest = Arc::new(save(parent.capture(Pace::Paused).unwrap(), &image));
    config.restore = Some(Restore::new(manifest.clone(), Some(image.try_clone().unwrap().into())));
    config.paging = Some(Paging::SharedImage);

    let clone = AddressSpace::new(&config, |error| panic!("{error}")).unwrap();
    let read = || clone.host_memory().read_obj::<u64>(PAGE.gpa().into()).unwrap();
    assert_eq!(read(), 7);
    let capture = clone.capture(Pace::Live).unwrap();
    clone.backings.of(PAGE).span(PAGE.range()).advise(Advice::DontNeed).unwrap();
    assert_eq!(read(), 7);
    scope(|scope| {
        let _write = blocked(scope, || clone.host_memory().write_obj(8u64, PAGE.gpa().into()).unwrap());
        assert_eq!(
            save(capture, &File::from(rustix::fs::memfd_create("next", rustix::fs::MemfdFlags::CLOEXEC).unwrap())),
            *manifest
        );
    });
    assert_eq!(read(), 8);
}

/// Its discard waits for the copy, so a copy that waited for that discard would never end.
#[test]
fn i6_a_live_copy_gets_an_unplugged_page_that_the_host_has_dropped() {
    let space = AddressSpace::new(&config(), |error| panic!("{error}")).unwrap();
    space.host_memory().write_obj(0u64, PAGE.gpa().into()).unwrap();
    let capture = space.capture(Pace::Live).unwrap();
    space.backings.of(PAGE).span(PAGE.range()).advise(Advice::DontNeed).unwrap();
    space.arena(ArenaId(0)).unplug(PAGE.range()).unwrap();
    let mut pager = space.faults.pager(space.arenas.pager(0));
    let Step::Fill(fill) = pager.claim(PAGE) else { panic!("the copy would fault on it for ever") };
    pager.fill(fill).unwrap();
    assert!(in_core(&space, PAGE));
    drop(capture);
    assert_eq!(space.audit().unwrap(), None);
}
