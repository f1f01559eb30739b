//! Giving scattered pages back, beside the ways of doing that with system calls alone.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use guest_mm::index::Design;
use guest_mm::{ArenaId, ByteSize, Features, Gfn, RegionKind};

use super::contest::median;
use super::memory::{on_thread, ram, stream};
use super::{Better, Row, Sample, Settings, contest, host};
use crate::program::{PAGE, Span};
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::native;

/// What goes into the balloon.
const INFLATED: ByteSize = ByteSize::from_mib(256);
/// The pages that Linux puts into one request.
const REQUEST: usize = 256;

/// Which pages of a resident guest are free.
#[derive(Clone, Copy)]
enum Scatter {
    /// All but a random quarter.
    Random,
    /// Every other one. No two can be joined, and each huge page must be split for half of it.
    Alternate,
}

impl Scatter {
    fn memory(self) -> ByteSize {
        let pages = INFLATED.pages();
        ByteSize::from_pages(if let Self::Random = self { pages * 4 / 3 } else { pages * 2 })
    }

    /// In random order.
    fn pages(self) -> Vec<u32> {
        let step = if let Self::Random = self { 1 } else { 2 };
        let mut pages: Vec<_> = (0..self.memory().pages() as u32).step_by(step).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut pages);
        pages.truncate(INFLATED.pages() as usize);
        pages
    }
}

/// What one inflate took: the median request in microseconds, and all of it in milliseconds.
#[derive(Clone)]
struct Inflate {
    request: Sample,
    all: Sample,
}

/// Hands the pages over, beside a thread that stands for a running vCPU, which a shootdown must interrupt.
fn inflate(
    settings: &Settings,
    pages: Vec<u32>,
    mut request: impl FnMut(&[u32]) -> Result<()> + Send,
    finish: impl FnOnce() -> Result<()> + Send,
) -> Result<Inflate> {
    let (running, done) = (std::sync::Barrier::new(2), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let vcpu = scope.spawn(|| {
            let pinned = host::pin(settings, 1);
            running.wait();
            while !done.load(Relaxed) {
                std::hint::spin_loop();
            }
            pinned
        });
        running.wait();
        let result = on_thread(settings, move || {
            let (start, mut times) = (Instant::now(), Vec::new());
            for pages in pages.chunks(REQUEST) {
                let start = Instant::now();
                request(pages)?;
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
            finish()?;
            let (all, mean) = (start.elapsed().as_secs_f64() * 1e3, times.iter().sum::<f64>() / times.len() as f64);
            Ok(Inflate { request: Sample::from(median(times)).with("mean_us", mean), all: all.into() })
        });
        done.store(true, Relaxed);
        vcpu.join().expect("it does not panic").and(result)
    })
}

fn inflate_ours(settings: &Settings, index: Design, scatter: Scatter) -> Result<Inflate> {
    let space = ram(scatter.memory(), index)?;
    stream(scatter.memory(), |address| native::page(&space, address));
    let request = |pages: &[u32]| {
        let pages: Vec<Gfn> = pages.iter().map(|&page| page.into()).collect();
        ensure!(space.arena(ArenaId(0)).inflate(&pages) == 0, "the balloon refused pages");
        Ok(())
    };
    let mut took = inflate(settings, scatter.pages(), request, || Ok(space.reclaim().map(drop)?))?;
    let left = space.host_resident()?;
    ensure!(left.saturating_add(INFLATED) == scatter.memory(), "the host still backs {left} of {}", scatter.memory());
    let load = space.stats()?.drain_time.as_secs_f64() * 1e3 / took.all.value;
    took.all = took.all.with("reclaimer_load", load);
    Ok(took)
}

/// A baseline. Each sorts a request, joins neighbours, and discards them before the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Eager {
    /// A system call for each run of small pages.
    Firecracker,
    /// One for all runs.
    Vectored,
    /// The same on huge pages, as ours are. It splits each when it first meets it, or else nothing would be freed.
    VectoredHuge,
}

impl Eager {
    fn name(self) -> &'static str {
        match self {
            Self::Firecracker => "Firecracker's method",
            Self::Vectored => "one process_madvise for each request, on 4 KiB pages",
            Self::VectoredHuge => "one process_madvise for each request, on huge pages",
        }
    }

    fn inflate(self, settings: &Settings, scatter: Scatter) -> Result<Inflate> {
        let memory = Anonymous::new(scatter.memory(), self == Self::VectoredHuge)?;
        stream(scatter.memory(), |address| memory.page(address));
        let mut split = BTreeSet::new();
        let request = |pages: &[u32]| {
            let mut pages = pages.to_vec();
            pages.sort_unstable();
            let runs = pages.chunk_by(|a, b| a + 1 == *b);
            let runs =
                Vec::from_iter(runs.map(|run| Span { start: u64::from(run[0]) * PAGE, pages: run.len() as u64 }));
            if self == Self::VectoredHuge {
                let mut fresh = runs.iter().filter(|run| split.insert(run.start / ByteSize::BLOCK.bytes()));
                fresh.try_for_each(|run| memory.split(run.start))?;
            }
            match self {
                Self::Firecracker => runs.into_iter().try_for_each(|run| memory.discard(run))?,
                _ => memory.discard_all(&runs)?,
            }
            Ok(())
        };
        inflate(settings, scatter.pages(), request, || Ok(()))
    }
}

fn balloon(
    settings: &Settings,
    name: &str,
    (index, scatter, baseline): (Design, Scatter, Eager),
    unit: &str,
    part: fn(Inflate) -> Sample,
) -> Result<Row> {
    let (ours, eager) =
        (|| inflate_ours(settings, index, scatter).map(part), || baseline.inflate(settings, scatter).map(part));
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(eager)])?;
    let row = Row::new(name, settings.host_kind, 1, (unit, Better::Lower), &samples[0]);
    // The vCPU, the device and the reclaimer.
    Ok(row.against([(baseline.name(), &samples[1])]).with_threads(3))
}

pub(super) fn inflate_ack(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let work = (index, Scatter::Random, Eager::Firecracker);
    Ok(vec![balloon(settings, name, work, "µs", |took| took.request)?.at_least(10.0)])
}

pub(super) fn reclaim_scattered(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let row = |variant: &str, scatter, baseline| {
        balloon(settings, &format!("{name}{variant}"), (index, scatter, baseline), "ms", |took| took.all)
    };
    let mut rows = vec![
        row("", Scatter::Random, Eager::Firecracker)?.at_least(4.0),
        row("/alternate", Scatter::Alternate, Eager::Firecracker)?,
    ];
    let host = Features::probe();
    if host.vectored_discard {
        let has_frames = host.huge_pages && host.move_pages;
        let alike = if has_frames { Eager::VectoredHuge } else { Eager::Vectored };
        rows.push(row("/vectored", Scatter::Random, alike)?.at_least(1.2));
        rows.push(row("/vectored-small-pages", Scatter::Random, Eager::Vectored)?);
    }
    Ok(rows)
}

/// Each device has an arena and a region of its own, or in `/one-region` half of the same.
pub(super) fn reclaim_parallel(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let (size, pages) = (Scatter::Random.memory(), Scatter::Random.pages());
    let each = size.pages().next_multiple_of(ByteSize::BLOCK.pages());
    let halves = [0, each].map(|first| Span::of(2 * each).part(first, each));
    let run = |regions: &[Span], threads: usize| {
        let mut config = native::config(regions.iter().map(|&region| (region, RegionKind::Ram)), 2, index.into());
        config.reclaim_threads = NonZeroUsize::new(threads);
        let space = native::space(&config)?;
        stream(ByteSize::from_pages(2 * each), |address| native::page(&space, address));
        let device = |number: usize| {
            host::pin(settings, number)?;
            pages.chunks(REQUEST).try_for_each(|request| {
                let first = (halves[number].start / PAGE) as u32;
                let request = Vec::from_iter(request.iter().map(|page| Gfn::from(first + page)));
                ensure!(space.arena(ArenaId(number)).inflate(&request) == 0, "the balloon refused pages");
                Ok(())
            })
        };
        let start = Instant::now();
        std::thread::scope(|scope| {
            let devices = [0, 1].map(|number| scope.spawn(move || device(number)));
            devices.into_iter().try_for_each(|device| device.join().expect("no benchmark panics"))
        })?;
        space.reclaim()?;
        let (took, left) = (start.elapsed(), space.host_resident()?);
        ensure!(left.pages() == 2 * (each - INFLATED.pages()), "the host still backs {left}");
        Ok(Sample::from(2.0 * INFLATED.mib() as f64 / took.as_secs_f64()))
    };
    let row = |name: &str, regions: &[Span]| {
        let samples = contest(settings.repeat, vec![Box::new(|| run(regions, 2)), Box::new(|| run(regions, 1))])?;
        let row = Row::new(name, settings.host_kind, 2, ("MiB/s", Better::Higher), &samples[0]);
        anyhow::Ok(row.against([("one reclaim thread", &samples[1])]))
    };
    Ok(vec![row(name, &halves)?.at_least(1.5), row(&format!("{name}/one-region"), &[Span::of(2 * each)])?])
}
