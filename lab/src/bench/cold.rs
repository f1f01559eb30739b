//! Eviction, refaults, and a hot set under a limit. The data does not compress, which is the worst case.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ByteSize, RegionKind};

use super::contents::{Memory, demand, size, sized};
use super::{Better, Row, Sample, Settings, contest, disk, host};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::Mapped;
use crate::vcpus::native;

const RATE: (&str, Better) = ("MiB/s", Better::Higher);
const MIB: u64 = ByteSize::from_mib(1).pages();
const SCAN_MIB_PER_SECOND: u32 = 50;

fn space(settings: &Settings, ram: Span, index: Design) -> Result<Arc<AddressSpace>> {
    let space = native::space(&native::config([(ram, RegionKind::Ram)], 1, index.into()))?;
    space.attach_cold_store(disk::file(settings)?, |stall| {
        if let Some(cause) = stall {
            panic!("{cause}")
        }
    })?;
    Ok(space)
}

fn timed(pages: u64, work: impl FnOnce() -> Result<()>) -> Result<Sample> {
    let start = Instant::now();
    work().map(|()| (pages as f64 / MIB as f64 / start.elapsed().as_secs_f64()).into())
}

/// Leaves the pattern in `file` and nowhere in memory, as swapping would, and says how fast that was.
fn write_out(ram: Span, file: &File) -> Result<Sample> {
    let memory = Anonymous::new(size(ram), false)?;
    memory.fill(ram);
    timed(ram.pages, || {
        memory.write_to(file)?;
        disk::evict(file).and_then(|()| Ok(memory.discard(ram)?))
    })
}

pub(super) fn evict(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 1024);
    let ours = || {
        let space = space(settings, ram, index)?;
        space.fill(ram);
        let sample = timed(ram.pages, || Ok(space.evict_all(drop).map(drop)?))?;
        ensure!(space.host_resident()? == ByteSize::ZERO, "some memory has stayed resident");
        space.check(ram).map(|()| sample)
    };
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(|| write_out(ram, &disk::file(settings)?))])?;
    let row = Row::new(name, settings.host_kind, 1, RATE, &samples[0]);
    Ok(vec![demand(settings, row.against([("a write, flush and discard", &samples[1])]), 1.0)])
}

fn read(memory: &impl Memory, parts: &[Span]) -> Result<Sample> {
    timed(parts.iter().map(|part| part.pages).sum(), || parts.iter().try_for_each(|&part| memory.check(part)))
}

pub(super) fn refault(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let (ram, plain) = (sized(settings, 1024), disk::file(settings)?);
    write_out(ram, &plain)?;
    let mut scattered = Vec::from_iter((0..ram.pages).map(|page| ram.part(page, 1)));
    fastrand::Rng::with_seed(1).shuffle(&mut scattered);
    scattered.truncate(scattered.len() / 64);
    let row = |name: &str, parts: &[Span]| {
        let ours = || {
            let space = space(settings, ram, index)?;
            space.fill(ram);
            space.evict_all(drop)?;
            let (sample, stats) = (read(&*space, parts)?, space.stats()?);
            Ok(sample.with("refaults", stats.refaults as f64).with("resident_mib", stats.resident.mib() as f64))
        };
        let mapped = || disk::evict(&plain).and_then(|()| read(&Mapped::new(&plain)?, parts));
        let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(mapped)])?;
        // A pager works beside the vCPU.
        let row = Row::new(name, settings.host_kind, 1, RATE, &samples[0]).with_threads(2);
        anyhow::Ok(row.against([("a private file mapping, cold", &samples[1])]))
    };
    Ok(vec![demand(settings, row(name, &[ram])?, 0.7), row(&format!("{name}/scattered"), &scattered)?])
}

/// Reads and writes random words until `is_over`, and returns how many millions a second. No word changes.
fn work(space: &AddressSpace, hot: Span, is_over: &AtomicBool) -> f64 {
    const BETWEEN_LOOKS: u32 = 1024;
    let pages = Vec::from_iter(hot.addresses().map(|page| space.words(page)));
    let (start, mut rng, mut steps) = (Instant::now(), fastrand::Rng::with_seed(1), 0.0);
    while steps == 0.0 || !is_over.load(Relaxed) {
        for _ in 0..BETWEEN_LOOKS {
            let word = &pages[rng.usize(..pages.len())][rng.usize(..512)];
            word.store(word.load(Relaxed), Relaxed);
        }
        steps += f64::from(BETWEEN_LOOKS);
    }
    steps / start.elapsed().as_secs_f64() / 1e6
}

/// One lap at a steady pace. Returns the MiB a second that it has kept up.
fn scan(space: &AddressSpace, scanned: Span) -> Result<f64> {
    let start = Instant::now();
    for mib in 0..scanned.pages / MIB {
        space.check(scanned.part(mib * MIB, MIB))?;
        std::thread::sleep((Duration::from_secs(mib + 1) / SCAN_MIB_PER_SECOND).saturating_sub(start.elapsed()));
    }
    Ok(size(scanned).mib() as f64 / start.elapsed().as_secs_f64())
}

/// The clock runs from the first touch of the work, so the time in which the hot set proves itself counts.
pub(super) fn hot_set(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let limit = ByteSize::from_mib(if settings.quick { 32 } else { 128 });
    let ram = Span::of(limit.pages() * 9 / 2);
    let (scanned, hot) = (ram.part(0, 4 * limit.pages()), ram.part(4 * limit.pages(), limit.pages() / 2));
    let run = |limit: Option<ByteSize>| {
        let (space, is_over) = (space(settings, ram, index)?, AtomicBool::new(false));
        space.set_limit(limit)?;
        space.fill(ram);
        let (speed, pace) = std::thread::scope(|scope| {
            let worker = scope.spawn(|| host::pin(settings, 0).map(|()| work(&space, hot, &is_over)));
            let pace = scan(&space, scanned);
            is_over.store(true, Relaxed);
            (worker.join().map_err(|_| anyhow!("the worker has panicked")), pace)
        });
        let (speed, pace, resident) = (speed??, pace?, space.host_resident()?);
        ensure!(limit.is_none_or(|limit| resident <= limit), "{resident} is resident, which is over the limit");
        let is_fair = settings.quick || pace >= 0.95 * f64::from(SCAN_MIB_PER_SECOND);
        ensure!(is_fair, "the scan has kept up only {pace:.0} MiB/s: name a folder on a faster disk with --scratch");
        space.check(hot)?;
        Ok(Sample::from(speed).with("scan_mib_s", pace).with("evicted_mib", space.stats()?.evicted.mib() as f64))
    };
    let samples = contest(settings.repeat, vec![Box::new(|| run(Some(limit))), Box::new(|| run(None))])?;
    // With the scan, a pager and the evictor.
    let row = Row::new(name, settings.host_kind, 1, ("M words/s", Better::Higher), &samples[0]).with_threads(4);
    Ok(vec![demand(settings, row.against([("the same without a limit", &samples[1])]), 0.7)])
}
