//! Every index: the conformance suite, Alloc, and what is particular to some.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::scope;

use guest_mm::index::{AnyIndex, Census, Design, Index, IntervalSkiplist, Transaction, Value, conformance};
use guest_mm::{ArenaId, ByteSize, Gfn, PageRange};

const A: ArenaId = ArenaId(0);
const ONE: Option<Value> = Some(Value::new(1));

fn pages(start: u32, end: u32) -> PageRange {
    PageRange::new(Gfn::from(start).gpa(), ByteSize::from_pages((end - start).into())).unwrap()
}

fn map(index: &AnyIndex, range: PageRange, value: Option<Value>) {
    index.lock(A, range).map(range, value);
}

fn alloc(index: &AnyIndex, arena: ArenaId, within: PageRange, count: u64) -> Option<PageRange> {
    let mut guard = index.lock_gap(arena, within, count)?;
    guard.map(guard.range(), ONE);
    Some(guard.range())
}

fn with_each(designs: &[Design], sections: &[PageRange], test: impl Fn(&AnyIndex)) {
    for &design in designs {
        println!("{design}");
        let index = AnyIndex::new(design, sections, 4);
        test(&index);
        index.check().unwrap();
    }
}

#[test]
fn every_design_conforms() {
    for &design in Design::ALL {
        println!("{design}");
        conformance::check(|sections, arenas| AnyIndex::new(design, sections, arenas));
    }
    conformance::check(IntervalSkiplist::<Value>::without_shortcuts);
}

#[test]
#[should_panic(expected = "finds the wrong interval")]
fn the_suite_fails_an_index_that_does_not_look_ahead() {
    struct Myopic(AnyIndex);

    impl Index for Myopic {
        type Guard<'a> = <AnyIndex as Index>::Guard<'a>;

        fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
            self.0.find(arena, page, reach).filter(|found| found.0.contains(page))
        }

        fn lock(&self, arena: ArenaId, range: PageRange) -> Self::Guard<'_> {
            self.0.lock(arena, range)
        }

        fn check(&self) -> Result<Census, String> {
            self.0.check()
        }
    }

    conformance::check(|sections, arenas| Myopic(AnyIndex::new(Design::Global, sections, arenas)));
}

#[test]
fn alloc_follows_the_same_hints_everywhere() {
    with_each(Design::ALL, &[pages(0, 300), pages(300, 310)], |index| {
        let alloc = |count| alloc(index, A, pages(0, 310), count);
        assert_eq!([alloc(4), alloc(4), alloc(4)], [pages(0, 4), pages(4, 8), pages(8, 12)].map(Some));
        [pages(4, 6), pages(6, 8)].into_iter().for_each(|range| map(index, range, None));
        assert_eq!([alloc(3), alloc(286), alloc(6)], [pages(4, 7), pages(12, 298), pages(300, 306)].map(Some));
        assert_eq!([alloc(5), alloc(0), alloc(u64::MAX)], [None; 3]);
    });
}

/// Each step frees a random one of 64 allocations, and makes another.
#[test]
fn every_design_allocates_the_same_pages_and_mostly_over_what_was_just_freed() {
    let sections = [pages(0, 900), pages(900, 4000)];
    let history = |design, all| {
        let (index, mut rng) = (AnyIndex::new(design, &sections, 1), fastrand::Rng::with_seed(1));
        let mut held = Vec::from_iter((0..64).flat_map(|_| alloc(&index, A, all, rng.u64(1..=16))));
        let step = |_| {
            let place = &mut held[rng.usize(..64)];
            map(&index, *place, None);
            (std::mem::replace(place, alloc(&index, A, all, rng.u64(1..=16)).unwrap()), *place)
        };
        let history = Vec::from_iter((0..5000).map(step));
        index.check().unwrap();
        history
    };
    let overlaps =
        history(Design::default(), sections[1]).into_iter().filter_map(|(freed, got)| freed.intersect(got)).count();
    assert!(overlaps > 4000, "only {overlaps} overlap");
    for (&design, within) in
        Design::ALL[1..].iter().flat_map(|design| [(design, sections[1]), (design, pages(0, 4000))])
    {
        assert!(history(design, within) == history(Design::default(), within), "{design} differs in {within}");
    }
}

/// A search that went a page at a time would take hours.
#[test]
fn i9_alloc_passes_a_huge_interval_at_once() {
    let all = PageRange::new(Gfn::from(0).gpa(), ByteSize::from_pages(1 << 36)).unwrap();
    with_each(Design::ALL, &[all], |index| {
        assert_eq!([alloc(index, A, all, all.pages()), alloc(index, A, all, 1)], [Some(all), None]);
    });
}

#[test]
fn racing_allocations_never_share_a_page() {
    let all = pages(0, 1100);
    with_each(Design::ALL, &[all], |index| {
        let owners = &Vec::from_iter(all.iter().map(|_| AtomicUsize::new(0)));
        let owners = |range: PageRange| range.iter().map(|page| &owners[page.get() as usize]);
        let work = |arena: ArenaId| {
            let (mut rng, mut mine) = (fastrand::Rng::with_seed(arena.0 as u64), Vec::new());
            for round in 0..20_020 {
                if round < 20_000 && mine.len() < 20 && rng.bool() {
                    let got = alloc(index, arena, all, rng.u64(1..5)).expect("there is room");
                    owners(got).for_each(|owners| assert_eq!(owners.fetch_add(1, SeqCst), 0));
                    mine.push(got);
                } else if !mine.is_empty() {
                    let range = mine.swap_remove(rng.usize(..mine.len()));
                    owners(range).for_each(|owners| owners.store(0, SeqCst));
                    index.lock(arena, range).map(range, None);
                }
            }
        };
        scope(|scope| (0..4).for_each(|arena| _ = scope.spawn(move || work(ArenaId(arena)))));
        assert_eq!(index.intervals(A, all).count(), 0);
    });
}

#[test]
fn only_the_global_lock_keeps_distant_ranges_waiting() {
    let designs = Vec::from_iter(Design::ALL.iter().copied().filter(|&design| design != Design::Global));
    with_each(&designs, &[pages(0, 4096)], |index| {
        (0..8).for_each(|block| map(index, pages(block * 512, block * 512 + 5), ONE));
        let _held = index.lock(A, pages(512, 517));
        let far = pages(2048, 2050);
        scope(|scope| _ = scope.spawn(|| index.lock(ArenaId(1), far).map(far, None)));
        assert_eq!(index.get(A, far.first()), None);
    });
}

#[test]
fn trees_fold_what_is_alike() {
    let terabyte = pages(0, 1 << 28);
    with_each(&[Design::Radix, Design::PageTable, Design::PageTableRw], &[terabyte], |index| {
        map(index, terabyte, ONE);
        assert_eq!(index.check().unwrap().linked, 1);
        map(index, pages(5, 6), None);
        assert_eq!(index.check().unwrap().linked, 4);
        map(index, terabyte, None);
        assert_eq!(index.check().unwrap().linked, 1);
    });
}
