//! The parts of guest-mm as things to measure. This file is compiled twice: `mm` is guest-mm in one
//! parent, and its traced build in the other.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use super::mm::index::{AnyIndex, Design, Index, IntervalSkiplist, Transaction, Value};
use super::mm::ldu::{Item, Map, Scope};
use super::mm::refcache::Refcache;
use super::mm::{ArenaId, ByteSize, Gpa, PageRange};
use super::note_write;
use crate::bench::rivals::Steps;
use crate::bench::structures::{SECTION, Structure};

pub(crate) fn range(pages: Range<u64>) -> PageRange {
    PageRange::new(Gpa::new(pages.start << 12), ByteSize::from_pages(pages.end - pages.start)).expect("it is not empty")
}

fn section(thread: usize) -> PageRange {
    range(thread as u64 * SECTION..(thread as u64 + 1) * SECTION)
}

/// An index with a section and an arena for each thread.
pub(crate) struct Indexed<I>(pub(crate) I);

impl<I> Indexed<I> {
    pub(crate) fn new(threads: usize, new: impl FnOnce(&[PageRange], usize) -> I) -> Self {
        Self(new(&Vec::from_iter((0..threads).map(section)), threads))
    }
}

pub(crate) fn index(design: guest_mm::index::Design, threads: usize) -> Indexed<AnyIndex> {
    let design = Design::named(design.name()).expect("both builds have the same designs");
    Indexed::new(threads, |sections, arenas| AnyIndex::new(design, sections, arenas))
}

macro_rules! structure {
    ($($index:ty),*) => {$(
        impl Structure for Indexed<$index> {
            fn map(&self, thread: usize, pages: Range<u64>, value: Option<u32>) {
                let pages = range(pages);
                self.0.lock(ArenaId(thread), pages).map(pages, value.map(|value| Value::new(value.into())));
            }

            fn query(&self, thread: usize, page: u64) -> Option<u32> {
                self.0.get(ArenaId(thread), Gpa::new(page << 12).gfn()).map(|value| value.get() as u32)
            }

            fn alloc(&self, thread: usize, pages: u64) -> u64 {
                let mut guard = self.0.lock_gap(ArenaId(thread), section(thread), pages).expect("there is room");
                guard.map(guard.range(), Some(Value::new(0)));
                guard.range().first().get()
            }
        }
    )*};
}

structure!(AnyIndex, IntervalSkiplist<Value>);

/// Each step takes a reference to one object and drops it. Thread 0 also ends the epochs.
pub(crate) fn refcache(threads: usize, steps_per_epoch: u64) -> Steps {
    let counted = Arc::new(Refcache::new(threads));
    let weak = counted.insert(ArenaId(0), 0u64).weak();
    counted.local(ArenaId(0)).link(weak, 1);
    Box::new(move |thread| {
        let (counted, mut steps) = (counted.clone(), 0u64);
        Box::new(move || {
            black_box(*counted.try_get(ArenaId(thread), weak).expect("it is linked"));
            steps += 1;
            if thread == 0 && steps.is_multiple_of(steps_per_epoch) {
                counted.advance(|_, _| {});
            }
        })
    })
}

/// The same as `Arc` does it.
pub(crate) fn shared_atomic() -> Steps {
    let count = Arc::new(CachePadded::new(AtomicU64::new(1)));
    Box::new(move |_| {
        let count = count.clone();
        Box::new(move || {
            note_write(&**count);
            count.fetch_add(1, Ordering::Relaxed);
            assert!(count.fetch_sub(1, Ordering::Release) > 1);
        })
    })
}

/// The keys that each thread puts in and takes out of a map.
const KEYS: usize = 256;

/// Each step flips a random key of the thread's own with `update`. Thread 0 also reads the map.
fn flips(thread: usize, steps_per_read: u64, mut update: impl FnMut(usize, bool), read: impl Fn()) -> impl FnMut() {
    let (mut rng, mut present, mut steps) = (fastrand::Rng::with_seed(thread as u64), [false; KEYS], 0u64);
    move || {
        let key = rng.usize(..KEYS);
        present[key] ^= true;
        update(key, present[key]);
        steps += 1;
        if thread == 0 && steps.is_multiple_of(steps_per_read) {
            read();
        }
    }
}

/// With a log for each of so many arenas, or a global one.
pub(crate) fn ldu(arenas: Option<usize>, steps_per_read: u64) -> Steps {
    let map = Arc::new(Map::new(arenas.map_or(Scope::Global, Scope::PerArena)));
    Box::new(move |thread| {
        let items = Vec::from_iter((0..KEYS).map(|key| Item::new(thread * KEYS + key, key)));
        let (written, read, arena) = (map.clone(), map.clone(), ArenaId(thread));
        let update = move |key: usize, present| {
            assert!(if present { written.insert(arena, &items[key]) } else { written.remove(arena, &items[key]) });
        };
        Box::new(flips(thread, steps_per_read, update, move || _ = black_box(read.synchronize().starting_at(0).next())))
    })
}

pub(crate) fn locked_map(steps_per_read: u64) -> Steps {
    let map = Arc::new(CachePadded::new(Mutex::new(BTreeMap::new())));
    Box::new(move |thread| {
        let (written, read) = (map.clone(), map.clone());
        let update = move |key, present| {
            note_write(&**written);
            let (mut map, place) = (written.lock(), thread * KEYS + key);
            assert!(if present { map.insert(place, key).is_none() } else { map.remove(&place).is_some() });
        };
        Box::new(flips(thread, steps_per_read, update, move || _ = black_box(read.lock().first_key_value())))
    })
}
