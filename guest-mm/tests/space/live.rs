//! A copy that runs beside the guest.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{scope, sleep};

use guest_mm::{Error, Pace};

use super::snapshots::{save, write_out};
use super::*;

fn all() -> impl DoubleEndedIterator<Item = Gfn> {
    mib(0, 48).iter().chain(mib(HOTPLUG, 16).iter())
}

/// With the stamp 1 everywhere: as booted, lazily restored, and as a clone.
fn parents() -> impl Iterator<Item = Checked> {
    let booted = build(&config());
    booted.arena(A).plug(mib(HOTPLUG, 16)).unwrap();
    write(&booted, all(), 1);
    let saved = save(&booted);
    let restored = [Paging::Managed, Paging::SharedImage].into_iter().map(move |paging| saved.restore(paging));
    restored.inspect(|space| write(space, all().step_by(700), 1)).chain([booted])
}

#[test]
fn i4_writes_and_discards_never_reach_the_copy() {
    for parent in parents() {
        let capture = parent.capture(Pace::Live).unwrap();
        assert!(capture.is_live());
        let fragments = || mib(16, 16).iter().step_by(2);
        let saved = scope(|scope| {
            scope.spawn(|| write(&parent, mib(0, 16).iter().rev(), 2));
            scope.spawn(|| {
                parent.arena(A).inflate(&Vec::from_iter(fragments()));
                parent.arena(A).unplug(mib(HOTPLUG, 8)).unwrap();
                parent.reclaim().unwrap();
                write(&parent, mib(16, 16).iter().skip(1).step_by(2), 2);
            });
            scope.spawn(|| parent.arena(ArenaId(1)).discard(&[mib(40, 8)]).unwrap());
            sleep(Duration::from_millis(20));
            write_out(capture)
        });
        check(&saved.restore(Paging::SharedImage), all(), 1);
        check(&parent, mib(0, 16).iter().chain(mib(16, 16).iter().skip(1).step_by(2)), 2);
        check(&parent, mib(32, 8).iter(), 1);
        assert_eq!(parent.audit().unwrap(), None);
    }
}

/// Neither a span over it nor the end of the guest's own protection may let a write through.
#[test]
fn i11_a_block_keeps_its_protection_until_it_is_read() {
    let parent = parents().last().unwrap();
    let (arena, has_written) = (parent.arena(A), AtomicBool::new(false));
    arena.protect(mib(44, 2)).unwrap();
    let (capture, file) = (parent.capture(Pace::Live).unwrap(), super::snapshots::empty_file());
    arena.unprotect(mib(44, 2)).unwrap();
    scope(|scope| {
        let mut first = true;
        // The first block and the two that the drain asks for are read, and then the copier dawdles.
        let progress = |done: ByteSize| {
            if std::mem::take(&mut first) {
                arena
                    .inflate(&Vec::from_iter([mib(32, 2), mib(36, 2)].into_iter().flat_map(|it| it.iter().step_by(2))));
                scope.spawn(|| parent.reclaim().unwrap());
                sleep(Duration::from_millis(100));
            } else if done == ByteSize::from_mib(6) {
                eventually("the drain is done", || parent.stats().unwrap().pending == ByteSize::ZERO);
                for range in [mib(34, 2), mib(44, 2)] {
                    let (parent, has_written) = (&parent, &has_written);
                    scope.spawn(move || {
                        write(parent, [range.first()], 2);
                        has_written.store(true, SeqCst);
                    });
                }
                sleep(Duration::from_millis(100));
                assert!(!has_written.load(SeqCst), "a write has passed the copy");
            }
        };
        capture.write(&file, progress).unwrap();
    });
    check(&parent, [mib(34, 2).first(), mib(44, 2).first()], 2);
}

#[test]
fn a_copy_that_fails_or_is_dropped_lets_the_guest_go_on() {
    let parent = parents().last().unwrap();
    let capture = parent.capture(Pace::Live).unwrap();
    assert!(matches!(parent.capture(Pace::Paused), Err(Error::Unsupported(_))));
    scope(|scope| {
        scope.spawn(|| write(&parent, all().rev(), 2));
        let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
        assert!(matches!(capture.write(&full, drop), Err(Error::Output(_))));
    });
    drop(parent.capture(Pace::Live).unwrap());
    write(&parent, all(), 3);
    check(&save(&parent).restore(Paging::File), all(), 3);
}

#[test]
fn a_mode_without_write_protection_says_so() {
    let space = super::snapshots::furnished().restore(Paging::File);
    assert!(!space.capture(Pace::Live).unwrap().is_live() && space.why_not_live().is_some());
}
