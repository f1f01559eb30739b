//! Cache lines that move on a guest's whole path: from a device's queue and a fault to the page table and the drain.
//!
//! Each vCPU has a balloon, a virtio-mem device and a pager. Each of those counts as a processor of its own, and so does the
//! reclaimer. That is the worse case, in which no vCPU serves its own request.
//! The work is that of the sweeps `balloon` and `hotplug`, but a drain comes before anything is taken back.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellows_devices_traced::balloon::{Balloon, Options};
use bellows_devices_traced::driver::{Link, Ring, Transport, VERSION_1, WRITABLE};
use bellows_devices_traced::mem::{Hotplug, Mem};
use bellows_devices_traced::virtio::{Device, Interrupt, Memory};
use guest_mm::index::Design;
use guest_mm_traced::trace::Trace;
use guest_mm_traced::{AddressSpace, ArenaId, ByteSize, Gpa, RegionKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{Better, Row, Sample, Settings};
use crate::Kind;
use crate::program::{PAGE, PART, Span};
use crate::vcpus::Setup;
use crate::vcpus::traced::{config, range};

const BLOCK: u64 = ByteSize::BLOCK.pages();
/// A ring, and a page for its payload.
const QUEUE_PAGES: u64 = Ring::BYTES / PAGE + 1;
const PLUG: u64 = 0;
const UNPLUG: u64 = 1;
const INFLATE: usize = 0;
const DEFLATE: usize = 1;

/// A paused device, whose thread the trace plays.
struct Played {
    transport: Transport,
    memory: Memory,
    arena: usize,
    rings: Vec<Ring>,
}

/// What one vCPU has.
struct Lane {
    balloon: Played,
    hotplug: Played,
    ballooned: Span,
    plugged: Span,
}

struct Stage {
    space: Arc<AddressSpace>,
    trace: Trace,
    /// Those of the devices come first among the processors, then the pagers, and last the reclaimer.
    arenas: usize,
    requests: u64,
    touches: u64,
    faults: u64,
    trapped: u64,
}

impl Stage {
    fn touch(&mut self, pages: impl Iterator<Item = u64>) -> Result<()> {
        for address in pages {
            let (space, page) = (&self.space, Gpa::new(address).gfn());
            self.touches += 1;
            if space.is_absent(page)? {
                self.faults += 1;
                if let Some(shard) = self.trace.unseen(|| space.trapping_shard(page)) {
                    self.trapped += 1;
                    self.trace.play(self.arenas + shard);
                    space.play_pager(shard, page)?;
                    ensure!(!space.is_absent(page)?, "the pager has not filled {address:#x}");
                }
                space.host_memory().write_obj(0u8, GuestAddress(address))?;
            }
        }
        Ok(())
    }

    /// Starts a device with all that it offers, on queues in `room`.
    fn attach<D: Device + 'static>(
        &mut self,
        arena: usize,
        room: Span,
        build: impl FnOnce(Memory, Arc<Interrupt>) -> std::io::Result<D>,
    ) -> Result<(Played, Arc<D>)> {
        self.touch(room.addresses())?;
        let memory = Memory::new(self.space.clone(), ArenaId(arena), |error| panic!("{error}"));
        let line = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?;
        let (transport, device) = Transport::new(line, |interrupt| build(memory.clone(), interrupt))?;
        device.set_paused(true);
        let ring = |queue| Ring::new(room.part(queue as u64 * QUEUE_PAGES, QUEUE_PAGES).start, 16);
        let rings = Vec::from_iter((0..device.queue_count(device.features())).map(ring));
        ensure!(transport.start(device.features().0 | VERSION_1, &rings), "a device refuses its own features");
        Ok((Played { transport, memory, arena, rings }, device))
    }

    /// Sends `payload`, and returns the status of the reply if there is room for one.
    fn request(&mut self, device: &mut Played, queue: usize, payload: &[u8], reply: Option<u32>) -> Result<u16> {
        let (memory, ring) = (self.space.host_memory(), &mut device.rings[queue]);
        let (at, len) = (ring.base + Ring::BYTES, payload.len() as u32);
        let reply: Option<Link> = reply.map(|room| (at + u64::from(len), room, WRITABLE));
        memory.write_slice(payload, GuestAddress(at))?;
        ring.submit(memory, &Vec::from_iter([(at, len, 0)].into_iter().chain(reply)))?;
        self.requests += 1;
        self.trace.play(device.arena);
        ensure!(device.transport.serve_here(&device.memory, 8) && ring.is_answered(memory)?, "a request has no answer");
        Ok(reply.map_or(Ok(0), |(at, ..)| memory.read_obj(GuestAddress(at)))?)
    }

    fn ask(&mut self, lane: &mut Lane, queue: usize, call: u64) -> Result<()> {
        let pages = lane.ballooned.addresses().step_by(2).flat_map(|page| ((page / PAGE) as u32).to_le_bytes());
        self.request(&mut lane.balloon, queue, &Vec::from_iter(pages), None)?;
        let payload = [call, lane.plugged.start, 1].map(u64::to_le_bytes);
        let status = self.request(&mut lane.hotplug, 0, payload.as_flattened(), Some(10))?;
        ensure!(status == 0, "virtio-mem answered {status} to the request for {}", lane.plugged);
        Ok(())
    }

    fn round(&mut self, lanes: &mut [Lane]) -> Result<Sample> {
        for lane in lanes.iter_mut() {
            self.ask(lane, DEFLATE, PLUG)?;
            self.touch(lane.ballooned.addresses().step_by(2).chain(lane.plugged.addresses()))?;
        }
        lanes.iter_mut().try_for_each(|lane| self.ask(lane, INFLATE, UNPLUG))?;
        self.trace.play(self.arenas + self.space.pager_threads());
        self.space.play_reclaimer()?;

        let counts = self.trace.take();
        let [requests, touches, faults, trapped] =
            [&mut self.requests, &mut self.touches, &mut self.faults, &mut self.trapped]
                .map(|count| std::mem::take(count) as f64);
        // A pager may fill several pages for one fault, so a count of faults would differ between designs.
        let operations = requests + touches;
        Ok(Sample::from(counts.shared as f64 / operations)
            .with("operations", operations)
            .with("host_faults_per_op", faults / operations)
            .with("faults_per_op", trapped / operations)
            .with("lines_per_request", counts.shared as f64 / requests)
            .with("hottest_line_per_op", counts.hottest as f64 / operations))
    }
}

/// The samples of each round but the first, which warms the caches.
fn play(vcpus: usize, setup: Setup, rounds: usize) -> Result<Vec<Sample>> {
    let (part, all) = (PART / PAGE, PART / PAGE * vcpus as u64);
    let [ram, hotplug] = [0, all].map(|first| Span::of(2 * all).part(first, all));
    let regions = [(ram, RegionKind::Ram), (hotplug, RegionKind::Hotplug { slot: ByteSize::BLOCK })];
    let mut config = config(regions, 2 * vcpus, setup);
    // A trace sees no other thread.
    (config.pager_threads, config.reclaim_threads) = (vcpus.try_into().ok(), 1.try_into().ok());
    let (space, trace) = (Arc::new(AddressSpace::played(&config)?), Trace::begin());
    let mut stage = Stage { space, trace, arenas: 2 * vcpus, requests: 0, touches: 0, faults: 0, trapped: 0 };
    let lane = |number: usize| {
        let [ram, region] = [ram, hotplug].map(|region| region.part(number as u64 * part, part));
        let balloon = |memory, line| Balloon::new(Options::default(), memory, line);
        let (balloon, _) = stage.attach(2 * number, ram.part(0, 2 * QUEUE_PAGES), balloon)?;
        let mem = |memory, line| Mem::new(range(region), ByteSize::BLOCK, memory, line);
        let (hotplug, device) = stage.attach(2 * number + 1, ram.part(2 * QUEUE_PAGES, QUEUE_PAGES), mem)?;
        Hotplug::new(vec![device], ByteSize::BLOCK).request(ByteSize::BLOCK);
        Ok(Lane { balloon, hotplug, ballooned: ram.part(BLOCK, BLOCK), plugged: region.part(0, BLOCK) })
    };
    let mut lanes = (0..vcpus).map(lane).collect::<Result<Vec<_>>>().context("cannot start each vCPU's devices")?;
    Ok((0..=rounds).map(|_| stage.round(&mut lanes)).collect::<Result<Vec<_>>>()?.split_off(1))
}

/// The full design beside the global lock.
pub(super) fn shared_lines(settings: &Settings, name: &str, index: Design, vcpus: usize) -> Result<Row> {
    // Each vCPU's devices take about 20 descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let [ours, locked] = [index.into(), Setup::GLOBAL_LOCK].map(|setup| play(vcpus, setup, settings.repeat));
    Ok(Row::new(name, Kind::Traced, vcpus, ("lines/op", Better::Lower), &ours?).against([("a global lock", &locked?)]))
}
