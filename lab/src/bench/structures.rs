//! The index and its rivals behind one trait, and the steps that are measured on them. Positions
//! are page numbers.

use std::hint::black_box;
use std::ops::Range;

use crossbeam_utils::CachePadded;
use guest_mm::index::Design;
use rangemap::RangeMap;

/// The pages of each thread's own range.
pub const SECTION: u64 = 1 << 25;
/// A standing extent starts every so many pages, and has two.
pub const PITCH: u64 = 8;

/// A map from page ranges to values, for several threads.
pub trait Structure: Sync {
    /// Gives the pages this value, or none.
    fn map(&self, thread: usize, pages: Range<u64>, value: Option<u32>);
    /// The value of a page.
    fn query(&self, thread: usize, page: u64) -> Option<u32>;
    /// Maps so many free pages, and returns the first.
    fn alloc(&self, thread: usize, pages: u64) -> u64;
}

/// An index with a section and an arena for each of so many threads.
pub fn index(design: Design, threads: usize) -> Box<dyn Structure> {
    Box::new(super::rivals::native::index(design, threads))
}

type Tree = RangeMap<u64, u32>;

/// A B-tree of ranges under one lock, with first fit.
#[derive(Default)]
pub struct Locked<Lock>(CachePadded<Lock>);

macro_rules! locked {
    ($lock:ty, |$it:ident| $read:expr, $write:expr) => {
        impl Structure for Locked<$lock> {
            fn map(&self, _: usize, pages: Range<u64>, value: Option<u32>) {
                let $it = &self.0;
                match value {
                    Some(value) => $write.insert(pages, value),
                    None => $write.remove(pages),
                }
            }

            fn query(&self, _: usize, page: u64) -> Option<u32> {
                let $it = &self.0;
                $read.get(&page).copied()
            }

            fn alloc(&self, _: usize, pages: u64) -> u64 {
                let $it = &self.0;
                let mut tree = $write;
                let start =
                    tree.gaps(&(0..u64::MAX)).find(|gap| gap.end - gap.start >= pages).expect("there is room").start;
                tree.insert(start..start + pages, 0);
                start
            }
        }
    };
}

locked!(std::sync::Mutex<Tree>, |lock| lock.lock().expect("no holder panics"), lock.lock().expect("no holder panics"));
locked!(
    std::sync::RwLock<Tree>,
    |lock| lock.read().expect("no holder panics"),
    lock.write().expect("no holder panics")
);
locked!(parking_lot::Mutex<Tree>, |lock| lock.lock(), lock.lock());
locked!(parking_lot::RwLock<Tree>, |lock| lock.read(), lock.write());

/// Makes an empty structure for so many threads.
pub type Maker = fn(usize) -> Box<dyn Structure>;

/// `rangemap` under each kind of lock.
pub const BASELINES: [(&str, Maker); 4] = [
    ("rangemap under std's Mutex", |_| Box::new(Locked::<std::sync::Mutex<Tree>>::default())),
    ("rangemap under std's RwLock", |_| Box::new(Locked::<std::sync::RwLock<Tree>>::default())),
    ("rangemap under parking_lot's Mutex", |_| Box::new(Locked::<parking_lot::Mutex<Tree>>::default())),
    ("rangemap under parking_lot's RwLock", |_| Box::new(Locked::<parking_lot::RwLock<Tree>>::default())),
];

/// One thread's work on so many standing extents in one section.
#[derive(Clone, Copy)]
pub struct Work<'s> {
    /// What it works on.
    pub structure: &'s dyn Structure,
    /// Who works.
    pub thread: usize,
    /// Whose section it works in.
    pub section: usize,
    /// How many stand there.
    pub extents: u64,
    /// How many of them, evenly spread, the steps pick from.
    pub used: u64,
}

impl<'s> Work<'s> {
    fn extent(self, number: u64) -> u64 {
        self.section as u64 * SECTION + number * PITCH
    }

    /// On all that stand in the thread's own section.
    pub fn own(structure: &'s dyn Structure, thread: usize, extents: u64) -> Self {
        Self { structure, thread, section: thread, extents, used: extents }
    }

    fn random_extents(self) -> impl FnMut() -> u64 {
        let (mut rng, apart) = (fastrand::Rng::with_seed(self.thread as u64), self.extents / self.used);
        move || self.extent(rng.u64(..self.used) * apart)
    }

    /// Maps the standing extents, in an order as random as a guest's.
    pub fn populate(self) -> Self {
        let mut starts: Vec<_> = (0..self.extents).map(|number| self.extent(number)).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut starts);
        starts.into_iter().for_each(|start| self.structure.map(self.thread, start..start + 2, Some(0)));
        self
    }

    /// A step of one operation: queries a random extent.
    pub fn query(self) -> impl FnMut() + 's {
        let mut extent = self.random_extents();
        move || assert!(black_box(self.structure.query(self.thread, extent())).is_some())
    }

    /// A step of two operations: maps two pages in a random gap, and unmaps them.
    pub fn map(self) -> impl FnMut() + 's {
        let mut extent = self.random_extents();
        move || {
            let start = extent() + PITCH / 2;
            self.structure.map(self.thread, start..start + 2, Some(0));
            self.structure.map(self.thread, start..start + 2, None);
        }
    }

    /// A step of two operations that leave the number of extents as it is: a random one grows by a page,
    /// and shrinks again.
    pub fn resize(self) -> impl FnMut() + 's {
        let mut extent = self.random_extents();
        move || {
            let end = extent() + 2;
            [Some(0), None].into_iter().for_each(|value| self.structure.map(self.thread, end..end + 1, value));
        }
    }

    /// A step of two operations: maps and unmaps so many pages, after the last extent.
    pub fn map_far(self, pages: u64) -> impl FnMut() + 's {
        let start = self.extent(self.extents);
        move || {
            [Some(0), None].into_iter().for_each(|value| self.structure.map(self.thread, start..start + pages, value))
        }
    }

    /// A step of two operations: frees a random one of 64 allocations, and allocates 1 to 16 pages.
    pub fn alloc(self) -> impl FnMut() + 's {
        let alloc = move |rng: &mut fastrand::Rng| {
            let pages = rng.u64(1..=16);
            let start = self.structure.alloc(self.thread, pages);
            start..start + pages
        };
        let mut rng = fastrand::Rng::with_seed(self.thread as u64);
        let mut held: Vec<_> = (0..64).map(|_| alloc(&mut rng)).collect();
        move || {
            let victim = rng.usize(..held.len());
            self.structure.map(self.thread, held[victim].clone(), None);
            held[victim] = alloc(&mut rng);
        }
    }

    /// A step of three operations: unmaps a random gap, allocates more than any gap holds, and frees
    /// that. A search that went back to what was freed would pass half of all extents.
    pub fn alloc_past_holes(self) -> impl FnMut() + 's {
        let mut extent = self.random_extents();
        let mut step = move || {
            let hole = extent() + PITCH / 2;
            self.structure.map(self.thread, hole..hole + 1, None);
            let start = self.structure.alloc(self.thread, PITCH);
            self.structure.map(self.thread, start..start + PITCH, None);
        };
        // The first Alloc has no hint yet.
        step();
        step
    }
}

/// Makes the step that a thread repeats.
pub(super) type Step = for<'s> fn(Work<'s>) -> Box<dyn FnMut() + 's>;
