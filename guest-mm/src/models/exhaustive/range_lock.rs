//! The range lock. Holders touch plain memory, so a lapse of exclusion or of ordering is a data race.

use super::*;
use crate::PageRange;
use crate::range_lock::RangeLock;
use crate::sync::{note_read, note_write};

static DATA: u8 = 0;

fn write(lock: &RangeLock, arena: ArenaId, start: u64, end: u64) {
    let _held = lock.write(arena, PageRange::raw(start, end));
    note_write(&DATA);
}

/// The paper's figure 1: a reader enters before one that stands, and a writer after it.
#[test]
fn a_reader_and_a_writer_that_enter_at_different_links_exclude_each_other() {
    explore(3, || {
        let lock = Arc::new(RangeLock::new(2));
        let standing = lock.read(A, PageRange::raw(20, 25));
        let read = |lock: &Arc<RangeLock>| {
            let _held = lock.read(B, PageRange::raw(15, 45));
            note_read(&DATA);
        };
        race(lock.clone(), |lock| write(lock, A, 30, 35), read);
        drop(standing);
        lock.check().unwrap();
    });
}

#[test]
fn seeded_a_writer_that_does_not_validate() {
    assert_caught(a_reader_and_a_writer_that_enter_at_different_links_exclude_each_other, Sabotage::NoValidation, RACE);
}

/// Either may enter or leave by the fast path, and run out of retries.
#[test]
fn writers_exclude_each_other_on_and_off_the_fast_path() {
    explore(3, || {
        let one = |lock: &RangeLock| {
            drop(lock.write(A, PageRange::raw(0, 1)));
            write(lock, A, 2, 4);
        };
        race(RangeLock::new(2), one, |lock| write(lock, B, 3, 5)).check().unwrap();
    });
}

#[test]
fn seeded_a_fast_release_that_is_no_exchange() {
    assert_caught(writers_exclude_each_other_on_and_off_the_fast_path, Sabotage::BlindRelease, ENDLESS);
}
