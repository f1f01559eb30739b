//! A machine of host threads: the real devices and address space, with no KVM.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use bellows_devices::Registers;
use bellows_devices::arena_calls::ArenaCalls;
use bellows_devices::virtio::Memory;
use guest_mm::{AddressSpace, ArenaId, ByteSize, RegionKind};

use super::driver::Drivers;
use super::virtio::{OwnedMemory, Plot};
use super::{Run, hasten_drains, player, trap};
use crate::program::{Call, Cpu, PAGE, RAM, Span, Station, Status};
use crate::vcpus::native;

const DEVICES: usize = 3;
const BLOCK: u64 = ByteSize::BLOCK.pages();
/// Each vCPU has so many strips, of so many pages. They lie between the other vCPUs' and across
/// the pagers' windows, so that one vCPU's faults race another's requests.
const STRIPS: u64 = 40;
const STRIP: u64 = 5;

/// A thread that makes arena calls as the built-in guest does.
struct Caller {
    space: Arc<AddressSpace>,
    station: Station,
    doorbell: ArenaCalls,
}

impl Cpu for Caller {
    fn number(&self) -> u64 {
        self.station.0
    }

    fn call(&mut self, call: Call, span: Span) -> Result<Span, Status> {
        self.station.arena_call(self, call, span, |record| self.doorbell.write(0, &record.to_le_bytes()))
    }

    fn page(&self, address: u64) -> &[AtomicU64; 512] {
        native::page(&self.space, address)
    }

    fn relax(&self) {
        std::thread::yield_now();
    }
}

/// Starts a run in which threads drive the balloon, three hotplug devices and arena calls. It takes
/// over `SIGBUS` and `SIGSEGV`, so a process can have only one.
pub fn start_native(run: &Arc<Run>) -> Result<()> {
    let (cpus, arenas) = (run.settings.cpus as u64, run.settings.cpus + 2 + DEVICES);
    // After the stations, each vCPU has two whole blocks, and then come the strips.
    let blocks = Span { start: RAM, pages: cpus * 2 * BLOCK };
    let strips = blocks.part(blocks.pages, cpus * STRIPS * STRIP);
    let ram = Span::of(strips.start / PAGE + strips.pages);
    let hotplug: [_; DEVICES] =
        std::array::from_fn(|device| Span { start: (device as u64 + 1) << 32, pages: blocks.pages });
    let pool = Span { start: 1 << 36, pages: run.settings.pool_size(arenas).pages() };
    let pluggable = hotplug.map(|region| (region, RegionKind::Hotplug { slot: ByteSize::BLOCK }));
    let regions = [(ram, RegionKind::Ram)].into_iter().chain(pluggable).chain([(pool, RegionKind::Pool)]);
    let mut config = native::config(regions, arenas, run.settings.index.into());
    hasten_drains(&mut config);
    config.track_dirty = run.settings.saves;

    let on_failure = || {
        let run = run.clone();
        move |error: guest_mm::Error| run.fail(error.into())
    };
    let space = Arc::new(AddressSpace::new(&config, on_failure())?);
    trap::set(run, &space)?;
    let memory =
        |arena| Memory::new(space.clone(), ArenaId(arena), on_failure()).observed_by(Some(run.recorder.clone()));
    let mut devices = run.settings.cpus..;
    let drivers = Arc::new(Drivers::new(&space, &hotplug, || memory(devices.next().expect("it is endless")))?);
    let player = |cpu: u64| {
        let strip = |strip| Plot::new(strips.part((strip * cpus + cpu) * STRIP, STRIP), None);
        let mut plots: Vec<_> = (0..STRIPS).map(strip).collect();
        plots.push(Plot::new(blocks.part(cpu * 2 * BLOCK, 2 * BLOCK), None));
        for (device, region) in hotplug.iter().enumerate() {
            plots.extend([cpu, cpus + cpu].map(|block| Plot::new(region.part(block * BLOCK, BLOCK), Some(device))));
        }
        let doorbell = ArenaCalls::new(memory(cpu as usize), native::range(ram), native::range(pool));
        let caller = Caller { space: space.clone(), station: Station(cpu), doorbell };
        (
            native::vcpu_to_bind(caller),
            Some(OwnedMemory { plots, drivers: drivers.clone(), vcpu: memory(cpu as usize) }),
        )
    };
    player::start(run, space.clone(), config.regions, (0..cpus).map(player).collect());
    Ok(())
}
