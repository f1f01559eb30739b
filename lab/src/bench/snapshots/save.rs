//! `save-sparse` and `save-again`: a full save of memory that is mostly untouched, and an incremental one of memory that is in use.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use guest_mm::index::Design;
use guest_mm::{ByteSize, Changed, Pace, Restore};

use super::layers::{flip, scattered};
use super::{Memory, config, demand, disk, milliseconds, size, sized};
use crate::bench::{Better, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::Mapped;
use crate::vcpus::native;

const BLOCK: u64 = ByteSize::BLOCK.pages();

/// Every eighth 2 MiB block, from this one on. Those from 0 on are in use.
fn blocks(ram: Span, first: u64) -> impl Iterator<Item = Span> {
    (first..ram.pages / BLOCK).step_by(8).map(move |block| ram.part(block * BLOCK, BLOCK))
}

fn save(settings: &Settings, ram: Span, memory: &impl Memory, write: impl Fn(&File) -> Result<()>) -> Result<Sample> {
    blocks(ram, 0).for_each(|block| memory.fill(block));
    let file = disk::file(settings)?;
    // The file system may still be freeing the last run's file.
    rustix::fs::syncfs(&file)?;
    let start = Instant::now();
    write(&file)?;
    file.sync_all()?;
    let (took, written, saved) = (milliseconds(start), file.metadata()?, Mapped::new(&file)?);
    ensure!(written.len() == size(ram).bytes(), "the file has {} bytes", written.len());
    blocks(ram, 0).try_for_each(|block| saved.check(block))?;
    blocks(ram, 7).try_for_each(|block| saved.check_zeros(block))?;
    Ok(took.with("disk_mib", ByteSize::new(written.blocks() * 512).mib() as f64))
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 4096);
    let ours = || {
        let space = native::space(&config(ram, index))?;
        save(settings, ram, &*space, |file| {
            let capture = space.capture(Pace::Paused)?;
            file.set_len(capture.file_size().bytes())?;
            Ok(capture.write(file, drop).map(drop)?)
        })
    };
    let dense = || {
        let memory = Anonymous::new(size(ram), false)?;
        save(settings, ram, &memory, |file| Ok(memory.write_to(file)?))
    };
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(dense)])?;
    let row = Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), &samples[0]);
    Ok(vec![demand(settings, row.against([("a dense write", &samples[1])]), 5.0)])
}

/// A full save's sample, and that of an increment over it, which is restored and checked afterwards.
fn save_twice(settings: &Settings, ram: Span, index: Design) -> Result<[Sample; 2]> {
    let mut config = config(ram, index);
    let (space, [base, unfinished, own]) = (native::space(&config)?, [(); 3].map(|()| disk::file(settings)));
    let (base, unfinished, own) = (Arc::new(base?), unfinished?, own?);
    let sample = |start, file: &File| {
        file.sync_all()?;
        anyhow::Ok(milliseconds(start).with("disk_mib", ByteSize::new(file.metadata()?.blocks() * 512).mib() as f64))
    };
    space.fill(ram);
    space.track_dirty(true);
    [&*base, &unfinished].into_iter().try_for_each(|file| file.set_len(size(ram).bytes()))?;
    rustix::fs::syncfs(&base)?;
    let start = Instant::now();
    let manifest = Arc::new(space.capture(Pace::Paused)?.write(&base, drop)?);
    let (first, changed) = (sample(start, &base)?, scattered(ram, 1, ram.pages / 100));
    changed.iter().try_for_each(|page| flip(&space, page))?;

    let (start, dirty) = (Instant::now(), space.take_dirty().unwrap_or_default());
    let changes = space.capture_changes(Pace::Paused, manifest.clone(), Changed::Within(&dirty))?;
    let increment = changes.write(&unfinished, &base, drop)?;
    increment.manifest.copy(&unfinished, &own, &config.regions)?;
    drop(unfinished);
    let second = sample(start, &own)?;

    config.restore = Some(Restore::new(increment.start(&manifest).into(), Some(base)));
    let restored = native::space(&config)?;
    restored.apply(&increment, &own)?;
    changed.iter().try_for_each(|page| flip(&restored, page))?;
    restored.check(ram).map(|()| [first, second])
}

pub(in crate::bench) fn again(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let pairs = (0..settings.repeat).map(|_| save_twice(settings, sized(settings, 2048), index));
    let (first, second): (Vec<_>, Vec<_>) = pairs.map(|pair| pair.map(Into::into)).collect::<Result<_>>()?;
    let row = Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), &second);
    Ok(vec![row.against([("a full save", &first)])])
}
