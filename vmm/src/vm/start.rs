//! From a configuration to a running guest.

use std::sync::Arc;

use bellows_devices::Output;
use parking_lot::Mutex;

use super::control::Control;
use super::devices::Wiring;
use super::machine::Machine;
use super::memory::{self, Arenas};
use super::vcpu::Board;
use super::{Options, Vm, slots};
use crate::Error;
use crate::config::{ConfigError, VmConfig};
use crate::error::host_call;
use crate::kvm::Counters;

impl Vm {
    /// Boots a guest. After an error no instruction of it has run, and nothing is left behind.
    pub fn start(config: &VmConfig, options: Options) -> Result<Self, Error> {
        let (plan, topology) = (config.plan(options.overlay)?, config.topology()?);
        let machine = Machine::new(&options.host.open_kvm()?, topology, &memory::regions(config))?;
        let control = Arc::new(Control::new(options.on_exit));
        let mut arenas = Arenas::new(config, topology, &control)?;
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

        let space = arenas.space;
        let tables = bellows_arch::Machine { topology, virtio: &devices.slots() };
        let vcpus = machine.add_vcpus(plan.load(space.host_memory(), tables).map_err(ConfigError::from)?)?;
        let board = Arc::new(Board {
            ports: wiring.ports,
            mmio: wiring.mmio,
            control: control.clone(),
            machine: machine.fd.clone(),
            space: space.clone(),
        });
        let mut vm = Self {
            config: Mutex::new(config.clone()),
            control,
            vcpus: Vec::new(),
            console,
            devices,
            counters: Counters::open(&machine.fd, &vcpus),
            _machine: machine.fd,
            space,
        };
        for (number, fd) in (0..).zip(vcpus) {
            let board = board.clone();
            let thread =
                std::thread::Builder::new().name(format!("vcpu {number}")).spawn(move || board.run(number, fd));
            vm.vcpus.push(thread.map_err(host_call("start a vCPU's thread"))?);
        }
        vm.control.resume();
        Ok(vm)
    }
}
