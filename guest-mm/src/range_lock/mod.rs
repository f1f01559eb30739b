//! The list-based reader-writer range lock of Kogan, Dice and Issa, "Scalable Range Locks for
//! Scalable Address Spaces and Beyond" (EuroSys 2020).
//!
//! To hold a range is to have a node in a sorted, lock-free list. The list alone is not fair, so a
//! thread that has failed a few times turns *impatient*: it takes an ordinary reader-writer lock for
//! writing, and while anyone is impatient, newcomers take that lock for reading.
//!
//! Threads: any. One that holds a range must not ask the same lock for another.
//! Guarantee: ranges that overlap are held at once only by readers.

mod list;

use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{Backoff, CachePadded, RwLock, scaled};
use crate::{ArenaId, PageRange};
use list::{Held, List, Mode};

/// The waits, restarts and lost exchanges after which a thread turns impatient.
const MOST_RETRIES: usize = scaled(8, 2);

/// A lock on ranges of pages.
///
/// Every method panics if it is given an [`ArenaId`] beyond the number of arenas.
pub struct RangeLock {
    list: List,
    /// Relaxed: it serves fairness alone.
    impatient: CachePadded<AtomicUsize>,
    turns: RwLock<()>,
}

/// Holds a range until it is dropped.
#[must_use = "the range is released at once"]
pub struct RangeGuard<'l>(Held<'l>);

impl RangeGuard<'_> {
    /// The range.
    pub fn range(&self) -> PageRange {
        self.0.range()
    }
}

impl RangeLock {
    /// For use from so many arenas, each of which recycles its own list nodes.
    pub fn new(arenas: usize) -> Self {
        Self { list: List::new(arenas), impatient: CachePadded::default(), turns: RwLock::default() }
    }

    /// Waits until no writer overlaps `range`.
    pub fn read(&self, arena: ArenaId, range: PageRange) -> RangeGuard<'_> {
        self.acquire(arena, range, Mode::Read)
    }

    /// Waits until nobody overlaps `range`.
    pub fn write(&self, arena: ArenaId, range: PageRange) -> RangeGuard<'_> {
        self.acquire(arena, range, Mode::Write)
    }

    fn acquire(&self, arena: ArenaId, range: PageRange, mode: Mode) -> RangeGuard<'_> {
        let queued = (self.impatient.load(Relaxed) > 0).then(|| self.turns.read());
        let held = self.list.enter(arena, range, mode, MOST_RETRIES);
        drop(queued);
        RangeGuard(held.unwrap_or_else(|| {
            self.impatient.fetch_add(1, Relaxed);
            let _turn = self.turns.write();
            let held = self.list.enter(arena, range, mode, usize::MAX);
            self.impatient.fetch_sub(1, Relaxed);
            held.expect("its retries have no end")
        }))
    }

    /// Checks that nothing is held and no node has leaked, and counts the nodes kept for reuse. Holders
    /// that come and go meanwhile only delay it.
    pub(crate) fn check(&self) -> Result<usize, String> {
        let backoff = Backoff::default();
        (0..scaled(20_000, 1))
            .find_map(|_| self.list.check().inspect_err(|_| backoff.wait()).ok())
            .map_or_else(|| self.list.check(), Ok)
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use std::thread::{scope, yield_now};

    use super::*;

    #[test]
    fn readers_overlap_and_writers_stand_side_by_side() {
        let (lock, arena) = (RangeLock::new(1), ArenaId(0));
        let held = [
            lock.read(arena, PageRange::raw(4, 8)),
            lock.read(arena, PageRange::raw(2, 6)),
            lock.write(arena, PageRange::raw(8, 9)),
            lock.write(arena, PageRange::raw(0, 2)),
        ];
        assert_eq!(lock.list.check(), Err("0x0..0x2000 is still held".into()));
        drop(held);
        lock.check().unwrap();
    }

    /// Without fairness, a relay of overlapping readers keeps the writer out for as long as it lasts.
    #[test]
    fn a_relay_of_readers_does_not_starve_a_writer() {
        let (lock, written) = (RangeLock::new(3), AtomicUsize::new(0));
        let page = |number| PageRange::raw(number, number + 1);
        scope(|scope| {
            let mut held = lock.read(ArenaId(0), page(0));
            scope.spawn(|| {
                let _held = lock.write(ArenaId(1), PageRange::raw(0, 1 << 40));
                written.store(1, Relaxed);
            });
            // Straight to the list, because a second range must not queue behind the writer.
            let mut pages = (1..).map(page);
            while lock.turns.try_read().is_some() {
                held = RangeGuard(lock.list.enter(ArenaId(0), pages.next().unwrap(), Mode::Read, usize::MAX).unwrap());
                yield_now();
            }
            let newcomer = scope.spawn(|| (lock.read(ArenaId(2), page(0)), written.load(Relaxed)).1);
            std::thread::sleep(std::time::Duration::from_millis(50));
            drop(held);
            assert_eq!(newcomer.join().unwrap(), 1);
        });
    }
}
