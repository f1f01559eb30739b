//! First touch and the metadata, beside what the host kernel does by itself.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use guest_mm::index::Design;
use guest_mm::{ArenaId, ByteSize, RegionKind};

use super::{Better, Contender, Row, Sample, Settings, contest, host};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::native;

const STREAM: ByteSize = ByteSize::from_mib(2048);

pub(super) fn ram(size: ByteSize, index: Design) -> Result<std::sync::Arc<guest_mm::AddressSpace>> {
    native::space(&native::config([(Span::of(size.pages()), RegionKind::Ram)], 1, index.into()))
}

pub(super) fn stream<'m>(size: ByteSize, page: impl Fn(u64) -> &'m [AtomicU64; 512]) -> Duration {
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

/// The quickest of a few runs in a row. A hypervisor below takes free pages back every few seconds, and their first
/// touch is then ten times slower, for whichever side happens to get them.
fn on_warm_pages(run: impl Fn() -> Result<Sample>) -> Result<Sample> {
    const RUNS: usize = 4;
    let samples = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    Ok(samples.into_iter().max_by(|one, other| one.value.total_cmp(&other.value)).expect("there are runs"))
}

pub(super) fn first_touch(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let rate = |took: Duration| Sample::from(STREAM.mib() as f64 / 1024.0 / took.as_secs_f64());
    let ours = || {
        let space = ram(STREAM, index)?;
        let took = on_thread(settings, || Ok(stream(STREAM, |address| native::page(&space, address))))?;
        Ok(rate(took).with("faults_per_op", space.stats()?.faults as f64 / STREAM.pages() as f64))
    };
    let kernel = |huge_pages| {
        let memory = Anonymous::new(STREAM, huge_pages).context("cannot map the baseline's memory")?;
        on_thread(settings, || Ok(rate(stream(STREAM, |address| memory.page(address)))))
    };
    let mut contenders: Vec<Contender<'_>> =
        vec![Box::new(|| on_warm_pages(ours)), Box::new(|| on_warm_pages(|| kernel(false)))];
    if guest_mm::Features::probe().huge_pages {
        contenders.push(Box::new(|| on_warm_pages(|| kernel(true))));
    }
    let samples = contest(settings.repeat, contenders)?;
    // A pager works beside the vCPU.
    let row =
        |name: &str| Row::new(name, settings.host_kind, 1, ("GiB/s", Better::Higher), &samples[0]).with_threads(2);
    let huge = samples.get(2).map(|huge| ("the kernel with huge pages", huge));
    let small = row(name).against([("the kernel with 4 KiB pages", &samples[1])]).at_least(2.0);
    Ok(vec![small, row(&format!("{name}/huge-pages")).against(huge).at_least(0.9)])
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
