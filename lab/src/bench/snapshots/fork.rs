//! `fork-pause`: how long a guest stands still for a copy of its memory.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, bail};
use guest_mm::index::Design;
use guest_mm::{ByteSize, Features, Pace};

use super::{Memory, config, demand, milliseconds, size, sized};
use crate::bench::{Better, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::{Mapped, memory_file};
use crate::vcpus::native;

const BLOCK: u64 = ByteSize::BLOCK.pages();

/// From the end of the pause on a thread writes to every block, and the image must show none of that.
fn live(ram: Span, index: Design, huge_pages: bool) -> Result<Sample> {
    let mut config = config(ram, index);
    config.features.huge_pages = huge_pages;
    let (space, image) = (native::space(&config)?, memory_file(size(ram))?);
    if let Some(reason) = space.why_not_live() {
        bail!("there is no live copy here: {reason}");
    }
    space.fill(ram);
    let huge_share = (space.stats()?.huge_frames * BLOCK) as f64 / ram.pages as f64;
    let start = Instant::now();
    let capture = space.capture(Pace::Live)?;
    let pause = milliseconds(start);
    std::thread::scope(|scope| {
        let blocks = (0..ram.pages / BLOCK).rev().map(|block| ram.part(block * BLOCK, BLOCK));
        scope.spawn(|| blocks.for_each(|block| space.words(block.start)[0].store(0, Relaxed)));
        capture.write(&image, drop)
    })?;
    let copy = milliseconds(start).value;
    Mapped::new(&image)?.check(ram)?;
    Ok(pause.with("copy_ms", copy).with("huge_share", huge_share))
}

fn paused(ram: Span, huge_pages: bool) -> Result<Sample> {
    let (memory, image) = (Anonymous::new(size(ram), huge_pages)?, memory_file(size(ram))?);
    memory.fill(ram);
    let start = Instant::now();
    memory.write_to(&image)?;
    let pause = milliseconds(start);
    Mapped::new(&image)?.check(ram).map(|()| pause)
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 2048);
    let row = |name: &str, huge_pages| {
        let (ours, plain) = (|| live(ram, index, huge_pages), || paused(ram, huge_pages));
        let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(plain)])?;
        let row = Row::new(name, settings.host_kind, 1, ("ms", Better::Lower), &samples[0]);
        anyhow::Ok(demand(settings, row.against([("pause and copy", &samples[1])]), 30.0))
    };
    Ok(vec![row(name, Features::probe().huge_pages)?, row(&format!("{name}/small-pages"), false)?])
}
