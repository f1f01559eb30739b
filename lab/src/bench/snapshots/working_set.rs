//! `restore-working-set`: from nothing until a guest has touched the pages that it touched last time.

use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ByteSize, Paging, WorkingSet};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, VolatileMemory, VolatileSlice};

use super::{Memory, Snapshot, demand, disk, milliseconds, sized};
use crate::bench::memory::on_thread;
use crate::bench::{Better, Contender, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::mapped::Mapped;
use crate::vcpus::native;

const TAG: u128 = 1;

/// Both sides are read through a plain slice, since a guest has no search among regions to make for each access.
trait Flat: Memory {
    fn bytes(&self) -> Result<VolatileSlice<'_>>;
}

impl Flat for AddressSpace {
    fn bytes(&self) -> Result<VolatileSlice<'_>> {
        Ok(self.host_memory().iter().next().context("it has no region")?.as_volatile_slice()?)
    }
}

impl Flat for Mapped {
    fn bytes(&self) -> Result<VolatileSlice<'_>> {
        Ok(self.volatile())
    }
}

struct Recorded<'a> {
    settings: &'a Settings,
    snapshot: Snapshot,
    set: File,
    /// A random eighth of the pages, in the random order of their touches.
    pages: Vec<u64>,
}

impl<'a> Recorded<'a> {
    fn new(settings: &'a Settings, index: Design) -> Result<Self> {
        let ram = sized(settings, 1024);
        let mut pages = Vec::from_iter(ram.addresses());
        fastrand::Rng::with_seed(0).shuffle(&mut pages);
        pages.truncate(pages.len() / 8);
        let (snapshot, set) = (Snapshot::new(disk::file(settings)?, ram, index)?, disk::file(settings)?);
        let (mut config, recorded) = (snapshot.config(Paging::Managed), Self { settings, snapshot, set, pages });
        config.restore.iter_mut().for_each(|restore| restore.record = true);
        let space = native::space(&config)?;
        recorded.touch(&*space, Instant::now())?;
        let (size, touched) = (space.finish_recording(&recorded.set, TAG)?, recorded.pages.len() as u64);
        ensure!(size.pages() == touched, "{size} were recorded, and {} touched", ByteSize::from_pages(touched));
        Ok(recorded)
    }

    /// Reads a word of each page. The other words are checked once the time is taken.
    fn touch(&self, memory: &impl Flat, start: Instant) -> Result<Sample> {
        on_thread(self.settings, || {
            let all = memory.bytes()?;
            self.pages.iter().try_for_each(|&page| all.get_ref::<u64>(page as usize).map(|word| _ = word.load()))?;
            let took = milliseconds(start);
            self.pages.iter().try_for_each(|&start| memory.check(Span { start, pages: 1 })).map(|()| took)
        })
    }

    fn prefetched(&self, paging: Paging) -> Result<Sample> {
        let (config, start) = (self.snapshot.config(paging), Instant::now());
        let space = native::space(&config)?;
        space.prefetch_by_lending(&WorkingSet::open(self.set.try_clone()?, TAG)?)?;
        self.touch(&*space, start)
    }

    fn mapped(&self) -> Result<Sample> {
        let start = Instant::now();
        self.touch(&Mapped::new(&self.snapshot.file)?, start)
    }

    /// Managed paging, file paging and the baseline, each after `prepare` on both files.
    fn contest(&self, prepare: fn(&File) -> Result<()>) -> Result<Vec<Vec<Sample>>> {
        let contender = |paging: Option<Paging>| -> Contender<'_> {
            Box::new(move || {
                [&*self.snapshot.file, &self.set].into_iter().try_for_each(prepare)?;
                paging.map_or_else(|| self.mapped(), |paging| self.prefetched(paging))
            })
        };
        contest(self.settings.repeat, [Some(Paging::Managed), Some(Paging::File), None].map(contender).into())
    }
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let recorded = Recorded::new(settings, index)?;
    let cold = recorded.contest(disk::evict)?;
    // What the last cold run has left would decide the size of the cache's pages, and with it the baseline's time.
    disk::evict(&recorded.snapshot.file)?;
    // Under a hypervisor the first touch of fresh cache is slow, whoever makes it.
    disk::warm(&recorded.snapshot.file).and_then(|()| recorded.mapped())?;
    let warm = recorded.contest(disk::warm)?;
    let row = |variant: &str, samples: &[Vec<Sample>], ours: usize| {
        Row::new(&format!("{name}{variant}"), settings.host_kind, 1, ("ms", Better::Lower), &samples[ours])
            .against([("a private file mapping", &samples[2])])
    };
    let managed = demand(settings, row("", &cold, 0), 3.0);
    let [warm, file_warm] =
        [("/warm", 0), ("/file-warm", 1)].map(|(name, ours)| demand(settings, row(name, &warm, ours), 0.9));
    Ok(vec![managed, warm, row("/file", &cold, 1), file_warm])
}
