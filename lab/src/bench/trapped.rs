//! Scattered faults that must reach a pager, because their bytes come from a source.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use anyhow::Result;
use guest_mm::index::Design;
use guest_mm::{ArenaId, ByteSize, Gpa, RegionKind, Source};

use super::contents::{Memory, demand, size, sized};
use super::index::RATE;
use super::{Row, Sample, Settings, contest, host};
use crate::program::{PAGE, Span};
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::{Mapped, memory_file};
use crate::vcpus::{handler, native};

/// The baseline's image, with the same time for each read.
struct Image(Arc<Mapped>, Duration);

impl Source for Image {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        std::thread::sleep(self.1);
        for (address, page) in (at.get()..).step_by(PAGE as usize).zip(into.chunks_exact_mut(PAGE as usize)) {
            let words = page.as_chunks_mut().0.iter_mut().zip(self.0.page(address));
            words.for_each(|(bytes, word)| *bytes = word.load(Relaxed).to_ne_bytes());
        }
        Ok(())
    }
}

/// Each thread checks its share of the `pages`. Returns how many all have checked in a second.
fn touch(settings: &Settings, memory: &impl Memory, pages: &[Span], threads: usize) -> Result<Sample> {
    let ready = Barrier::new(threads);
    let work = |thread| {
        let pinned = host::pin(settings, thread);
        ready.wait();
        let start = Instant::now();
        pages.iter().skip(thread).step_by(threads).try_for_each(|&page| memory.check(page))?;
        pinned.map(|()| (start, Instant::now()))
    };
    let times = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..threads).map(|thread| scope.spawn(move || work(thread))));
        threads.into_iter().map(|thread| thread.join().expect("no benchmark panics")).collect::<Result<Vec<_>>>()
    })?;
    let (start, end) = times.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).expect("there is a thread");
    Ok((pages.len() as f64 / (end - start).as_secs_f64()).into())
}

pub(super) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 512);
    let (original, file) = (Anonymous::new(size(ram), false)?, memory_file(size(ram))?);
    original.fill(ram);
    original.write_to(&file)?;
    let image = Arc::new(Mapped::populated(&file)?);
    let mut pages = Vec::from_iter((0..ram.pages).map(|page| ram.part(page, 1)));
    fastrand::Rng::with_seed(1).shuffle(&mut pages);

    let row = |name: &str, pages: &[Span], threads: usize, latency: Duration| {
        let ours = || {
            let region = (ram, RegionKind::Hotplug { slot: ByteSize::BLOCK });
            let space = native::space(&native::config([region], threads, index.into()))?;
            let arena = space.arena(ArenaId(0));
            arena.plug_from(native::range(ram), &arena.add_source(Image(image.clone(), latency)))?;
            let sample = touch(settings, &*space, pages, threads)?;
            Ok(sample.with("faults_per_op", space.stats()?.faults as f64 / pages.len() as f64))
        };
        let in_turn = || {
            let memory = Anonymous::new(size(ram), false)?;
            handler::serving(&memory, &image, latency, || touch(settings, &memory, pages, threads))
        };
        let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(in_turn)])?;
        let row = Row::new(name, settings.host_kind, threads, RATE, &samples[0]).with_threads(threads + 1);
        anyhow::Ok(row.against([("one sleeping userfaultfd thread", &samples[1])]))
    };
    // So few that no block is dense enough for a fault to fill its neighbours.
    let quick = row(name, &pages[..pages.len() / 16], 1, Duration::ZERO)?;
    let slow = row(&format!("{name}/slow-source"), &pages[..pages.len() / 128], 32, Duration::from_millis(1))?;
    Ok(vec![demand(settings, quick, 3.0), demand(settings, slow, 16.0)])
}
