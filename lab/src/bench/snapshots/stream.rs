//! `restore-stream`: reading all of a restored memory in order.

use std::time::{Duration, Instant};

use anyhow::Result;
use guest_mm::Paging;
use guest_mm::index::Design;

use super::{Memory, Snapshot, demand, disk, size, sized};
use crate::bench::memory::on_thread;
use crate::bench::{Better, Row, Sample, Settings, contest};
use crate::program::Span;
use crate::vcpus::kernel::Anonymous;
use crate::vcpus::mapped::Mapped;
use crate::vcpus::{handler, native};

fn read(settings: &Settings, memory: &impl Memory, ram: Span) -> Result<Sample> {
    on_thread(settings, || {
        let start = Instant::now();
        memory.check(ram)?;
        Ok((size(ram).mib() as f64 / 1024.0 / start.elapsed().as_secs_f64()).into())
    })
}

pub(in crate::bench) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let ram = sized(settings, 1024);
    let snapshot = Snapshot::new(disk::file(settings)?, ram, index)?;
    let ours = || {
        disk::warm(&snapshot.file)?;
        let space = native::space(&snapshot.config(Paging::Managed))?;
        Ok(read(settings, &*space, ram)?.with("faults_per_op", space.stats()?.faults as f64 / ram.pages as f64))
    };
    let page_by_page = || {
        let (memory, image) = (Anonymous::new(size(ram), false)?, Mapped::populated(&snapshot.file)?);
        handler::serving(&memory, &image, Duration::ZERO, || read(settings, &memory, ram))
    };
    let samples = contest(settings.repeat, vec![Box::new(ours), Box::new(page_by_page)])?;
    // A pager works beside the vCPU.
    let row = Row::new(name, settings.host_kind, 1, ("GiB/s", Better::Higher), &samples[0]).with_threads(2);
    Ok(vec![demand(settings, row.against([("one thread with 4 KiB copies", &samples[1])]), 8.0)])
}
