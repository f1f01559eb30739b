//! A model of how far faults, inflates and plugs scale.
//!
//! One thread does the work until it is finished, and the address space times the steps that would exclude every other
//! thread. If those are a share `s` of the time, then `1 / s` cores keep them busy all the time, and more add nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use guest_mm::index::Design;
use guest_mm::{AddressSpace, ArenaId, ByteSize, Gfn, RegionKind};

use super::contents::{Memory, sized};
use super::{Better, Row, Sample, Settings};
use crate::Kind;
use crate::program::{PAGE, Span};
use crate::vcpus::native;

const CORES: usize = 256;
/// What one thread cannot show: under contention, a lock and what it guards each come from another core's cache.
const HANDOVER: Duration = Duration::from_nanos(2 * 150);
/// The pages that Linux puts into one request.
const REQUEST: usize = 256;

/// The cores at which our own serial steps saturate, and those at which the host's do.
fn measure(space: &AddressSpace, work: impl FnOnce() -> Result<()>) -> Result<[Sample; 2]> {
    let (before, start) = (space.stats()?, Instant::now());
    work()?;
    let (took, after) = (start.elapsed(), space.stats()?);
    let switches = after.delegations + after.recalls - before.delegations - before.recalls;
    let ours = after.serial_time - before.serial_time + HANDOVER * switches as u32;
    let hosts = after.host_serial_time - before.host_serial_time;
    ensure!(
        !ours.is_zero() && !hosts.is_zero(),
        "this host lets the kernel fill no block, so each fault takes a pager"
    );
    Ok([ours, hosts]
        .map(|serial| Sample::from(took.div_duration_f64(serial)).with("share", serial.div_duration_f64(took))))
}

/// Fault, inflate and plug, one after the other on a fresh space.
fn run(all: Span, index: Design) -> Result<[[Sample; 2]; 3]> {
    let mut config = native::config([(all, RegionKind::Hotplug { slot: ByteSize::BLOCK })], CORES, index.into());
    // As on a host with so many cores, since starting a drain's helpers is serial too.
    config.reclaim_threads = CORES.try_into().ok();
    let space = native::space(&config)?;
    let (arena, reclaim) = (space.arena(ArenaId(0)), || Ok(space.reclaim().map(drop)?));
    let blocks = || (0..all.pages).step_by(512).map(|first| all.part(first, ByteSize::BLOCK.pages()));
    let mut pages = Vec::from_iter(all.addresses());
    fastrand::Rng::with_seed(1).shuffle(&mut pages);

    let plug = measure(&space, || {
        for block in blocks() {
            arena.plug(native::range(block))?;
            block.addresses().for_each(|page| space.words(page)[0].store(1, Relaxed));
        }
        blocks().try_for_each(|block| arena.unplug(native::range(block)))?;
        reclaim()
    })?;
    arena.plug(native::range(all))?;
    let fault = measure(&space, || {
        pages.iter().for_each(|&page| space.words(page)[0].store(1, Relaxed));
        Ok(())
    })?;
    let inflate = measure(&space, || {
        for request in pages[..pages.len() / 4 * 3].chunks(REQUEST) {
            let request = Vec::from_iter(request.iter().map(|page| Gfn::from((page / PAGE) as u32)));
            ensure!(arena.inflate(&request) == 0, "the balloon refused pages");
        }
        reclaim()
    })?;
    Ok([fault, inflate, plug])
}

pub(super) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let runs = (0..settings.repeat).map(|_| run(sized(settings, 1024), index)).collect::<Result<Vec<_>>>()?;
    let rows = |(place, work): (usize, &str)| {
        let [ours, hosts] = [(0, ""), (1, "-host")].map(|(whose, suffix)| {
            let samples = Vec::from_iter(runs.iter().map(|run| run[place][whose].clone()));
            Row::new(&format!("{name}/{work}{suffix}"), Kind::Model, 1, ("cores", Better::Higher), &samples)
        });
        [if settings.quick { ours } else { ours.reaching(CORES as f64) }, hosts]
    };
    Ok(["fault", "inflate", "plug"].into_iter().enumerate().flat_map(rows).collect())
}
