//! Limits and hibernation on memory that starts as an image's or a file's.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::Pace;

use super::cold::{attach_store, check_noise, with_store, write_noise};
use super::snapshots::{Saved, save, write_out};
use super::*;

pub fn parent() -> Saved {
    let space = build(&config());
    write_noise(&space, mib(0, 64).iter(), 1);
    save(&space)
}

/// By the host's count.
pub fn own_pages(space: &AddressSpace) -> u64 {
    use std::os::unix::fs::FileExt;
    let (start, mut entries) = (space.mapped_regions()[0].address, vec![[0; 8]; 65_536]);
    let pagemap = std::fs::File::open("/proc/self/pagemap").unwrap();
    pagemap.read_exact_at(entries.as_flattened_mut(), start / 4096 * 8).unwrap();
    entries.into_iter().filter(|entry| u64::from_ne_bytes(*entry) >> 61 == 0b100).count() as u64
}

/// Returns how many pages that has freed. `meanwhile` comes after the search.
pub fn share_again(space: &AddressSpace, meanwhile: impl FnOnce()) -> u64 {
    let found = Vec::from_iter(space.needless_copies().map(Result::unwrap));
    meanwhile();
    found.into_iter().map(|pages| space.share_again(pages).unwrap().pages()).sum()
}

#[test]
fn i1_copies_that_hold_the_images_bytes_are_shared_again_and_no_others() {
    let saved = parent();
    for paging in [Paging::File, Paging::SharedImage] {
        let space = saved.restore(paging);
        let last_byte = || vm_memory::GuestAddress(mib(2, 1).start().get() + 4095);
        write_noise(&space, mib(0, 8).iter(), 1);
        write_noise(&space, mib(0, 1).iter(), 2);
        let flipped = !space.host_memory().read_obj::<u8>(last_byte()).unwrap();
        space.host_memory().write_obj(flipped, last_byte()).unwrap();
        assert_eq!(own_pages(&space), 8 * 256);
        assert_eq!(share_again(&space, || write_noise(&space, mib(1, 1).iter(), 3)), 6 * 256 - 1);
        assert_eq!((own_pages(&space), share_again(&space, || ())), (2 * 256 + 1, 0));

        let check = |space: &AddressSpace| {
            check_noise(space, mib(0, 1).iter(), 2);
            check_noise(space, mib(1, 1).iter(), 3);
            assert_eq!(space.host_memory().read_obj::<u8>(last_byte()).unwrap(), flipped);
            check_noise(space, mib(2, 62).iter().skip(1), 1);
        };
        check(&save(&space).restore(Paging::Managed));
        check(&space);
        assert_eq!(space.stats().unwrap().shared.pages(), 62 * 256 - 1);
        write_noise(&space, mib(4, 1).iter(), 4);
        check_noise(&saved.restore(paging), mib(4, 1).iter(), 1);
        check_noise(&space, mib(4, 1).iter(), 4);
    }
}

#[test]
fn i4_i7_i11_a_copy_stays_while_it_is_protected_given_back_evicted_or_awaited_by_a_live_copy() {
    let space = parent().restore(Paging::SharedImage);
    attach_store(&space);
    write_noise(&space, mib(0, 8).iter(), 1);
    let mut capture = None;
    assert_eq!(share_again(&space, || capture = Some(space.capture(Pace::Live).unwrap())), 0);
    check_noise(&write_out(capture.unwrap()).restore(Paging::File), mib(0, 64).iter(), 1);
    let disturb = || {
        space.arena(A).protect(mib(0, 1)).unwrap();
        space.arena(A).inflate(&Vec::from_iter(mib(1, 1).iter()));
    };
    assert_eq!(share_again(&space, disturb), 6 * 256);
    space.arena(A).unprotect(mib(0, 1)).unwrap();
    space.reclaim().unwrap();

    // What has been shared again is not the limit's to evict.
    assert_eq!(share_again(&space, || _ = space.evict_all(drop).unwrap()), 0);
    assert_eq!(space.stats().unwrap().cold.mib(), 1);
    check_noise(&space, mib(0, 1).iter().chain(mib(2, 62).iter()), 1);
}

#[test]
fn i9_a_search_for_copies_and_a_departure_bear_a_takeover_beside_them() {
    let saved = parent();
    for _ in 0..200 {
        let (space, searches) = (saved.restore(Paging::File), AtomicUsize::new(0));
        write_noise(&space, mib(0, 4).iter(), 1);
        scope(|scope| {
            scope.spawn(|| {
                while space.needless_copies().map(Result::unwrap).count() > 0 {
                    searches.fetch_add(1, SeqCst);
                }
            });
            eventually("the search runs", || searches.load(SeqCst) > 0);
            let recall = space.trap_all_faults().unwrap();
            let departure = scope.spawn(|| space.occupied().unwrap().size().mib());
            std::thread::sleep(Duration::from_millis(2));
            drop(recall);
            assert_eq!(departure.join().unwrap(), 64);
        });
        check_noise(&space, mib(0, 4).iter(), 1);
    }
}

#[test]
fn i7_a_clone_takes_a_limit_at_any_time_and_goes_on_sharing() {
    let (saved, limit) = (parent(), ByteSize::from_mib(8));
    for is_late in [false, true] {
        let space = saved.restore(Paging::SharedImage);
        if is_late {
            check_noise(&space, mib(0, 64).iter(), 1);
            write_noise(&space, mib(0, 4).iter(), 2);
        }
        attach_store(&space);
        space.set_limit(Some(limit)).unwrap();
        eventually("it is down to the limit", || space.stats().unwrap().bound == Some(limit));
        write_noise(&space, mib(0, 4).iter(), 2);
        check_noise(&space, mib(4, 60).iter(), 1);
        let stats = space.stats().unwrap();
        assert_eq!((stats.shared.mib(), stats.private().mib(), stats.evicted.mib()), (60, 4, 0), "{stats:?}");

        for part in (4..64).map(|start| mib(start, 1)) {
            write_noise(&space, part.iter().step_by(2), 3);
            assert!(own_pages(&space) <= limit.pages());
        }
        check_noise(&space, mib(0, 4).iter(), 2);
        check_noise(&space, mib(4, 60).iter().step_by(2), 3);
        check_noise(&space, mib(4, 60).iter().skip(1).step_by(2), 1);
        space.evict_all(drop).unwrap();
        let stats = space.stats().unwrap();
        assert_eq!((stats.shared.mib(), stats.cold.mib(), own_pages(&space)), (30, 34, 0), "{stats:?}");
        assert_eq!(space.audit().unwrap(), None);
    }
}

#[test]
fn i1_i4_i7_no_write_of_a_clones_is_lost_to_evictions_copies_and_drains_beside_it() {
    let (space, done) = (parent().restore(Paging::SharedImage), AtomicBool::new(false));
    attach_store(&space);
    let (space, pages) = (&space, |thread: usize| mib(0, 16).iter().skip(thread).step_by(4));
    scope(|scope| {
        scope.spawn(|| {
            for limit in [2, 200, 4, 0].into_iter().cycle().take_while(|_| !done.load(SeqCst)) {
                space.set_limit((limit > 0).then(|| ByteSize::from_mib(limit))).unwrap();
                check_noise(&write_out(space.capture(Pace::Live).unwrap()).restore(Paging::File), pages(3), 1);
                space.arena(A).protect(mib(15, 1)).and_then(|()| space.arena(A).unprotect(mib(15, 1))).unwrap();
                space.evict_all(drop).unwrap();
                space.wake();
            }
        });
        scope.spawn(|| {
            for part in (16..64).cycle().map(|start| mib(start, 1)).take_while(|_| !done.load(SeqCst)) {
                part.iter().for_each(|page| _ = read(space, page));
                space.arena(ArenaId(1)).discard(&Vec::from_iter(part.iter().step_by(3).map(page))).unwrap();
            }
        });
        let write = |thread| {
            scope.spawn(move || {
                let pages = || pages(thread).filter(|page| !mib(15, 1).contains(*page));
                for stamp in 1..12 {
                    check_noise(space, pages(), stamp);
                    write_noise(space, pages(), stamp + 1);
                }
            })
        };
        let results = Vec::from_iter([0, 1, 2].map(write).map(|writer| writer.join()));
        done.store(true, SeqCst);
        results.into_iter().for_each(Result::unwrap);
    });
    space.evict_all(drop).unwrap();
    check_noise(space, pages(3), 1);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i1_i5_a_mapped_restore_becomes_managed_with_all_that_it_has_written() {
    let space = parent().restore(Paging::File);
    let arena = space.arena(A);
    write_noise(&space, mib(0, 8).iter().step_by(2), 2);
    arena.plug(mib(HOTPLUG, 3)).unwrap();
    // The mapping lets it write to what is unplugged.
    write_noise(&space, mib(HOTPLUG, 6).iter(), 3);
    arena.discard(&[mib(10, 2)]).unwrap();
    arena.inflate(&Vec::from_iter(mib(12, 3).iter()));
    assert!(space.has_untrapped_faults() && space.attach_cold_store(tempfile::tempfile().unwrap(), drop).is_err());

    let recall = space.trap_all_faults().unwrap();
    scope(|scope| {
        scope.spawn(|| check_noise(&space, mib(HOTPLUG, 3).iter(), 3));
        drop(recall);
    });
    assert_eq!((space.paging(), space.stats().unwrap().resident.mib()), (Paging::Managed, 7));
    assert_eq!(space.audit().unwrap(), None);
    attach_store(&space);
    assert_eq!(space.evict_all(drop).unwrap().mib(), 7);
    space.set_limit(Some(ByteSize::from_mib(16))).unwrap();
    check_noise(&space, mib(0, 8).iter().step_by(2), 2);
    check_noise(&space, mib(0, 8).iter().skip(1).step_by(2).chain(mib(8, 4).iter()).chain(mib(15, 49).iter()), 1);
    check_noise(&save(&space).restore(Paging::File), mib(HOTPLUG, 3).iter(), 3);
    assert!(space.host_resident().unwrap().mib() < 16);
}

#[test]
fn a_wake_brings_back_what_was_used_last_and_forgets_what_no_longer_is() {
    let (space, used) = (with_store(&config()), || mib(0, 128).iter().step_by(16));
    let sleep_and_wake = || {
        space.evict_all(drop).unwrap();
        assert!(space.is_hibernating());
        space.wake();
        eventually("all is back", || space.stats().unwrap().waking == ByteSize::ZERO);
        space.stats().unwrap().resident.pages()
    };
    write_noise(&space, mib(0, 128).iter(), 1);
    assert_eq!(sleep_and_wake(), ByteSize::from_mib(64).pages());
    for _ in 0..33 {
        check_noise(&space, used().skip(1).step_by(2), 1);
        sleep_and_wake();
    }
    // One block in 32 is on trial.
    assert_eq!(space.stats().unwrap().resident.pages(), 1024 - 32);
    assert_eq!(space.audit().unwrap(), None);
}

#[test]
fn i7_a_wake_waits_for_a_higher_limit_and_says_so() {
    let (space, (tell, told)) = (with_store(&config()), std::sync::mpsc::channel());
    write_noise(&space, mib(0, 32).iter(), 1);
    space.evict_all(drop).and_then(|_| space.set_limit(Some(ByteSize::from_mib(8)))).unwrap();
    space.on_shortage(move || _ = tell.send(()));
    space.wake();
    told.recv().unwrap();
    let stats = space.stats().unwrap();
    assert!(stats.resident.mib() <= 6 && stats.resident.mib() + stats.waking.mib() <= 32, "{stats:?}");
    assert_eq!(stats.evicted.mib(), 32);
}

#[test]
fn input_ends_a_hibernation_that_is_under_way() {
    let space = with_store(&config());
    write_noise(&space, mib(0, 128).iter(), 1);
    assert!(space.evict_all(|_| space.wake()).unwrap().mib() < 128 && !space.is_hibernating());
    check_noise(&space, mib(0, 128).iter(), 1);
}

#[test]
fn cold_pages_leave_ahead_of_need_and_a_hot_set_comes_back() {
    let space = with_store(&config());
    write_noise(&space, mib(0, 32).iter(), 1);
    space.evict_ahead(true).unwrap();
    eventually("most cold pages have left", || {
        check_noise(&space, mib(0, 1).iter().step_by(64), 1);
        space.stats().unwrap().cold.mib() >= 8
    });
    space.evict_ahead(false).unwrap();
    check_noise(&space, mib(0, 32).iter(), 1);
    assert!(space.stats().unwrap().stalled_for > Duration::ZERO);
}
