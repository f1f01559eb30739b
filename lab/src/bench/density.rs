//! `density`, `pool-shift` and `wake`: guests in one pool, which are address spaces of this process. Every run checks its data.

use std::fs::File;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_pool::{Guest, Pool, Reading, Terms};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ByteSize, Config, Pace, Paging, RegionKind, Restore};
use parking_lot::{Condvar, Mutex};

use super::contents::{Memory, demand, size};
use super::snapshots::{layers::scattered, milliseconds};
use super::{Better, Row, Sample, Settings, contest, disk};
use crate::program::Span;
use crate::vcpus::mapped::{Mapped, memory_file};
use crate::vcpus::native;

/// For a space's threads and tables. The host's own count decides whether the clones fit.
const OVERHEAD: ByteSize = ByteSize::from_mib(1);
/// One clone in so many is busy.
const BUSY: usize = 10;
/// Of their free speed.
const LEAST_SPEED: f64 = 0.8;
const TRIAL: Duration = Duration::from_millis(600);
const PHASE: Duration = Duration::from_secs(2);

/// The code, tables and text of this program, which compress as a guest's do.
static CORPUS: LazyLock<Vec<[u64; 512]>> = LazyLock::new(|| {
    let bytes = std::fs::read("/proc/self/exe").expect("a program can read itself");
    let page = |bytes: &[u8; 4096]| std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
    bytes.as_chunks().0.iter().take(2048).map(page).collect()
});

/// Each word of a page, with the one that it is to hold. The first tells pages and writers apart.
fn words(memory: &impl Memory, address: u64, writer: u64) -> impl Iterator<Item = (&AtomicU64, u64)> {
    let model = &CORPUS[(address >> 12) as usize % CORPUS.len()];
    memory.words(address).iter().zip([address | writer].into_iter().chain(model[1..].iter().copied()))
}

fn write(memory: &impl Memory, span: Span, writer: u64) {
    span.addresses().flat_map(|page| words(memory, page, writer)).for_each(|(word, value)| word.store(value, Relaxed));
}

/// [`write`], as the work of a [`Monitor::run`].
fn fill(memory: &impl Memory, span: Span, writer: u64) -> Result<()> {
    write(memory, span, writer);
    Ok(())
}

fn check(memory: &impl Memory, span: Span, writer: u64) -> Result<()> {
    let is_wrong = |&page: &u64| {
        words(memory, page, writer).fold(0, |wrong, (word, value)| wrong | word.load(Relaxed) ^ value) != 0
    };
    span.addresses().find(is_wrong).map_or(Ok(()), |page| anyhow::bail!("the page at {page:#x} has changed"))
}

fn mib(settings: &Settings, mib: u64) -> Span {
    Span::of(ByteSize::from_mib(if settings.quick { mib / 8 } else { mib }).pages())
}

/// What a monitor is to its pool.
struct Monitor {
    space: Arc<AddressSpace>,
    store: File,
    ram: Span,
    image: ByteSize,
    shortage: Arc<(Mutex<bool>, Condvar)>,
    /// In nanoseconds, for which a thread has played its vCPU.
    worked: AtomicU64,
}

impl Monitor {
    fn new(settings: &Settings, config: &Config, ram: Span) -> Result<Arc<Self>> {
        let (space, store, shortage) =
            (native::space(config)?, disk::file(settings)?, Arc::<(Mutex<bool>, Condvar)>::default());
        space.attach_cold_store(store.try_clone()?, |stall| assert!(stall.is_none(), "{stall:?}"))?;
        let told = shortage.clone();
        space.on_shortage(move || (*told.0.lock(), _) = (true, told.1.notify_one()));
        Ok(Arc::new(Self { image: space.stats()?.image, space, store, ram, shortage, worked: 0.into() }))
    }

    fn join(self: &Arc<Self>, pool: &Pool<Member>) -> Result<()> {
        let terms = Terms { floor: ByteSize::ZERO, weight: NonZeroU32::MIN, overhead: OVERHEAD };
        self.space.set_limit(Some(AddressSpace::MIN_LIMIT))?;
        let admitted = pool.admit(vec![(Member(self.clone()), terms)], ByteSize::ZERO, |_, _| false)?;
        Ok(self.space.set_limit(Some(admitted.shares[0])).and_then(|()| self.space.evict_ahead(true))?)
    }

    /// Does `work` on each MiB of `span`.
    fn run(&self, span: Span, mut work: impl FnMut(&AddressSpace, Span) -> Result<()>) -> Result<()> {
        (0..span.pages).step_by(256).try_for_each(|first| {
            let (start, result) = (Instant::now(), work(&self.space, span.part(first, 256)));
            self.worked.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
            result
        })
    }

    fn cached_store(&self) -> Result<ByteSize> {
        Ok(Mapped::new(&self.store)?.cached()?)
    }
}

struct Member(Arc<Monitor>);

impl Guest for Member {
    fn read(&self, waits: bool) -> Result<Option<Reading>> {
        let Monitor { space, shortage, ram, image, worked, .. } = &*self.0;
        if waits {
            let mut is_short = shortage.0.lock();
            shortage.1.wait_while_for(&mut is_short, |it| !std::mem::take(it), Duration::from_secs(1));
        }
        let stats = space.stats()?;
        Ok(Some(Reading {
            share: stats.limit,
            bound: stats.bound.unwrap_or_default(),
            most: AddressSpace::limit_for(size(*ram)),
            private: stats.private(),
            shared: stats.shared,
            cold: stats.cold,
            waking: stats.waking,
            overhead: OVERHEAD,
            layers: Some(vec![(0, *image)]),
            stalled: stats.stalled_for,
            shortages: stats.shortages,
            cpu: Duration::from_nanos(worked.load(Relaxed)),
            is_stuck: false,
        }))
    }

    fn set_share(&self, share: ByteSize) -> Result<()> {
        Ok(self.0.space.set_limit(Some(share))?)
    }

    fn hibernate(&self) -> Result<()> {
        Ok(self.0.space.evict_all(drop).map(drop)?)
    }
}

/// This process's anonymous memory and page tables, in bytes.
fn own_memory() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kib =
        |name| status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    kib("RssAnon:")
        .zip(kib("VmPTE:"))
        .map(|(pages, tables)| (pages + tables) << 10)
        .context("the host tells nothing of our memory")
}

/// A parent's image, and what each clone does on it.
struct Family {
    config: Config,
    image: Arc<File>,
    ram: Span,
    own: Span,
    budget: ByteSize,
}

/// The threads of busy clones, each of which reads and writes random words of its own memory. No word changes.
#[derive(Default)]
struct Busy {
    steps: AtomicU64,
    is_over: AtomicBool,
}

impl Busy {
    fn work(&self, memory: &impl Memory, own: Span, worked: &AtomicU64) {
        let (pages, mut dice) = (Vec::from_iter(own.addresses().map(|page| memory.words(page))), fastrand::Rng::new());
        while !self.is_over.load(Relaxed) {
            let start = Instant::now();
            for _ in 0..4096 {
                let word = &pages[dice.usize(..pages.len())][dice.usize(..512)];
                word.store(word.load(Relaxed), Relaxed);
            }
            worked.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
            self.steps.fetch_add(1, Relaxed);
        }
    }

    /// Of all together, while each of `memories` has a thread.
    fn speed<M: Memory>(own: Span, memories: &[(&M, &AtomicU64)]) -> f64 {
        let this = &Self::default();
        std::thread::scope(|scope| {
            memories.iter().for_each(|&(memory, worked)| _ = scope.spawn(move || this.work(memory, own, worked)));
            // A clone that was idle first gets its memory back.
            std::thread::sleep(2 * TRIAL);
            let (start, before) = (Instant::now(), this.steps.load(Relaxed));
            std::thread::sleep(TRIAL);
            this.is_over.store(true, Relaxed);
            (this.steps.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64()
        })
    }
}

impl Family {
    fn new(settings: &Settings, index: Design) -> Result<Self> {
        let (ram, budget) = (mib(settings, 256), size(mib(settings, 1024)));
        let (mut config, image) =
            (native::config([(ram, RegionKind::Ram)], 1, index.into()), Arc::new(memory_file(size(ram))?));
        let parent = native::space(&config)?;
        write(&*parent, ram, 0);
        let manifest = parent.capture(Pace::Paused)?.write(&image, drop)?;
        (config.paging, config.restore) =
            (Some(Paging::SharedImage), Some(Restore::new(manifest.into(), Some(image.clone()))));
        Ok(Self { config, image, ram, own: ram.part(0, mib(settings, 32).pages), budget })
    }

    /// It looks at each page of its parent's, as a guest that has run for a while has.
    fn visit(&self, memory: &impl Memory, span: Span) -> Result<()> {
        ensure!(
            span.addresses().all(|page| memory.words(page)[0].load(Relaxed) == page),
            "a page of the parent's has changed"
        );
        Ok(())
    }

    fn mapped_clone(&self, number: u64) -> Result<Mapped> {
        let clone = Mapped::new(&self.image)?;
        self.visit(&clone, self.ram)?;
        write(&clone, self.own, number);
        Ok(clone)
    }

    fn fits(&self, before: u64, more: ByteSize) -> Result<bool> {
        Ok(own_memory()?.saturating_sub(before) + size(self.ram).bytes() + more.bytes() <= self.budget.bytes())
    }

    /// Private mappings. With `swaps`, the idle ones are told to go to swap, as a perfect manager would have it.
    fn mapped(&self, swaps: bool) -> Result<Sample> {
        let (before, mut clones) = (own_memory()?, Vec::new());
        loop {
            let clone = self.mapped_clone(1 + clones.len() as u64)?;
            (swaps && !clones.len().is_multiple_of(BUSY)).then(|| clone.page_out(size(self.own))).transpose()?;
            if !self.fits(before, ByteSize::ZERO)? {
                return (1..)
                    .zip(&clones)
                    .try_for_each(|(number, it)| check(it, self.own, number))
                    .map(|()| (clones.len() as f64).into());
            }
            clones.push(clone);
        }
    }

    fn free_speed(&self, count: usize) -> Result<f64> {
        let (clones, worked) =
            ((0..count).map(|_| self.mapped_clone(1)).collect::<Result<Vec<_>>>()?, AtomicU64::default());
        Ok(Busy::speed(self.own, &Vec::from_iter(clones.iter().map(|clone| (clone, &worked)))))
    }

    /// Adds ten clones at a time, until they pass the budget, the pool refuses one, or the busy ones are too slow.
    /// A quick run has no target, and so demands no speed.
    fn pooled(&self, settings: &Settings) -> Result<Sample> {
        let (before, pool) = (own_memory()?, Pool::new(self.budget, Vec::new())?);
        let (mut clones, mut best) = (Vec::<Arc<Monitor>>::new(), Sample::from(0.0));
        'more: loop {
            for _ in 0..BUSY {
                let (clone, number) = (Monitor::new(settings, &self.config, self.ram)?, 1 + clones.len() as u64);
                if clone.join(&pool).is_err() {
                    break 'more;
                }
                clone.run(self.ram, |space, part| self.visit(space, part))?;
                clone.run(self.own, |space, part| fill(space, part, number))?;
                clones.push(clone);
            }
            let busy = Vec::from_iter(clones.iter().step_by(BUSY).map(|it| (&*it.space, &it.worked)));
            busy.iter().for_each(|(space, _)| space.wake());
            let speed = Busy::speed(self.own, &busy);
            let cached = clones.iter().map(|it| it.cached_store()).sum::<Result<ByteSize>>()?;
            let (fits, used) =
                (self.fits(before, cached)?, own_memory()?.saturating_sub(before) + size(self.ram).bytes());
            let speed = speed / self.free_speed(busy.len())?;
            if !fits || speed < LEAST_SPEED && !settings.quick {
                best = best.with("next_speed", speed).with("next_used_mib", (used >> 20) as f64);
                break;
            }
            let stats = clones[1].space.stats()?;
            best = Sample::from(clones.len() as f64).with("speed", speed).with("used_mib", (used >> 20) as f64);
            best = best
                .with("store_cache_mib", cached.mib() as f64)
                .with("compression", stats.cold.bytes() as f64 / stats.stored.bytes().max(1) as f64);
        }
        drop(pool);
        for (number, clone) in (1..).zip(clones) {
            clone.space.set_limit(None)?;
            check(&*clone.space, self.own, number)?;
        }
        Ok(best)
    }
}

/// It runs once, since a run takes minutes and ends at a count.
pub(super) fn density(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let family = Family::new(settings, index)?;
    let (ours, mapped) = (family.pooled(settings)?, vec![family.mapped(false)?]);
    let row = |name: &str, sample| {
        let row = Row::new(name, settings.host_kind, 1, ("clones", Better::Higher), &[sample]);
        row.against([("private mappings of one snapshot", &mapped)])
    };
    let has_swap = ByteSize::new(rustix::system::sysinfo().freeswap) > ByteSize::new(8 * family.budget.bytes());
    let swapped = has_swap.then(|| family.mapped(true)).transpose()?;
    Ok([demand(settings, row(name, ours), 4.0)]
        .into_iter()
        .chain(swapped.map(|it| row(&format!("{name}/swap"), it)))
        .collect())
}

pub(super) fn shift(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let (ram, budget, phase) =
        (mib(settings, 384), size(mib(settings, 512)), if settings.quick { PHASE / 4 } else { PHASE });
    let run = |is_pooled: bool| {
        let (pool, config) =
            (Pool::new(budget, Vec::new())?, native::config([(ram, RegionKind::Ram)], 1, index.into()));
        let guests = [Monitor::new(settings, &config, ram)?, Monitor::new(settings, &config, ram)?];
        for guest in &guests {
            if is_pooled {
                guest.join(&pool)?
            } else {
                guest.space.set_limit(Some(ByteSize::new(budget.bytes() / 2)))?
            }
            guest.run(ram, |space, part| fill(space, part, 1))?;
        }
        let (start, mut done) = (Instant::now(), 0.0);
        for (turn, guest) in (1..=4).zip(guests.iter().cycle()) {
            // Its work comes with input.
            guest.space.wake();
            for first in (0..ram.pages).step_by(256).cycle().take_while(|_| start.elapsed() < turn * phase) {
                guest.run(ram.part(first, 256), |space, part| check(space, part, 1))?;
                done += 1.0;
            }
        }
        Ok(Sample::from(done / start.elapsed().as_secs_f64()))
    };
    let samples = contest(settings.repeat, vec![Box::new(|| run(true)), Box::new(|| run(false))])?;
    let row = Row::new(name, settings.host_kind, 1, ("MiB/s", Better::Higher), &samples[0]).with_threads(4);
    Ok(vec![demand(settings, row.against([("the same budget, split evenly", &samples[1])]), 2.0)])
}

pub(super) fn wake(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = mib(settings, 1024);
    let used = scattered(ram, 1, mib(settings, 64).pages);
    let run = |prefetches: bool| {
        let guest = Monitor::new(settings, &native::config([(ram, RegionKind::Ram)], 1, index.into()), ram)?;
        write(&*guest.space, ram, 1);
        let sleep_and_work = || {
            guest.space.evict_all(drop)?;
            let start = Instant::now();
            prefetches.then(|| guest.space.wake());
            used.iter().try_for_each(|&page| check(&*guest.space, page, 1)).map(|()| milliseconds(start))
        };
        let first = sleep_and_work()?;
        Ok(sleep_and_work()?
            .with("first_wake_ms", first.value)
            .with("resident_mib", guest.space.stats()?.resident.mib() as f64))
    };
    let samples = contest(settings.repeat, vec![Box::new(|| run(true)), Box::new(|| run(false))])?;
    let row = Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), &samples[0]).with_threads(4);
    Ok(vec![demand(settings, row.against([("faulting it in on demand", &samples[1])]), 5.0)])
}
