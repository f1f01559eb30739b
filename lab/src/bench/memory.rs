//! First touch, the balloon and the metadata, beside what the host kernel does by itself.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_mm::index::Design;
use guest_mm::{ArenaId, ByteSize, Gfn, RegionKind};

use super::contest::median;
use super::{Better, Contender, Row, Sample, Settings, contest, host};
use crate::program::{PAGE, Span};
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::native;

const STREAM: ByteSize = ByteSize::from_mib(2048);
/// What goes into the balloon.
const INFLATED: ByteSize = ByteSize::from_mib(256);
/// The pages that Linux puts into one request.
const REQUEST: usize = 256;

fn ram(size: ByteSize, index: Design) -> Result<std::sync::Arc<guest_mm::AddressSpace>> {
    native::space(&native::config([(Span::of(size.pages()), RegionKind::Ram)], 1, index.into()))
}

fn stream<'m>(size: ByteSize, page: impl Fn(u64) -> &'m [AtomicU64; 512]) -> Duration {
    let start = Instant::now();
    Span::of(size.pages()).addresses().for_each(|address| page(address)[0].store(address | 1, Relaxed));
    start.elapsed()
}

/// Runs `work` on a thread of its own, which may be bound to a processor while those that the
/// caller has started are not.
pub(super) fn on_thread<T: Send>(settings: &Settings, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        scope.spawn(|| host::pin(settings, 0).and_then(|()| work())).join().expect("no benchmark panics")
    })
}

pub(super) fn first_touch(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let rate = |took: Duration| Sample::from(STREAM.mib() as f64 / 1024.0 / took.as_secs_f64());
    let ours = || {
        let space = ram(STREAM, index)?;
        let took = on_thread(settings, || Ok(stream(STREAM, |address| native::page(&space, address))))?;
        Ok(rate(took).with("faults_per_op", space.stats()?.faults as f64 / STREAM.pages() as f64))
    };
    let kernel = |huge_pages| -> Contender<'_> {
        Box::new(move || {
            let memory = Anonymous::new(STREAM, huge_pages).context("cannot map the baseline's memory")?;
            on_thread(settings, || Ok(rate(stream(STREAM, |address| memory.page(address)))))
        })
    };
    let mut contenders = vec![Box::new(ours), kernel(false)];
    contenders.extend(guest_mm::Features::probe().huge_pages.then(|| kernel(true)));
    let samples = contest(settings.repeat, contenders)?;
    // A pager works beside the vCPU.
    let row =
        |name: &str| Row::new(name, settings.host_kind, 1, ("GiB/s", Better::Higher), &samples[0]).with_threads(2);
    let huge = samples.get(2).map(|huge| ("the kernel with huge pages", huge));
    let small = row(name).against([("the kernel with 4 KiB pages", &samples[1])]).at_least(2.0);
    Ok(vec![small, row(&format!("{name}/huge-pages")).against(huge)])
}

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
    request: impl Fn(&[u32]) -> Result<()> + Send,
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

/// As Firecracker does it: sort, join neighbours, and discard each run before the reply.
fn inflate_eagerly(settings: &Settings, scatter: Scatter) -> Result<Inflate> {
    let memory = Anonymous::new(scatter.memory(), false)?;
    stream(scatter.memory(), |address| memory.page(address));
    let request = |pages: &[u32]| {
        let mut pages = pages.to_vec();
        pages.sort_unstable();
        let mut runs = pages.chunk_by(|a, b| a + 1 == *b);
        Ok(runs.try_for_each(|run| memory.discard(Span { start: u64::from(run[0]) * PAGE, pages: run.len() as u64 }))?)
    };
    inflate(settings, scatter.pages(), request, || Ok(()))
}

fn balloon(
    settings: &Settings,
    name: &str,
    (index, scatter): (Design, Scatter),
    unit: &str,
    part: fn(Inflate) -> Sample,
) -> Result<Row> {
    let (ours, eager) =
        (|| inflate_ours(settings, index, scatter).map(part), || inflate_eagerly(settings, scatter).map(part));
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(eager)])?;
    let row = Row::new(name, settings.host_kind, 1, (unit, Better::Lower), &samples[0]);
    // The vCPU, the device and the reclaimer.
    Ok(row.against([("Firecracker's method", &samples[1])]).with_threads(3))
}

pub(super) fn inflate_ack(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    Ok(vec![balloon(settings, name, (index, Scatter::Random), "µs", |took| took.request)?.at_least(10.0)])
}

pub(super) fn reclaim_scattered(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let row = |name: &str, scatter| balloon(settings, name, (index, scatter), "ms", |took| took.all);
    Ok(vec![row(name, Scatter::Random)?.at_least(4.0), row(&format!("{name}/alternate"), Scatter::Alternate)?])
}

/// What this process grows by, the host's page tables included, when it builds a space for 256
/// vCPUs and plugs 1 TiB as Linux would. Only a fresh process has no freed memory to hide that.
pub fn metadata_footprint(index: Design) -> Result<ByteSize> {
    let used = || {
        let kib = |name| host::field("/proc/self/status", name)?.trim_end_matches(" kB").parse::<u64>().ok();
        Ok::<_, anyhow::Error>(
            ["RssAnon", "VmPTE"].into_iter().map(kib).sum::<Option<u64>>().context("cannot read /proc/self/status")?
                << 10,
        )
    };
    let (before, slot) = (used()?, ByteSize::from_mib(128));
    let region = Span { start: 4 << 30, pages: ByteSize::from_mib(1 << 20).pages() };
    let space = native::space(&native::config([(region, RegionKind::Hotplug { slot })], 256, index.into()))?;
    for first in (0..region.pages).step_by(slot.pages() as usize) {
        space.arena(ArenaId(0)).plug(native::range(region.part(first, slot.pages())))?;
    }
    ensure!(space.stats()?.plugged.pages() == region.pages, "not all was plugged");
    Ok(ByteSize::new(used()?.saturating_sub(before)))
}
