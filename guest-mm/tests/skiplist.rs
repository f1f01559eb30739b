//! The interval skiplist against a plain model, and under real threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::index::IntervalSkiplist;
use guest_mm::{ArenaId, ByteSize, Gfn, PageRange};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const A: ArenaId = ArenaId(0);
const PAGES: u32 = 600;
const ROUNDS: u32 = if cfg!(miri) { 60 } else { 100_000 };

fn pages(start: u32, end: u32) -> PageRange {
    PageRange::new(Gfn::from(start).gpa(), ByteSize::from_pages((end - start).into())).unwrap()
}

fn indices(range: PageRange) -> std::ops::Range<usize> {
    range.first().get() as usize..range.end().gfn().get() as usize
}

/// Two sections that touch, and one behind a hole.
fn sections() -> [PageRange; 3] {
    [pages(0, 300), pages(300, 420), pages(450, PAGES)]
}

/// One value per page.
struct Model(Vec<Option<u8>>);

impl Model {
    fn map(&mut self, range: PageRange, value: Option<u8>) {
        for part in sections().iter().filter_map(|section| section.intersect(range)) {
            self.0[indices(part)].fill(value);
        }
    }

    fn intervals(&self) -> Vec<(PageRange, u8)> {
        let mut found = Vec::new();
        for section in sections() {
            let mut at = section.first().get() as u32;
            for run in self.0[indices(section)].chunk_by(|a, b| a == b) {
                found.extend(run[0].map(|value| (pages(at, at + run.len() as u32), value)));
                at += run.len() as u32;
            }
        }
        found
    }

    fn has_gap(&self, within: PageRange, len: usize) -> bool {
        let parts = sections().into_iter().filter_map(|section| section.intersect(within));
        parts.flat_map(|part| self.0[indices(part)].windows(len)).any(|w| w.iter().all(Option::is_none))
    }
}

#[derive(Clone, Debug)]
enum Op {
    Map(PageRange, Option<u8>),
    Alloc(PageRange, usize, u8),
    /// Under one lock: a swap with one value per page, then a map of the second half.
    Transaction(u32, Vec<Option<u8>>, Option<u8>),
}

fn op() -> impl Strategy<Value = Op> {
    let range = |longest| (0..PAGES, 1..longest).prop_map(|(at, len): (u32, u32)| pages(at, PAGES.min(at + len)));
    let value = || proptest::option::of(0..3u8);
    prop_oneof![
        8 => (range(6), value()).prop_map(|(at, value)| Op::Map(at, value)),
        1 => (range(200), value()).prop_map(|(at, value)| Op::Map(at, value)),
        3 => (range(PAGES), 1..12usize, 0..3u8).prop_map(|(at, len, value)| Op::Alloc(at, len, value)),
        2 => (0..PAGES - 60, proptest::collection::vec(value(), 2..60), value())
            .prop_map(|(at, values, then)| Op::Transaction(at, values, then)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: if cfg!(miri) { 1 } else { 300 },
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_behaves_like_an_array(ops in proptest::collection::vec(op(), 1..150)) {
        let (list, mut model) = (IntervalSkiplist::new(&sections(), 1), Model(vec![None; PAGES as usize]));
        for op in ops {
            match op {
                Op::Map(range, value) => {
                    list.map(A, range, value);
                    model.map(range, value);
                }
                Op::Alloc(within, len, value) => match list.alloc(A, within, len as u64, value) {
                    Some(got) => {
                        prop_assert!(within.covers(got) && got.pages() == len as u64 && model.has_gap(got, len));
                        model.map(got, Some(value));
                    }
                    None => prop_assert!(!model.has_gap(within, len)),
                },
                Op::Transaction(at, values, then) => {
                    let end = at + values.len() as u32;
                    let new: Vec<_> = (at..).zip(values).filter_map(|(p, v)| Some((pages(p, p + 1), v?))).collect();
                    let mut guard = list.lock(A, pages(at, end));
                    guard.swap(pages(at, end), &new);
                    guard.map(pages(at.midpoint(end), end), then);
                    model.map(pages(at, end), None);
                    new.iter().for_each(|&(range, value)| model.map(range, Some(value)));
                    model.map(pages(at.midpoint(end), end), then);
                    let inside = model.intervals().into_iter().filter_map(|(r, v)| Some((r.intersect(guard.range())?, v)));
                    prop_assert!(guard.intervals(guard.range()).map(|(r, &v)| (r, v)).eq(inside));
                }
            }
            prop_assert_eq!(list.intervals(A), model.intervals());
            prop_assert_eq!(list.check().map(|census| census.linked), Ok(model.intervals().len()));
        }
        let intervals = model.intervals();
        for page in (0..PAGES + 5).map(Gfn::from) {
            prop_assert_eq!(list.query(A, page), intervals.iter().copied().find(|(range, _)| range.contains(page)));
        }
    }
}

/// Adds one to each page of random ranges. A lock that let two threads in would lose an update, and
/// a swap that was not atomic would show a reader a gap or an older value.
#[test]
fn overlapping_transactions_lose_no_update_and_readers_see_no_gap() {
    let list = IntervalSkiplist::new(&[pages(0, 200), pages(200, PAGES)], 6);
    list.map(A, pages(0, PAGES), Some(0u32));
    let (list, done) = (&list, &AtomicBool::new(false));
    let writer = move |id: usize| {
        let (mut rng, mut added) = (fastrand::Rng::with_seed(id as u64), vec![0; PAGES as usize]);
        for _ in 0..ROUNDS {
            let start = rng.u32(..PAGES);
            let range = pages(start, PAGES.min(start + rng.u32(1..12)));
            let mut guard = list.lock(ArenaId(id), range);
            let next: Vec<_> = guard.intervals(range).map(|(at, count)| (at, count + 1)).collect();
            guard.swap(range, &next);
            added[indices(range)].iter_mut().for_each(|count| *count += 1);
        }
        added
    };
    let reader = move |id: usize| {
        let (mut rng, mut seen) = (fastrand::Rng::with_seed(id as u64), vec![0; PAGES as usize]);
        while !done.load(SeqCst) {
            let page = rng.u32(..PAGES);
            let (_, count) = list.query(ArenaId(id), page.into()).expect("no page is ever unmapped");
            assert!(count >= std::mem::replace(&mut seen[page as usize], count));
        }
    };
    let added: Vec<_> = scope(|scope| {
        (4..6).for_each(|id| _ = scope.spawn(move || reader(id)));
        let writers: Vec<_> = (0..4).map(|id| scope.spawn(move || writer(id))).collect();
        let added = writers.into_iter().map(|thread| thread.join()).collect::<Vec<_>>();
        done.store(true, SeqCst);
        added.into_iter().map(Result::unwrap).collect()
    });
    for page in 0..PAGES {
        let expected = added.iter().map(|added| added[page as usize]).sum();
        assert_eq!(list.query(A, page.into()).map(|found| found.1), Some(expected));
    }
    list.check().unwrap();
}

#[test]
fn racing_allocations_never_share_a_page() {
    let all = pages(0, PAGES);
    let list = IntervalSkiplist::new(&[all], 4);
    let owners: Vec<_> = (0..PAGES).map(|_| AtomicUsize::new(0)).collect();
    scope(|scope| {
        for id in 0..4 {
            let (list, owners) = (&list, &owners);
            scope.spawn(move || {
                let (mut rng, mut mine) = (fastrand::Rng::with_seed(id as u64), Vec::new());
                for round in 0..ROUNDS + 20 {
                    if round < ROUNDS && mine.len() < 20 && rng.bool() {
                        let got = list.alloc(ArenaId(id), all, rng.u64(1..5), id % 2).expect("there is room");
                        owners[indices(got)].iter().for_each(|owners| assert_eq!(owners.fetch_add(1, SeqCst), 0));
                        mine.push(got);
                    } else if !mine.is_empty() {
                        let range = mine.swap_remove(rng.usize(..mine.len()));
                        owners[indices(range)].iter().for_each(|owners| owners.store(0, SeqCst));
                        list.map(ArenaId(id), range, None);
                    }
                }
            });
        }
    });
    assert_eq!(list.check().map(|census| census.linked), Ok(0));
}

#[test]
fn queries_and_other_ranges_go_on_beside_a_held_lock() {
    let list = IntervalSkiplist::new(&sections(), 2);
    (0..20).for_each(|i| list.map(A, pages(i * 10, i * 10 + 5), Some(i)));
    let _held = list.lock(A, pages(50, 55));
    assert_eq!(list.query(ArenaId(1), 52.into()), Some((pages(50, 55), 5)));
    list.map(ArenaId(1), pages(100, 105), None);
    list.map(ArenaId(1), pages(10, 15), None);
    assert_eq!(list.intervals(A).len(), 18);
}

#[test]
fn the_hint_follows_allocations_and_moves_back_to_freed_pages() {
    let list = IntervalSkiplist::new(&sections(), 1);
    let alloc = |count| list.alloc(A, pages(0, 300), count, ());
    assert_eq!([alloc(4), alloc(4), alloc(4)], [pages(0, 4), pages(4, 8), pages(8, 12)].map(Some));
    list.map(A, pages(4, 8), None);
    assert_eq!([alloc(2), alloc(288), alloc(2)], [pages(4, 6), pages(12, 300), pages(6, 8)].map(Some));
    assert_eq!([alloc(1), alloc(0), alloc(u64::MAX)], [None; 3]);
}

#[test]
fn retired_nodes_are_reclaimed_while_it_runs_and_all_are_freed_with_it() {
    let (list, value) = (IntervalSkiplist::new(&sections(), 1), Arc::new(()));
    for _ in 0..ROUNDS {
        list.map(A, pages(1, 9), Some(value.clone()));
        list.map(A, pages(1, 9), None);
    }
    assert!(list.check().unwrap().retired < 2500);
    assert!(Arc::strong_count(&value) < 2500);
    drop(list);
    assert_eq!(Arc::strong_count(&value), 1);
}

#[test]
fn each_section_goes_on_where_it_stopped_and_starts_over_at_the_end() {
    let list = IntervalSkiplist::new(&[pages(0, 8), pages(8, 16)], 1);
    let alloc = |within, count| list.alloc(A, within, count, ()).unwrap();
    for within in [pages(0, 8), pages(8, 32)].repeat(4) {
        alloc(within, 2);
    }
    // The last gap is too small, and the frontier lies beyond the last section.
    [pages(8, 12), pages(14, 15)].into_iter().for_each(|range| list.map(A, range, None));
    assert_eq!([alloc(pages(8, 32), 2), alloc(pages(8, 32), 2)], [pages(8, 10), pages(10, 12)]);
}
