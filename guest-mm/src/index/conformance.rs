//! The tests that every [`Index`] must pass.
//!
//! ```
//! use guest_mm::index::{IntervalSkiplist, Value, conformance};
//!
//! conformance::check(IntervalSkiplist::<Value>::new);
//! ```

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread::scope;
use std::time::Duration;

use fastrand::Rng;

use super::{Index, Transaction, Value};
use crate::{ArenaId, Gfn, PageRange};

const ARENAS: usize = 4;
const A: ArenaId = ArenaId(0);
/// The 1 GiB boundary, where a tree of 512-way nodes has the ends of two levels.
const MIDDLE: u64 = 1 << 18;
/// The pages that are worked on.
const WINDOW: PageRange = PageRange::raw(MIDDLE - 1200, MIDDLE + 1200);
/// Two that touch, and one behind a hole.
const SECTIONS: [PageRange; 3] = [
    PageRange::raw(0, MIDDLE + 600),
    PageRange::raw(MIDDLE + 600, MIDDLE + 900),
    PageRange::raw(MIDDLE + 1000, 5 * MIDDLE),
];

/// Runs each test on an empty index, which `new` builds for some sections and a number of arenas, and
/// has the index [check](Index::check) its structure after it. It takes about a second.
///
/// # Panics
/// If the index fails one.
pub fn check<I: Index>(new: impl Fn(&[PageRange], usize) -> I) {
    let tests: [fn(&I); 6] = [
        it_behaves_like_an_array,
        whole_sections_can_be_mapped_and_any_page_locked,
        queries_go_on_beside_a_guard,
        overlapping_transactions_lose_no_update,
        a_map_is_seen_at_one_moment,
        unmapping_everything_frees_the_nodes,
    ];
    for test in tests {
        let index = new(&SECTIONS, ARENAS);
        test(&index);
        assert_well_formed(&index);
    }
}

#[track_caller]
fn assert_well_formed(index: &impl Index) -> super::Census {
    index.check().unwrap_or_else(|flaw| panic!("the structure is flawed: {flaw}"))
}

/// Small ranges, and large ones that often end where a node might.
fn some_range(rng: &mut Rng, within: PageRange) -> PageRange {
    let (start, longest) = (rng.u64(within.start..within.end), [4, 4, 40, 1500][rng.usize(..4)]);
    let (end, unit) = (start + rng.u64(1..=longest), if rng.u8(..8) == 0 { 512 } else { 1 });
    PageRange::raw(start / unit * unit, end.next_multiple_of(unit)).intersect(within).expect("it has its start")
}

fn mappable(range: PageRange) -> impl Iterator<Item = PageRange> {
    SECTIONS.into_iter().filter_map(move |section| section.intersect(range))
}

fn map(index: &impl Index, arena: ArenaId, range: PageRange, value: Option<u64>) {
    index.lock(arena, range).map(range, value.map(Value::new));
}

/// What a guard shows, cut at the sections' ends.
fn shown(guard: &impl Transaction, within: PageRange) -> Vec<(PageRange, Value)> {
    let mut intervals = Vec::new();
    guard.visit(within, |range, value| {
        assert_eq!(mappable(range).map(PageRange::pages).sum::<u64>(), range.pages(), "{range} leaves the sections");
        intervals.extend(mappable(range).map(|part| (part, value)));
    });
    intervals
}

/// A value for each page of the window.
struct Array(Vec<Option<Value>>);

impl Array {
    fn part(&mut self, range: PageRange) -> &mut [Option<Value>] {
        &mut self.0[(range.start - WINDOW.start) as usize..(range.end - WINDOW.start) as usize]
    }

    fn intervals(&mut self, within: PageRange) -> Vec<(PageRange, Value)> {
        let mut intervals = Vec::new();
        for part in mappable(within) {
            let mut start = part.start;
            for run in self.part(part).chunk_by(|a, b| a == b) {
                let range = PageRange::raw(start, start + run.len() as u64);
                intervals.extend(run[0].map(|value| (range, value)));
                start = range.end;
            }
        }
        intervals
    }
}

fn it_behaves_like_an_array(index: &impl Index) {
    let (mut rng, mut array) = (Rng::with_seed(1), Array(vec![None; WINDOW.pages() as usize]));
    let values = [None, None, Some(0), Some(1), Some((1 << Value::BITS) - 1)].map(|bits| bits.map(Value::new));
    for step in 0..3000 {
        let locked = some_range(&mut rng, WINDOW);
        let mut guard = index.lock(ArenaId(step % ARENAS), locked);
        assert_eq!(guard.range(), locked);
        for _ in 0..rng.usize(..4) {
            let value = values[rng.usize(..values.len())];
            for part in mappable(if rng.bool() { locked } else { some_range(&mut rng, locked) }) {
                guard.map(part, value);
                array.part(part).fill(value);
            }
        }
        let within = some_range(&mut rng, WINDOW);
        assert_eq!(shown(&guard, WINDOW), array.intervals(locked), "step {step} shows the wrong intervals");
        assert_eq!(shown(&guard, within), within.intersect(locked).map_or(Vec::new(), |part| array.intervals(part)));
        drop(guard);

        let page = Gfn(rng.u64(within.start..within.end));
        let expected = array.intervals(within).into_iter().find(|(range, _)| range.end > page.0);
        let found = index.find(A, page, within).map(|(range, value)| {
            assert!(array.part(range).iter().all(|&held| held == Some(value)), "{range} does not all hold {value:?}");
            let part = range.intersect(within).and_then(|range| mappable(range).find(|part| part.end > page.0));
            (part.unwrap_or_else(|| panic!("{range} is not ahead of {page:?} in {within}")), value)
        });
        assert_eq!(found, expected, "step {step} finds the wrong interval from {page:?} in {within}");
        assert_eq!(index.get(A, page), array.part(page.range())[0]);
        if step % 50 == 0 {
            assert_well_formed(index);
        }
    }
}

fn whole_sections_can_be_mapped_and_any_page_locked(index: &impl Index) {
    let (everything, far) = (PageRange::raw(0, 1 << 40), PageRange::raw(1 << 39, (1 << 39) + 1));
    let mut guard = index.lock(A, everything);
    let expected = Vec::from_iter(SECTIONS.into_iter().zip((1..).map(Value::new)));
    expected.iter().for_each(|&(section, value)| guard.map(section, Some(value)));
    assert_eq!(shown(&guard, everything), expected);
    drop(guard);
    assert_eq!(index.find(A, Gfn(2 * MIDDLE), everything), Some(expected[2]));
    assert_eq!(index.find(A, Gfn(SECTIONS[1].end), everything), Some(expected[2]));
    assert_eq!((shown(&index.lock(A, far), far), index.get(A, far.first())), (Vec::new(), None));
}

fn queries_go_on_beside_a_guard(index: &impl Index) {
    let range = PageRange::raw(MIDDLE - 3, MIDDLE + 3);
    scope(|scope| {
        let mut guard = index.lock(A, range);
        guard.map(range, Some(Value::new(7)));
        // One more guard waits, and must not make the queries wait behind it.
        scope.spawn(|| drop(index.lock(ArenaId(1), WINDOW)));
        std::thread::sleep(Duration::from_millis(20));
        let (answer, answers) = mpsc::channel();
        scope.spawn(move || answer.send([A, ArenaId(1), ArenaId(2)].map(|arena| index.get(arena, range.first()))));
        let answers = answers.recv_timeout(Duration::from_secs(30)).expect("a query waits for a guard");
        assert_eq!(answers, [Some(Value::new(7)); 3]);
    });
}

/// Runs `write` on all arenas but one, and repeats `read` on that one meanwhile.
fn race<T: Send>(write: impl Fn(ArenaId, &mut Rng) -> T + Sync, mut read: impl FnMut(&mut Rng) + Send) -> Vec<T> {
    let (done, write) = (&AtomicBool::new(false), &write);
    scope(|scope| {
        scope.spawn(move || {
            let mut rng = Rng::with_seed(0);
            while !done.load(SeqCst) {
                read(&mut rng);
            }
        });
        let start = |arena| scope.spawn(move || write(ArenaId(arena), &mut Rng::with_seed(arena as u64)));
        let results = Vec::from_iter(Vec::from_iter((1..ARENAS).map(start)).into_iter().map(|thread| thread.join()));
        done.store(true, SeqCst);
        results.into_iter().map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}

/// Writers add one to each page of their ranges. A reader must never see a gap or an older count.
fn overlapping_transactions_lose_no_update(index: &impl Index) {
    let area = PageRange::raw(MIDDLE - 40, MIDDLE + 40);
    map(index, A, SECTIONS[0], Some(0));
    let write = |arena, rng: &mut Rng| {
        let add = |_| {
            let range = some_range(rng, area);
            let mut guard = index.lock(arena, range);
            shown(&guard, range)
                .into_iter()
                .for_each(|(part, count)| guard.map(part, Some(Value::new(count.get() + 1))));
            range
        };
        Vec::from_iter((0..3000).map(add))
    };
    let mut seen = vec![0; area.pages() as usize];
    let read = |rng: &mut Rng| {
        let page = rng.u64(area.start..area.end);
        let count = index.get(A, Gfn(page)).expect("no page is ever unmapped").get();
        assert!(count >= std::mem::replace(&mut seen[(page - area.start) as usize], count), "a count went back");
    };
    let ranges = race(write, read).concat();
    for page in area.iter() {
        let added = ranges.iter().filter(|range| range.contains(page)).count() as u64;
        assert_eq!(index.get(A, page), Some(Value::new(added)), "an update of {page:?} was lost");
    }
}

/// Writers raise a whole range at once, so no page of it may be behind one that was read earlier.
fn a_map_is_seen_at_one_moment(index: &impl Index) {
    let (area, mut newest) = (PageRange::raw(MIDDLE - 700, MIDDLE + 300), 0);
    map(index, A, area, Some(0));
    let write = |arena, _: &mut Rng| {
        for _ in 0..2000 {
            let mut guard = index.lock(arena, area);
            guard.map(area, Some(Value::new(shown(&guard, area)[0].1.get() + 1)));
        }
    };
    race(write, |rng| {
        let count = index.get(A, Gfn(rng.u64(area.start..area.end))).expect("no page is ever unmapped").get();
        assert!(count >= std::mem::replace(&mut newest, count), "a map was seen half made");
    });
}

/// Until then an index may keep a node for each part of the range that it has ever split.
fn unmapping_everything_frees_the_nodes(index: &impl Index) {
    let empty = assert_well_formed(index).linked;
    for start in (SECTIONS[2].start..SECTIONS[2].end).step_by(97) {
        [Some(1), None].into_iter().for_each(|value| map(index, A, Gfn(start).range(), value));
    }
    SECTIONS.into_iter().for_each(|section| map(index, A, section, None));
    let census = assert_well_formed(index);
    // A few may stay where a section ends.
    assert!(census.linked <= empty + 2 * SECTIONS.len() && census.retired < 4000, "nodes pile up: {census:?}");
}
