//! From a configuration to a running guest.

use std::io::Write;
use std::sync::Arc;

use bellows_arch::layout;
use bellows_devices::{Output, Overflow};
use guest_mm::{ArenaId, ByteSize, Gpa, PageRange};
use parking_lot::Mutex;

use super::boot_timer::BootTimer;
use super::control::Control;
use super::devices::Wiring;
use super::machine::{Machine, Starters};
use super::memory::{self, Arenas};
use super::vcpu::{Board, Vcpu};
use super::{Options, Vm, open_sink, slots};
use crate::Error;
use crate::config::{ConfigError, DriveConfig, VmConfig};
use crate::confine::{self, Role};
use crate::error::host_call;
use crate::kvm::Counters;
use crate::process::Lossy;

impl Vm {
    /// Boots a guest. After an error no instruction of it has run, and nothing is left behind.
    pub fn start(config: &VmConfig, options: Options) -> Result<Self, Error> {
        Self::paused(config, options).inspect(Self::resume)
    }

    /// The same, but the guest's first instruction waits for [`Self::resume`].
    pub(crate) fn paused(config: &VmConfig, options: Options) -> Result<Self, Error> {
        let (mut vm, vcpus) = Self::assemble(config, options, Starters::First)?;
        for vcpu in vcpus {
            let thread = confine::spawn(Role::Vcpu, format!("vcpu {}", vcpu.number), || vcpu.bind().run());
            vm.vcpus.push(thread.map_err(host_call("start a vCPU's thread"))?);
        }
        Ok(vm)
    }

    /// A VM whose vCPUs all begin at the entry, and run only when the caller's own threads run them.
    /// It cannot be paused.
    pub(crate) fn with_loose_vcpus(config: &VmConfig, options: Options) -> Result<(Self, Vec<Vcpu>), Error> {
        Self::assemble(config, options, Starters::All).inspect(|(vm, _)| vm.control.resume())
    }

    fn assemble(config: &VmConfig, options: Options, starters: Starters) -> Result<(Self, Vec<Vcpu>), Error> {
        let timer = options.boot_timer.then(BootTimer::new);
        let (plan, topology, regions) = (config.plan(options.overlay)?, config.topology()?, memory::regions(config));
        let disks = config.drives.iter().map(DriveConfig::open).collect::<Result<_, _>>()?;
        let backends = options.backends.adapted_to(config)?;
        let (console, overflow) = match config.serial.as_ref().and_then(|serial| serial.serial_out_path.as_ref()) {
            Some(path) => (Box::new(Lossy(open_sink("console", path)?)) as Box<dyn Write + Send>, Overflow::Drop),
            None => (options.console, options.console_overflow),
        };
        let machine = Machine::new(&options.host.open_kvm()?, topology, &regions)?;
        let control = Arc::new(Control::new(options.on_exit));
        let mut arenas = Arenas::new(config, regions, options.instruments, &control)?;
        // Memory goes first: with the chipset in place, each new slot waits for a grace period.
        slots::map_all(&machine.fd, &arenas.space).map_err(host_call("give KVM the guest's memory"))?;
        machine.add_chipset()?;

        let console = Output::new(console, overflow, options.on_console_error).map_err(host_call("start a thread"))?;
        let (console, mut wiring) = (Arc::new(console), Wiring::new(&machine.fd, &control, &mut arenas));
        let devices =
            wiring.build(config, disks, &backends, console.clone()).map_err(host_call("set up the devices"))?;
        let Wiring { mut ports, mut mmio, .. } = wiring;
        if let Some((range, device)) = options.ports {
            ports.insert(range, device);
        }
        if let Some(timer) = timer {
            mmio.insert(layout::BOOT_TIMER.0..layout::BOOT_TIMER.0 + 1, Arc::new(timer));
        }

        let space = arenas.space.clone();
        for range in plan.footprint() {
            let pages = PageRange::new(Gpa::new(range.start), ByteSize::new(range.end - range.start));
            space.arena(ArenaId(0)).populate(pages.expect("they are whole pages"))?;
        }
        let tables = bellows_arch::Machine { topology, virtio: &devices.slots() };
        let fds = machine.add_vcpus(plan.load(space.host_memory(), tables).map_err(ConfigError::from)?, starters)?;
        let board =
            Arc::new(Board { mmio, control: control.clone(), machine: machine.fd.clone(), space: space.clone() });
        let counters = Counters::open(&machine.fd, &fds);
        let vcpu = |(number, fd)| {
            let mut ports = ports.clone();
            if let Some(calls) = arenas.calls(number) {
                ports.insert(layout::ARENA_CALL_PORTS, Arc::new(calls));
            }
            Vcpu { number, fd, ports, exits: Arc::default(), board: board.clone() }
        };
        let vcpus: Vec<_> = (0..).zip(fds).map(vcpu).collect();
        let vm = Self {
            run_state: Mutex::new(()),
            config: Mutex::new(config.clone()),
            control,
            vcpus: Vec::new(),
            console,
            devices,
            counters,
            exits: vcpus.iter().map(|vcpu| vcpu.exits.clone()).collect(),
            _backends: backends,
            _machine: machine.fd,
            space,
        };
        Ok((vm, vcpus))
    }
}
