//! Random work on every index under shuttle. Each history must be linearizable: its operations must have
//! an order that agrees with their times, in which a plain array gives the same answers.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, FailurePersistence, Runner};

use super::assert_caught;
use crate::index::{AnyIndex, Design, Index, Transaction, Value};
use crate::sabotage::Sabotage;
use crate::{ArenaId, Gfn, PageRange};

/// Three levels of a model's four-way trees.
const SECTIONS: [PageRange; 2] = [PageRange::raw(0, 20), PageRange::raw(20, 24)];
const ALL: PageRange = PageRange::raw(0, 24);
const THREADS: usize = 3;
const STEPS: usize = 5;

type Array = [Option<Value>; ALL.end as usize];

/// What one atomic step saw, and then changed.
#[derive(Debug)]
struct Operation {
    called: u64,
    returned: u64,
    saw: Vec<(Gfn, Option<Value>)>,
    mapped: Option<(PageRange, Option<Value>)>,
}

impl Operation {
    fn apply(&self, mut array: Array) -> Option<Array> {
        let fits = self.saw.iter().all(|&(page, value)| array[page.0 as usize] == value);
        self.mapped.iter().for_each(|&(range, value)| array[range.start as usize..range.end as usize].fill(value));
        fits.then_some(array)
    }
}

/// Wing and Gong's search. `left` has a bit for each operation that is not yet in the order.
fn can_be_ordered(history: &[Operation], left: u128, array: Array, tried: &mut HashSet<(u128, Array)>) -> bool {
    let candidates = || history.iter().enumerate().filter(|(number, _)| left >> number & 1 == 1);
    let Some(first_return) = candidates().map(|(_, operation)| operation.returned).min() else { return true };
    tried.insert((left, array))
        && candidates().filter(|(_, operation)| operation.called < first_return).any(|(number, operation)| {
            operation.apply(array).is_some_and(|array| can_be_ordered(history, left & !(1 << number), array, tried))
        })
}

struct Recorder {
    index: AnyIndex,
    /// No shuttle atomic, so that reading it is no step.
    clock: AtomicU64,
}

fn some_range(rng: &mut Rng, within: PageRange) -> PageRange {
    let (start, unit) = (rng.u64(within.start..within.end), [1, 1, 4, 4, 16][rng.usize(..5)]);
    let range = PageRange::raw(start / unit * unit, (start + rng.u64(1..4)).next_multiple_of(unit));
    range.intersect(within).unwrap()
}

impl Recorder {
    fn now(&self) -> u64 {
        self.clock.fetch_add(1, Relaxed)
    }

    /// Each page of a query counts as an operation of its own.
    fn query(&self, arena: ArenaId, reach: PageRange) -> Vec<Operation> {
        let (called, found, returned) = (self.now(), self.index.find(arena, reach.first(), reach), self.now());
        let value = |page| found.filter(|found| found.0.contains(page)).map(|found| found.1);
        let reported = reach.iter().take_while(|page| found.is_none_or(|found| page.0 < found.0.end));
        reported.map(|page| Operation { called, returned, saw: vec![(page, value(page))], mapped: None }).collect()
    }

    /// Reads all of a locked range, and maps a part of it that lies in one section.
    fn transact(&self, called: u64, mut guard: impl Transaction, rng: &mut Rng) -> Operation {
        let (locked, mut array) = (guard.range(), Array::default());
        guard.visit(locked, |range, value| range.iter().for_each(|page| array[page.0 as usize] = Some(value)));
        let part = if rng.bool() { locked } else { some_range(rng, locked) };
        let part = SECTIONS.into_iter().find_map(|section| section.intersect(part)).unwrap();
        let value = rng.u64(..5).checked_sub(2).map(Value::new);
        guard.map(part, value);
        drop(guard);
        let saw = locked.iter().map(|page| (page, array[page.0 as usize])).collect();
        Operation { called, returned: self.now(), saw, mapped: Some((part, value)) }
    }

    fn step(&self, arena: ArenaId, hot: PageRange, rng: &mut Rng) -> Vec<Operation> {
        let (called, within) = (self.now(), if rng.u8(..4) == 0 { ALL } else { hot });
        match rng.u8(..8) {
            0..4 => vec![self.transact(called, self.index.lock(arena, some_range(rng, within)), rng)],
            4 => Vec::from_iter(self.index.lock_gap(arena, within, rng.u64(1..4)).map(|guard| {
                let operation = self.transact(called, guard, rng);
                assert!(operation.saw.iter().all(|seen| seen.1.is_none()), "Alloc has found no gap");
                operation
            })),
            _ => Vec::from_iter((0..2).flat_map(|_| {
                let start = rng.u64(within.start..within.end);
                self.query(arena, PageRange::raw(start, ALL.end.min(start + rng.u64(1..3))))
            })),
        }
    }
}

fn one_history(design: Design) {
    use shuttle::rand::RngCore;

    let mut rng = Rng::with_seed(shuttle::rand::thread_rng().next_u64());
    let recorder = &Recorder { index: AnyIndex::new(design, &SECTIONS, 2), clock: AtomicU64::new(0) };
    let hot = rng.u64(..4) * 4;
    let hot = PageRange::raw(hot, hot + 8);
    let play = move |thread: usize, mut rng: Rng| {
        // Two of the threads share an arena.
        Vec::from_iter((0..STEPS).flat_map(|_| recorder.step(ArenaId(thread % 2), hot, &mut rng)))
    };
    let mut history = play(0, rng.fork());
    shuttle::thread::scope(|scope| {
        let threads = (0..THREADS).map(|thread| (thread, rng.fork()));
        let threads = Vec::from_iter(threads.map(|(thread, rng)| scope.spawn(move || play(thread, rng))));
        history.extend(threads.into_iter().flat_map(|thread| thread.join().unwrap()));
    });
    history.extend(ALL.iter().flat_map(|page| recorder.query(ArenaId(0), page.range())));
    let linearizable = can_be_ordered(&history, (1 << history.len()) - 1, Array::default(), &mut HashSet::new());
    assert!(linearizable, "a history of {design} is not linearizable: {history:?}");
    recorder.index.check().unwrap_or_else(|flaw| panic!("the structure is flawed: {flaw}"));
}

fn check(design: Design) {
    let mut config = Config::new();
    (config.stack_size, config.failure_persistence, config.silence_warnings) =
        (1 << 18, FailurePersistence::Print, true);
    // For each of the two schedulers.
    let runs = if std::env::var_os("BELLOWS_TEST_LONG").is_some() { 30_000 } else { 4_000 };
    Runner::new(RandomScheduler::new_from_seed(1, runs), config.clone()).run(move || one_history(design));
    Runner::new(PctScheduler::new_from_seed(1, 5, runs), config).run(move || one_history(design));
}

macro_rules! designs {
    ($($module:ident: $design:ident, $mistake:ident;)*) => {
        $(mod $module {
            use super::*;

            #[test]
            fn is_linearizable() {
                check(Design::$design);
            }

            #[test]
            fn seeded_mistake() {
                assert_caught(is_linearizable, Sabotage::$mistake, "not linearizable");
            }
        })*

        #[test]
        fn no_design_is_left_out() {
            assert_eq!([$(Design::$design),*], Design::ALL);
        }
    };
}

designs! {
    skiplist: Skiplist, NoInvalidation;
    radix: Radix, TornMap;
    page_table: PageTable, NoStaleMark;
    page_table_rw: PageTableRw, IgnoredReaders;
    range_lock: RangeLock, TornMap;
    global: Global, TornMap;
}
