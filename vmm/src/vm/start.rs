//! From a configuration to a running guest.

use std::io::Write;
use std::sync::Arc;

use bellows_agent::protocol::{IDENTITY_PORTS, SERVICE};
use bellows_arch::{BootPlan, Entry, layout};
use bellows_confine::process::Lossy;
use bellows_confine::roles::{self, Role};
use bellows_devices::{Bus, Output, Overflow};
use guest_mm::{AddressSpace, ArenaId, ByteSize, Gpa, PageRange, PageSet};
use parking_lot::Mutex;

use super::boot_timer::BootTimer;
use super::control::Control;
use super::devices::{Devices, Parts};
use super::disks::Images;
use super::generation::{self, Generation};
use super::identity::Identity;
use super::limit::ColdStore;
use super::machine::{Machine, Starters, apply_msrs};
use super::memory::{self, Arenas};
use super::pause::RunState;
use super::pmem::MappedFile;
use super::service::Service;
use super::state::{MachineState, Processors};
use super::vcpu::{SharedByVcpus, Vcpu};
use super::{Lineage, Options, Vm, pmem, slots};
use crate::Error;
use crate::config::{ConfigError, VmConfig};
use crate::error::host_call;
use crate::kvm::Counters;

/// Where a guest's first instruction comes from.
enum Origin<'a> {
    Boot(Box<BootPlan>, Starters),
    Saved { state: &'a MachineState, clock_realtime: bool },
}

impl Origin<'_> {
    fn boot(config: &VmConfig, options: &mut Options, starters: Starters) -> Result<Self, Error> {
        Ok(Self::Boot(config.plan(options.resources, std::mem::take(&mut options.overlay))?.into(), starters))
    }
}

fn load(plan: BootPlan, space: &AddressSpace, tables: bellows_arch::Machine<'_>) -> Result<Entry, Error> {
    for range in plan.footprint() {
        let pages = PageRange::new(Gpa::new(range.start), ByteSize::new(range.end - range.start));
        space.arena(ArenaId(0)).populate(pages.expect("they are whole pages"))?;
    }
    Ok(plan.load(space.host_memory(), tables).map_err(ConfigError::from)?)
}

impl Vm {
    /// Boots a guest. After an error no instruction of it has run, and nothing is left behind.
    pub fn start(config: &VmConfig, options: Options) -> Result<Self, Error> {
        Self::paused(config, options).inspect(Self::resume)
    }

    /// The same, but the guest's first instruction waits for [`Self::resume`].
    pub(crate) fn paused(config: &VmConfig, mut options: Options) -> Result<Self, Error> {
        let origin = Origin::boot(config, &mut options, Starters::First)?;
        Self::assemble(config, options, origin, |_| Ok(PageSet::default())).and_then(Self::with_threads)
    }

    /// A paused VM that goes on where a saved one was. `prepare` gives the new address space its
    /// contents, before anything touches it, and returns resident pages that the guest is about to use.
    /// With `clock_realtime` the guest's clock leaps by the time since the save.
    pub(crate) fn from_saved(
        config: &VmConfig,
        options: Options,
        state: &MachineState,
        clock_realtime: bool,
        prepare: impl FnOnce(&AddressSpace) -> Result<PageSet, Error>,
    ) -> Result<Self, Error> {
        config.check_whole()?;
        state.check_fit(config)?;
        Self::assemble(config, options, Origin::Saved { state, clock_realtime }, prepare).and_then(Self::with_threads)
    }

    fn with_threads((mut vm, vcpus): (Self, Vec<Vcpu>)) -> Result<Self, Error> {
        for vcpu in vcpus {
            // Kata Containers finds these threads by Firecracker's name, to put them under a pod's limits.
            let thread = roles::spawn(Role::Vcpu, format!("fc_vcpu {}", vcpu.number), || vcpu.bind().run());
            vm.vcpus.push(thread.map_err(host_call("start a vCPU's thread"))?);
        }
        Ok(vm)
    }

    /// A VM whose vCPUs all begin at the entry, and run only when the caller's own threads run them.
    /// It cannot be paused.
    pub(crate) fn with_loose_vcpus(config: &VmConfig, mut options: Options) -> Result<(Self, Vec<Vcpu>), Error> {
        let origin = Origin::boot(config, &mut options, Starters::All)?;
        Self::assemble(config, options, origin, |_| Ok(PageSet::default())).inspect(|(vm, _)| vm.control.resume())
    }

    fn assemble(
        config: &VmConfig,
        options: Options,
        origin: Origin<'_>,
        prepare: impl FnOnce(&AddressSpace) -> Result<PageSet, Error>,
    ) -> Result<(Self, Vec<Vcpu>), Error> {
        let resources = options.resources;
        let timer = options.boot_timer.then(BootTimer::new);
        let (topology, regions) = (config.topology()?, memory::regions(config));
        let drives = config.drives_with_images();
        let (images, disks) = Images::new(&drives, resources.disks(&drives, &options.saved_disks)?)?;
        let open_pmem = || config.pmem.iter().map(|section| resources.pmem(section)).collect();
        let pmem = options.pmem.map_or_else(open_pmem, Ok)?;
        let saved = if let Origin::Saved { state, .. } = origin { Some(state) } else { None };
        let files = pmem::ranges(config, &regions, &pmem, saved)?;
        let highest = files.iter().copied().max_by_key(|file| file.end()).unwrap_or(regions[regions.len() - 1].range);
        let mut backends = options.backends.adapted_to(config, resources)?;
        let (console, overflow) = match config.serial.as_ref().and_then(|serial| serial.serial_out_path.as_ref()) {
            Some(path) => (Box::new(Lossy(resources.sink("console", path)?)) as Box<dyn Write + Send>, Overflow::Drop),
            None => (options.console, options.console_overflow),
        };
        let kvm = options.host.open_kvm()?;
        let machine = Machine::new(&kvm, topology, highest)?;
        let (processors, template) = match origin {
            Origin::Boot(..) => {
                let template = machine.template(config)?;
                (Processors::new(&kvm, &machine, &template)?, template)
            }
            Origin::Saved { state, .. } => (Processors::saved(&kvm, &machine, state)?, Default::default()),
        };
        let control = Arc::new(Control::new(options.on_exit));
        let window = pmem::window(config, &regions, &files, machine.limit);
        let mut arenas = Arenas::new(config, regions, window, options.instruments, &control)?;
        let cold_store = ColdStore::new(config, resources, options.is_clone, &arenas.space, &control)?;
        let shortage = Arc::new(tokio::sync::Notify::new());
        let told = shortage.clone();
        arenas.space.on_shortage(move || told.notify_one());
        let (filled, alarm) = (Arc::new(tokio::sync::Notify::new()), Arc::<super::sizing::Alarm>::default());
        let (told, rung) = (filled.clone(), alarm.clone());
        arenas.space.on_fill(move || {
            told.notify_waiters();
            rung.ring();
        });
        let working_set = prepare(&arenas.space)?;
        // Memory goes first: with the chipset in place, each new slot waits for a grace period.
        let logs_writes = config.machine.track_dirty_pages || options.layers.depth() > 0;
        arenas.space.track_dirty(logs_writes);
        slots::map_all(&machine.fd, &arenas.space, logs_writes).map_err(host_call("give KVM the guest's memory"))?;
        let mut mapped = Vec::new();
        for (section, file) in config.pmem.iter().zip(pmem.into_iter().zip(files)) {
            mapped.push(MappedFile::new((&machine.fd, &arenas.space), section, file, &mapped)?);
        }
        machine.add_chipset()?;

        let console = Output::new(console, overflow, options.on_console_error).map_err(host_call("start a thread"))?;
        let console = Arc::new(console);
        let parts = Parts {
            resources,
            machine: &machine,
            control: &control,
            disks,
            pmem: &mapped,
            backends: &backends,
            console: console.clone(),
            metadata: options.metadata.clone(),
            job: options.job.as_ref(),
            slots: saved.map(MachineState::pci_slots).unwrap_or_default(),
        };
        let (devices, mut ports) = Devices::new(config, &mut arenas, parts).map_err(host_call("set up the devices"))?;
        backends.back_ends.clear();
        let mut mmio = Bus::default();
        devices.io_apic.iter().for_each(|it| mmio.insert(layout::IO_APIC..layout::IO_APIC + 0x1000, it.clone()));
        options.job.iter().for_each(|job| job.attach(&mut ports, &devices.serial));
        if let Some(timer) = timer {
            mmio.insert(layout::BOOT_TIMER.0..layout::BOOT_TIMER.0 + 1, Arc::new(timer));
        }
        let generation = Arc::new(Generation::new(machine.fd.clone()).map_err(host_call("make a generation ID"))?);
        let id_at = layout::GENERATION_REGISTERS.0;
        mmio.insert(id_at..id_at + generation::ID_BYTES as u64, generation.clone());
        let identity = Arc::new(Identity::new(devices.keyboard.clone()));
        ports.insert(IDENTITY_PORTS, identity.clone());
        let service = Arc::new(Service::default());
        ports.insert(SERVICE..SERVICE + 1, service.clone());

        let space = arenas.space.clone();
        let restores = match origin {
            Origin::Boot(..) => Some(0),
            Origin::Saved { state, .. } => state.restores.map(|restores| restores.wrapping_add(1)),
        };
        let fds = match origin {
            Origin::Boot(plan, starters) => {
                let (virtio, has_pci) = (&devices.virtio.mmio_slots(), config.pci);
                let entry = load(*plan, &space, bellows_arch::Machine { topology, virtio, has_pci })?;
                let fds = machine.add_vcpus(&processors.leaves, entry, starters)?;
                fds.iter().try_for_each(|vcpu| apply_msrs(vcpu, &template)).map(|()| fds)?
            }
            Origin::Saved { state, clock_realtime } => {
                let fds = state.restore(&machine, &processors, &devices, clock_realtime)?;
                *service.is_up.lock() = state.agent_serves;
                generation.restore(state.has_read_generation_id);
                generation.announce(&space, restores).map_err(host_call("tell the guest of its new generation"))?;
                state
                    .agent
                    .iter()
                    .try_for_each(|agent| identity.restore(agent))
                    .map_err(host_call("make an identity"))?;
                fds
            }
        };
        // KVM would log each of those pages as written, and the next diff would hold them all.
        if !logs_writes {
            slots::pre_fault(&fds[0], &working_set);
        }
        let shared = Arc::new(SharedByVcpus {
            generation: generation.clone(),
            control: control.clone(),
            machine: machine.fd.clone(),
            space: space.clone(),
        });
        let counters = Counters::open(&machine.fd, &fds);
        let vcpu = |(number, fd)| {
            let mut ports = ports.clone();
            if let Some(calls) = arenas.calls(number) {
                ports.insert(layout::ARENA_CALL_PORTS, Arc::new(calls));
            }
            let mut mmio = mmio.clone();
            devices.virtio.attach_for(&arenas.of_vcpu(number), &mut ports, &mut mmio);
            Vcpu { number, fd, ports, mmio, exits: Arc::default(), shared: shared.clone() }
        };
        let vcpus: Vec<_> = (0..).zip(fds).map(vcpu).collect();
        let vm = Self {
            run_state: RunState::new(control.clone(), devices.virtio.clone(), options.job.clone(), alarm).into(),
            history: Mutex::default(),
            is_finishing_a_fork: false.into(),
            layers: [options.layers.clone(), Default::default()].into(),
            shortage,
            filled,
            lineage: Lineage::starting_from(options.layers).into(),
            progress: Default::default(),
            recorded_from: None,
            job: options.job,
            config: Arc::new(Mutex::new(config.clone())),
            governor: Mutex::default(),
            cold_store,
            arena_names: arenas.names.clone(),
            control,
            vcpus: Vec::new(),
            console,
            devices,
            images,
            pmem: mapped.into(),
            plugging: Mutex::default(),
            departed: Mutex::default(),
            service,
            new_disks: Default::default(),
            counters,
            exits: vcpus.iter().map(|vcpu| vcpu.exits.clone()).collect(),
            processors: Arc::new(processors),
            generation,
            restores,
            identity,
            resources,
            backends: backends.into(),
            machine: machine.fd,
            space,
            source: Default::default(),
        };
        vm.govern(config)?;
        Ok((vm, vcpus))
    }
}
