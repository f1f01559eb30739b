//! Blocks of managed memory that are lent to the host's cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use guest_mm::{Error, Pace, WorkingSet};

use super::snapshots::{Saved, empty_file, save, write_out};
use super::*;

/// It crosses the end of a stripe.
fn dense() -> PageRange {
    mib(16, 32)
}

/// The working set has two pages of it.
fn sparse() -> PageRange {
    mib(64, 2)
}

/// All of its pages are in the working set, and one is a hole of the file.
fn holed() -> PageRange {
    mib(80, 2)
}

fn all() -> impl Iterator<Item = Gfn> {
    [dense(), sparse(), mib(HOTPLUG, 2)].into_iter().flat_map(PageRange::iter).chain(holed().iter().skip(1))
}

fn recorded() -> (Saved, File) {
    let space = build(&config());
    space.arena(A).plug(mib(HOTPLUG, 2)).unwrap();
    write(&space, all(), 1);
    let (saved, set) = (save(&space), tempfile::tempfile().unwrap());
    let mut config = saved.config(Paging::Managed);
    config.restore.as_mut().unwrap().record = true;
    let space = build(&config);
    // The last block of `dense` is touched in one run, and the others here and there.
    let touched = mib(16, 30).iter().step_by(4).chain(mib(46, 2).iter()).chain(holed().iter().skip(1));
    let touched = touched.chain(sparse().iter().step_by(400)).chain(mib(HOTPLUG, 2).iter());
    check(&space, touched, 1);
    space.finish_recording(&set, 7).unwrap();
    (saved, set)
}

fn lent((saved, set): &(Saved, File)) -> Checked {
    let space = saved.restore(Paging::Managed);
    let brought = space.prefetch_by_lending(&WorkingSet::open(set.try_clone().unwrap(), 7).unwrap()).unwrap();
    assert_eq!((space.has_loans(), brought.size().pages()), (true, 15 * 128 + 512 + 2 + 511 + 512));
    space
}

#[test]
fn only_well_used_ram_that_is_safe_to_map_is_lent_and_a_recall_keeps_just_what_was_written() {
    let space = lent(&recorded());
    check(&space, dense().iter().chain(mib(HOTPLUG, 2).iter()), 1);
    let (written, copied) = (|| dense().iter().step_by(7), 2 + 511 + 512);
    write(&space, written(), 2);
    let stats = space.stats().unwrap();
    assert_eq!((stats.faults, stats.resident.pages()), (0, dense().pages() + copied));
    assert!(space.audit().unwrap().is_none());
    assert!(matches!(space.arena(A).unplug(mib(16, 2)), Err(Error::Unsupported(_))));
    assert!(matches!(space.attach_cold_store(empty_file(), drop), Err(Error::Unsupported(_))));
    space.arena(A).unplug(mib(HOTPLUG, 2)).and_then(|()| space.reclaim()).unwrap();

    drop(space.recall_loans());
    assert_eq!(
        (space.has_loans(), space.host_resident().unwrap().pages()),
        (false, written().count() as u64 + 2 + 511)
    );
    assert!(space.audit().unwrap().is_none());
    space.attach_cold_store(tempfile::tempfile().unwrap(), drop).and_then(|()| space.evict_all(drop)).unwrap();
    check(&space, written(), 2);
    check(&space, dense().iter().filter(|page| !(page.get() - dense().first().get()).is_multiple_of(7)), 1);
}

#[test]
fn i1_a_guest_that_runs_during_a_recall_sees_its_own_writes() {
    let recorded = recorded();
    for _ in 0..8 {
        let (space, has_begun) = (lent(&recorded), AtomicBool::new(false));
        write(&space, dense().iter().step_by(2), 2);
        let recall = space.recall_loans();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                has_begun.store(true, Relaxed);
                // Against the recall's own order.
                for page in Vec::from_iter(dense().iter()).into_iter().rev() {
                    check(&space, [page], 2 - page.get() % 2);
                    write(&space, [page], 3);
                }
            });
            eventually("the guest waits", || has_begun.load(Relaxed) && space.stats().unwrap().parked_faults > 0);
            drop(recall);
        });
        check(&space, dense().iter(), 3);
        assert!(space.audit().unwrap().is_none());
    }
}

#[test]
fn i1_what_was_given_back_and_taken_again_reads_the_same_after_a_recall() {
    let space = lent(&recorded());
    let (reported, ballooned, gone) = (mib(16, 3), mib(20, 3), mib(24, 3));
    write(&space, dense().iter(), 2);
    space.arena(A).discard(&[reported]).unwrap();
    [ballooned, gone]
        .into_iter()
        .for_each(|range| assert_eq!(space.arena(A).inflate(&Vec::from_iter(range.iter())), 0));
    space.reclaim().unwrap();
    assert_eq!(space.stats().unwrap().freed, ByteSize::from_mib(9));
    space.arena(A).deflate(&Vec::from_iter(ballooned.iter()));
    for _ in 0..2 {
        check(&space, reported.iter().chain(ballooned.iter()), 1);
        check(&space, mib(19, 1).iter().chain(mib(27, 21).iter()), 2);
        drop(space.recall_loans());
    }
    assert_eq!(space.occupancy(gone).unwrap().ballooned, gone.size());
    assert!(space.audit().unwrap().is_none());
}

#[test]
fn i4_i12_a_live_capture_and_a_change_of_the_file_recall_the_blocks() {
    let recorded = recorded();
    let (changed, others) = (mib(30, 4), || all().filter(|&page| !mib(30, 4).contains(page)));
    let space = lent(&recorded);
    write(&space, changed.iter(), 2);
    let capture = space.capture(Pace::Live).unwrap();
    assert!(capture.is_live());
    let again = std::thread::scope(|scope| {
        scope.spawn(|| write(&space, all(), 3));
        write_out(capture).restore(Paging::File)
    });
    check(&again, changed.iter(), 2);
    check(&again, others(), 1);
    check(&space, all(), 3);

    let (space, file) = (lent(&recorded), &recorded.0.file);
    write(&space, changed.iter(), 2);
    let (copy, mut bytes) = (empty_file(), vec![0; 258 << 20]);
    file.read_exact_at(&mut bytes, 0).and_then(|()| copy.write_all_at(&bytes, 0)).unwrap();
    space.replace_memory_file(copy.into()).unwrap();
    file.set_len(0).unwrap();
    check(&space, changed.iter(), 2);
    check(&space, others(), 1);
}
