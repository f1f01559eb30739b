//! From a configuration to a running guest.

use std::sync::Arc;

use bellows_arch::layout;
use bellows_devices::Output;
use parking_lot::Mutex;

use super::control::Control;
use super::devices::Wiring;
use super::machine::{Machine, Starters};
use super::memory::{self, Arenas};
use super::vcpu::{Board, Vcpu};
use super::{Options, Vm, slots};
use crate::Error;
use crate::config::{ConfigError, VmConfig};
use crate::error::host_call;
use crate::kvm::Counters;

impl Vm {
    /// Boots a guest. After an error no instruction of it has run, and nothing is left behind.
    pub fn start(config: &VmConfig, options: Options) -> Result<Self, Error> {
        let (mut vm, vcpus) = Self::assemble(config, options, Starters::First)?;
        for vcpu in vcpus {
            let thread = std::thread::Builder::new().name(format!("vcpu {}", vcpu.number)).spawn(|| vcpu.bind().run());
            vm.vcpus.push(thread.map_err(host_call("start a vCPU's thread"))?);
        }
        vm.control.resume();
        Ok(vm)
    }

    /// A VM whose vCPUs all begin at the entry, and run only when the caller's own threads run them.
    /// It cannot be paused.
    pub(crate) fn with_loose_vcpus(config: &VmConfig, options: Options) -> Result<(Self, Vec<Vcpu>), Error> {
        Self::assemble(config, options, Starters::All).inspect(|(vm, _)| vm.control.resume())
    }

    fn assemble(config: &VmConfig, options: Options, starters: Starters) -> Result<(Self, Vec<Vcpu>), Error> {
        let (plan, topology, regions) = (config.plan(options.overlay)?, config.topology()?, memory::regions(config));
        let machine = Machine::new(&options.host.open_kvm()?, topology, &regions)?;
        let control = Arc::new(Control::new(options.on_exit));
        let mut arenas = Arenas::new(config, regions, options.instruments, &control)?;
        // Memory goes first: with the chipset in place, each new slot waits for a grace period.
        slots::map_all(&machine.fd, &arenas.space).map_err(host_call("give KVM the guest's memory"))?;
        machine.add_chipset()?;

        let console = Output::new(options.console, options.console_overflow, options.on_console_error)
            .map_err(host_call("start a thread"))?;
        let (console, mut wiring) = (Arc::new(console), Wiring::new(&machine.fd, &control));
        let devices = wiring.build(config, &mut arenas, console.clone()).map_err(host_call("set up the devices"))?;
        if let Some((ports, device)) = options.ports {
            wiring.ports.insert(ports, device);
        }

        let space = arenas.space.clone();
        let tables = bellows_arch::Machine { topology, virtio: &devices.slots() };
        let fds = machine.add_vcpus(plan.load(space.host_memory(), tables).map_err(ConfigError::from)?, starters)?;
        let board = Arc::new(Board {
            mmio: wiring.mmio,
            control: control.clone(),
            machine: machine.fd.clone(),
            space: space.clone(),
        });
        let counters = Counters::open(&machine.fd, &fds);
        let vcpu = |(number, fd)| {
            let mut ports = wiring.ports.clone();
            if let Some(calls) = arenas.calls(number) {
                ports.insert(layout::ARENA_CALL_PORTS, Arc::new(calls));
            }
            Vcpu { number, fd, ports, board: board.clone() }
        };
        let vcpus = (0..).zip(fds).map(vcpu).collect();
        let vm = Self {
            config: Mutex::new(config.clone()),
            control,
            vcpus: Vec::new(),
            console,
            devices,
            counters,
            _machine: machine.fd,
            space,
        };
        Ok((vm, vcpus))
    }
}
