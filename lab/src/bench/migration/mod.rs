//! `migrate`, `migrate-downtime` and `post-copy-fault`. Every run checks all of its data at the destination.

mod rig;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_migration::{Migration, Mode, Phase, Plan};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ArenaId, ByteSize, Features, PageSet, RegionKind};
use parking_lot::{Mutex, MutexGuard};
use vm_memory::{Bytes, GuestAddress};

use super::contents::{Memory, demand, size, sized};
use super::snapshots::layers::scattered;
use super::{Better, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::native;

/// What the guest of `post-copy-fault` does between two faults.
const THINKING: Duration = Duration::from_micros(200);

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn space(ram: Span, index: Design) -> Result<Arc<AddressSpace>> {
    native::space(&native::config([(ram, RegionKind::Ram)], 1, index.into()))
}

fn filled(ram: Span, used: Span, index: Design) -> Result<Arc<AddressSpace>> {
    space(ram, index).inspect(|space| space.fill(used))
}

/// As `bellows migrate` has it.
fn plan(mode: Mode) -> Plan {
    Plan::new(mode, crate::cores())
}

fn row(settings: &Settings, name: &str, unit: &str, ours: &[Sample]) -> Row {
    Row::new(name, settings.host_kind, 1, (unit, Better::Lower), ours).with_threads(2 * plan(Mode::PreCopy).streams)
}

fn check(memory: &impl Memory, ram: Span, used: Span) -> Result<()> {
    memory.check(used)?;
    // A sample, since reading zeros takes memory.
    let unused = (used.pages..ram.pages).step_by(4099);
    unused.into_iter().try_for_each(|page| memory.check_zeros(ram.part(page, 1)))
}

pub(super) fn whole(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let (ram, huge_pages) = (sized(settings, 4096), Features::probe().huge_pages);
    let compare = |name: &str, used: Span| {
        let ours = || {
            let (from, to) = (filled(ram, used, index)?, space(ram, index)?);
            let times = rig::migrate(plan(Mode::PreCopy), (&from, &Mutex::default()), &to, |_| ())?;
            let sent = ByteSize::new(times.status.memory_bytes).mib() as f64;
            check(&*to, ram, used).map(|()| Sample::from(milliseconds(times.whole)).with("sent_mib", sent))
        };
        let plain = || {
            let (mut from, mut to) = (Anonymous::new(size(ram), huge_pages)?, Anonymous::new(size(ram), huge_pages)?);
            from.fill(used);
            let start = Instant::now();
            rig::stream_all(from.bytes(), to.bytes())?;
            let time = milliseconds(start.elapsed());
            check(&to, ram, used).map(|()| time.into())
        };
        let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(plain)])?;
        anyhow::Ok(row(settings, name, "ms", &samples[0]).against([("all of it over one stream", &samples[1])]))
    };
    Ok(vec![demand(settings, compare(name, ram.part(0, ram.pages / 4))?, 3.0), compare(&format!("{name}/full"), ram)?])
}

pub(super) fn downtime(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 2048);
    let hot = scattered(ram, 1, sized(settings, 16).pages);
    let ours = || {
        let (from, to, turn, is_over) =
            (filled(ram, ram, index)?, space(ram, index)?, Mutex::default(), AtomicBool::new(false));
        let first_words = Vec::from_iter(hot.iter().map(|page| from.words(page.start)[0].load(Relaxed)));
        from.track_dirty(true);
        // It writes as a device does, whose writes are logged without KVM.
        let write = || {
            for (count, page) in (0u64..).zip(hot.iter().cycle()).take_while(|_| !is_over.load(Relaxed)) {
                let Some(running) = turn.try_lock_for(Duration::from_millis(1)) else { continue };
                from.arena(ArenaId(0)).access().write_obj(count, GuestAddress(page.start))?;
                MutexGuard::unlock_fair(running);
            }
            anyhow::Ok(())
        };
        let times = std::thread::scope(|scope| {
            let writer = scope.spawn(write);
            let times = rig::migrate(plan(Mode::PreCopy), (&from, &turn), &to, |_| ());
            is_over.store(true, Relaxed);
            writer.join().expect("no benchmark panics").and(times)
        })?;
        for (page, first) in hot.iter().zip(first_words) {
            let found = to.words(page.start)[0].swap(first, Relaxed);
            ensure!(found == from.words(page.start)[0].load(Relaxed), "a write to {:#x} has been lost", page.start);
        }
        let sample = Sample::from(milliseconds(times.downtime)).with("whole_ms", milliseconds(times.whole));
        to.check(ram).map(|()| sample.with("rounds", times.status.rounds.into()))
    };
    let stopped = || {
        let (from, to) = (filled(ram, ram, index)?, space(ram, index)?);
        let times = rig::migrate(plan(Mode::PreCopy), (&from, &Mutex::default()), &to, |_| ())?;
        to.check(ram).map(|()| milliseconds(times.whole).into())
    };
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(stopped)])?;
    Ok(vec![demand(settings, row(settings, name, "ms", &samples[0]).against([("stop and copy", &samples[1])]), 30.0)])
}

pub(super) fn fault(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 2048);
    let pages = scattered(ram, 1, ram.pages);
    let run = |plan: Plan| {
        let (from, to, mut waits) = (filled(ram, ram, index)?, space(ram, index)?, Vec::new());
        let touch = |migration: &Migration| {
            let is_remote = |page: &&Span| {
                PageSet::from_iter([native::range(**page)]).by_block().any(|it| to.lacking(it).is_some())
            };
            for page in pages.iter().take_while(|_| migration.status().state == Phase::PostCopy).filter(is_remote) {
                let start = Instant::now();
                std::hint::black_box(to.words(page.start)[0].load(Relaxed));
                waits.push(start.elapsed());
                std::thread::sleep(THINKING);
            }
        };
        let times = rig::migrate(plan, (&from, &Mutex::default()), &to, touch)?;
        ensure!(!waits.is_empty(), "the copy was done before the first fault");
        waits.sort();
        let [median, slow] = [50, 99].map(|percent| milliseconds(waits[waits.len() * percent / 100]) * 1e3);
        let sample = Sample::from(slow).with("median_us", median).with("faults", waits.len() as f64);
        to.check(ram).map(|()| sample.with("whole_ms", milliseconds(times.whole)))
    };
    let shared = Plan { streams: 1, express_streams: 0, ..plan(Mode::PostCopy) };
    let samples = contest(settings.repeat, vec![Box::new(|| run(plan(Mode::PostCopy))), Box::new(|| run(shared))])?;
    Ok(vec![demand(
        settings,
        row(settings, name, "µs", &samples[0]).against([("one shared stream", &samples[1])]),
        5.0,
    )])
}
