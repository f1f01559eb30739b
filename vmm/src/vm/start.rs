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
use super::devices::{Devices, Parts};
use super::disks::Images;
use super::generation::{self, Generation};
use super::identity::Identity;
use super::machine::{Starters, apply_msrs};
use super::pause::RunState;
use super::service::Service;
use super::state::MachineState;
use super::vcpu::{SharedByVcpus, Vcpu};
use super::{Lineage, Options, Shell, Vm, nodes, slots};
use crate::Error;
use crate::config::{ConfigError, VmConfig};
use crate::disk::Image;
use crate::error::host_call;
use crate::kvm::Counters;

/// Where a guest's first instruction comes from.
enum Origin<'a> {
    Boot(Box<BootPlan>, Starters),
    Saved { state: &'a MachineState, clock_realtime: bool },
}

impl<'a> Origin<'a> {
    fn saved(&self) -> Option<&'a MachineState> {
        if let Self::Saved { state, .. } = self { Some(state) } else { None }
    }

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
        let config = vm.config();
        let (nodes, each) = (nodes::host_nodes(&config)?, config.topology()?.vcpus_of(0).len());
        for vcpu in vcpus {
            let node = nodes.get(vcpu.number as usize / each);
            // Kata Containers finds these threads by Firecracker's name, to put them under a pod's limits.
            let spawn = || roles::spawn(Role::Vcpu, format!("fc_vcpu {}", vcpu.number), || vcpu.bind().run());
            let thread = if let Some(node) = node { node.visit(spawn) } else { spawn() };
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

    /// The paused VM of a guest whose memory has come into `shell`, with its drives' `images`. Its clock has gone on meanwhile.
    pub(crate) fn from_shell(
        config: &VmConfig,
        options: Options,
        (shell, images): (Shell, Vec<Image>),
        state: &MachineState,
    ) -> Result<Self, Error> {
        config.check_whole()?;
        state.check_fit(config)?;
        let origin = Origin::Saved { state, clock_realtime: true };
        Self::furnish(config, options, origin, images, |_| Ok(shell)).and_then(Self::with_threads)
    }

    fn assemble(
        config: &VmConfig,
        mut options: Options,
        origin: Origin<'_>,
        prepare: impl FnOnce(&AddressSpace) -> Result<PageSet, Error>,
    ) -> Result<(Self, Vec<Vcpu>), Error> {
        let resources = options.resources;
        let images = resources.disks(&config.drives_with_images(), &options.saved_disks)?;
        let open_pmem = || config.pmem.iter().map(|section| resources.pmem(section)).collect();
        let (saved, pmem) = (origin.saved(), options.pmem.take().map_or_else(open_pmem, Ok)?);
        Self::furnish(config, options, origin, images, |options| Shell::new(config, options, (saved, pmem), prepare))
    }

    /// Gives a shell its devices and its state. It asks for the shell once it has all that the host may refuse.
    fn furnish(
        config: &VmConfig,
        mut options: Options,
        origin: Origin<'_>,
        images: Vec<Image>,
        shell: impl FnOnce(&mut Options) -> Result<Shell, Error>,
    ) -> Result<(Self, Vec<Vcpu>), Error> {
        let (resources, topology, saved) = (options.resources, config.topology()?, origin.saved());
        let timer = options.boot_timer.then(BootTimer::new);
        let (images, disks) = Images::new(&config.drives_with_images(), images)?;
        let mut backends = options.backends.adapted_to(config, resources)?;
        let sink = config.serial.as_ref().and_then(|serial| serial.serial_out_path.as_ref());
        let sink = sink.map(|path| resources.sink("console", path)).transpose()?;
        let Shell {
            mut arenas,
            cold_store,
            mapped,
            machine,
            vcpus,
            processors,
            template,
            control,
            shortage,
            filled,
            alarm,
            working_set,
        } = shell(&mut options)?;

        let (console, overflow) = match sink {
            Some(sink) => (Box::new(Lossy(sink)) as Box<dyn Write + Send>, Overflow::Drop),
            None => (options.console, options.console_overflow),
        };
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
                state.restore((&machine, &vcpus), &processors, &devices, clock_realtime)?;
                *service.is_up.lock() = state.agent_serves;
                generation.restore(state.has_read_generation_id);
                generation.announce(&space, restores).map_err(host_call("tell the guest of its new generation"))?;
                state
                    .agent
                    .iter()
                    .try_for_each(|agent| identity.restore(agent))
                    .map_err(host_call("make an identity"))?;
                vcpus
            }
        };
        slots::pre_fault(&fds[0], &working_set);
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
            input: Default::default(),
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
