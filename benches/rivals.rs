//! Two structures that do less than the index, and show what the rest costs. Neither locks a range
//! or changes one atomically, so both are right only while each thread writes in its own section.

use std::ops::{Bound, Range};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellows_lab::bench::structures::{SECTION, Structure};
use crossbeam_skiplist::SkipMap;

/// From a range's start to its end and value. It neither splits nor merges ranges.
#[derive(Default)]
pub struct Crossbeam(SkipMap<u64, (u64, u32)>);

impl Structure for Crossbeam {
    fn map(&self, _: usize, pages: Range<u64>, value: Option<u32>) {
        match value {
            Some(value) => drop(self.0.insert(pages.start, (pages.end, value))),
            None => drop(self.0.remove(&pages.start)),
        }
    }

    fn query(&self, _: usize, page: u64) -> Option<u32> {
        let (end, value) = *self.0.upper_bound(Bound::Included(&page))?.value();
        (page < end).then_some(value)
    }

    fn alloc(&self, thread: usize, pages: u64) -> u64 {
        let mut start = thread as u64 * SECTION;
        for entry in self.0.range(start..) {
            if *entry.key() >= start + pages {
                break;
            }
            start = entry.value().0;
        }
        self.map(thread, start..start + pages, Some(0));
        start
    }
}

/// One word for each page: its value plus one, or zero.
pub struct Flat(Vec<Box<[AtomicU32]>>);

impl Flat {
    /// Only the first 8 GiB of each section, which is all that the benchmarks use.
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| (0..1 << 21).map(|_| AtomicU32::new(0)).collect()).collect())
    }

    fn from(&self, page: u64) -> &[AtomicU32] {
        &self.0[(page / SECTION) as usize][(page % SECTION) as usize..]
    }
}

impl Structure for Flat {
    fn map(&self, _: usize, pages: Range<u64>, value: Option<u32>) {
        let words = &self.from(pages.start)[..(pages.end - pages.start) as usize];
        words.iter().for_each(|word| word.store(value.map_or(0, |value| value + 1), Relaxed));
    }

    fn query(&self, _: usize, page: u64) -> Option<u32> {
        self.from(page)[0].load(Relaxed).checked_sub(1)
    }

    fn alloc(&self, thread: usize, pages: u64) -> u64 {
        let (first, mut free) = (thread as u64 * SECTION, 0);
        let ends_gap = |word: &AtomicU32| {
            free = if word.load(Relaxed) == 0 { free + 1 } else { 0 };
            free == pages
        };
        let start = first + self.from(first).iter().position(ends_gap).expect("there is room") as u64 + 1 - pages;
        self.map(thread, start..start + pages, Some(0));
        start
    }
}
