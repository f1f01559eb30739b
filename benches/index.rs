//! Each index alone, beside `rangemap` under locks, `crossbeam-skiplist` and a flat array.

mod rivals;

use std::cell::LazyCell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::scope;
use std::time::{Duration, Instant};

use bellows_lab::bench::structures::{self, BASELINES, Maker, Structure, Work};
use criterion::{BenchmarkId, Criterion, Throughput};
use guest_mm::index::Design;

const RIVALS: [(&str, Maker); 2] = [
    ("crossbeam-skiplist", |_| Box::new(rivals::Crossbeam::default())),
    ("flat array", |threads| Box::new(rivals::Flat::new(threads))),
];

/// The time until each thread has taken so many steps.
fn together<Step: FnMut()>(threads: usize, steps: u64, prepare: impl Fn(usize) -> Step + Sync) -> Duration {
    let ready = Barrier::new(threads);
    let work = |thread| {
        let mut step = prepare(thread);
        ready.wait();
        let start = Instant::now();
        (0..steps).for_each(|_| step());
        start.elapsed()
    };
    scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

type Prepare = fn(&dyn Structure, usize) -> Box<dyn FnMut() + '_>;

/// Steps of two operations, on one thread and on two, each time on a fresh structure.
fn changes(criterion: &mut Criterion, name: &str, step: Prepare) {
    let mut group = criterion.benchmark_group(name);
    for (threads, (name, make)) in [1, 2].into_iter().flat_map(|threads| all().map(move |one| (threads, one))) {
        group.throughput(Throughput::Elements(2 * threads as u64));
        group.bench_function(BenchmarkId::new(name, format!("{threads}t")), |bencher| {
            bencher.iter_custom(|steps| {
                let structure = make(threads);
                together(threads, steps, |thread| step(&*structure, thread))
            });
        });
    }
}

fn queries(criterion: &mut Criterion, name: &str, contended: bool) {
    const EXTENTS: u64 = 100_000;
    let mut group = criterion.benchmark_group(name);
    for (name, make) in all() {
        let structure = LazyCell::new(|| {
            let structure = make(2);
            Work::own(&*structure, 0, EXTENTS).populate();
            structure
        });
        group.throughput(Throughput::Elements(1)).bench_function(name, |bencher| {
            let (writer, done) = (Work::own(&**structure, 0, EXTENTS), AtomicBool::new(!contended));
            scope(|scope| {
                scope.spawn(|| {
                    let mut step = writer.map();
                    while !done.load(Relaxed) {
                        step();
                    }
                });
                bencher.iter(Work { thread: 1, ..writer }.query());
                done.store(true, Relaxed);
            });
        });
    }
}

type Make = Box<dyn Fn(usize) -> Box<dyn Structure>>;

fn all() -> impl Iterator<Item = (&'static str, Make)> {
    let index = |&design: &Design| (design.name(), Box::new(move |threads| structures::index(design, threads)) as Make);
    Design::ALL
        .iter()
        .map(index)
        .chain(BASELINES.into_iter().chain(RIVALS).map(|(name, make)| (name, Box::new(make) as Make)))
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    changes(&mut criterion, "map", |structure, thread| Box::new(Work::own(structure, thread, 1000).populate().map()));
    changes(&mut criterion, "map 1 GiB", |structure, thread| {
        Box::new(Work::own(structure, thread, 1000).populate().map_far(1 << 18))
    });
    changes(&mut criterion, "alloc", |structure, thread| Box::new(Work::own(structure, thread, 0).alloc()));
    queries(&mut criterion, "query", false);
    queries(&mut criterion, "query-contended", true);
    criterion.final_summary();
}
