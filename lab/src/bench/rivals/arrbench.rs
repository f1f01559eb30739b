//! ArrBench, from Kogan, Dice and Issa: threads lock a range of a shared array, and read or add to it.

use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use crossbeam_utils::{Backoff, CachePadded};
use guest_mm::ArenaId;
use guest_mm::range_lock::RangeLock;
use parking_lot::{Mutex, RwLock};

use super::parts::timed_rows;
use super::{Steps, native};
use crate::bench::{Row, Settings};

const SLOTS: usize = 256;
/// The most idle steps between two operations.
const PAUSE: u32 = 2048;
const WRITES_IN_TEN: u8 = 4;

#[derive(Clone, Copy)]
pub(in crate::bench) enum Ranges {
    Full,
    /// Each thread goes through its share as often as there are threads, so that the work stays the same.
    Disjoint,
    Random,
}

trait Lock: Send + Sync + 'static {
    fn with(&self, thread: usize, slots: &Range<usize>, writes: bool, work: impl FnOnce());
}

impl Lock for RangeLock {
    fn with(&self, thread: usize, slots: &Range<usize>, writes: bool, work: impl FnOnce()) {
        let (arena, range) = (ArenaId(thread), native::range(slots.start as u64..slots.end as u64));
        let _held = if writes { self.write(arena, range) } else { self.read(arena, range) };
        work();
    }
}

impl Lock for RwLock<()> {
    fn with(&self, _: usize, _: &Range<usize>, writes: bool, work: impl FnOnce()) {
        let _held = (writes.then(|| self.write()), (!writes).then(|| self.read()));
        work();
    }
}

/// Like the paper's baselines, it takes a lock of its own to enter and to leave.
#[derive(Default)]
struct LockedList(Mutex<Vec<(usize, Range<usize>, bool)>>);

impl Lock for LockedList {
    fn with(&self, thread: usize, slots: &Range<usize>, writes: bool, work: impl FnOnce()) {
        let enter = |held: &mut Vec<(usize, Range<usize>, bool)>| {
            let free =
                held.iter().all(|(_, at, its)| !(writes || *its) || at.end <= slots.start || slots.end <= at.start);
            held.extend(free.then(|| (thread, slots.clone(), writes)));
            free
        };
        let backoff = Backoff::new();
        while !enter(&mut self.0.lock()) {
            backoff.snooze();
        }
        work();
        self.0.lock().retain(|held| held.0 != thread);
    }
}

fn steps(lock: impl Lock, ranges: Ranges, threads: usize) -> Steps {
    let shared = Arc::new((CachePadded::new(lock), [(); SLOTS].map(|()| CachePadded::<AtomicU64>::default())));
    Box::new(move |thread| {
        let (shared, mut rng) = (shared.clone(), fastrand::Rng::with_seed(thread as u64));
        Box::new(move || {
            let ((lock, array), writes) = (&*shared, rng.u8(..10) < WRITES_IN_TEN);
            let (slots, passes) = match (ranges, [rng.usize(..SLOTS), rng.usize(..SLOTS)]) {
                (Ranges::Full, _) => (0..SLOTS, 1),
                (Ranges::Random, [a, b]) => (a.min(b)..a.max(b) + 1, 1),
                // Beyond one thread for each slot, some share theirs.
                (Ranges::Disjoint, _) => {
                    let start = thread * SLOTS / threads;
                    (start..((thread + 1) * SLOTS / threads).max(start + 1), threads.min(SLOTS))
                }
            };
            lock.with(thread, &slots, writes, || {
                for slot in (0..passes).flat_map(|_| &array[slots.clone()]) {
                    let value = black_box(slot.load(Relaxed));
                    if writes {
                        slot.store(value + 1, Relaxed);
                    }
                }
            });
            (0..rng.u32(..PAUSE)).for_each(|idle| _ = black_box(idle));
        })
    })
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str, ranges: Ranges) -> Result<Vec<Row>> {
    let subjects: [(&str, &dyn Fn(usize) -> Steps); 3] = [
        ("one reader-writer lock", &|threads| steps(RwLock::new(()), ranges, threads)),
        ("", &|threads| steps(RangeLock::new(threads), ranges, threads)),
        ("/locked-list", &|threads| steps(LockedList::default(), ranges, threads)),
    ];
    timed_rows(settings, name, &subjects)
}
