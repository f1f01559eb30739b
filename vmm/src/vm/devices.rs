//! Builds the devices, and wires them to KVM and the buses.

use std::io;
use std::sync::Arc;

use bellows_arch::layout::{self, Irq, VirtioSlot};
use bellows_devices::balloon::{self, Balloon};
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::virtio::{Device, Interrupt, Mmio};
use bellows_devices::{Bus, Output, Serial};
use guest_mm::{ByteSize, RegionKind};
use kvm_ioctls::{IoEventAddress, VmFd};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::control::Control;
use super::memory::Arenas;
use super::power::Switch;
use super::{Exit, statistics_interval};
use crate::config::VmConfig;

pub(super) struct Devices {
    pub(super) serial: Arc<Serial>,
    pub(super) balloon: Option<Arc<Balloon>>,
    pub(super) hotplug: Option<Hotplug>,
    virtio: Vec<Arc<dyn Device>>,
}

impl Devices {
    pub(super) fn set_paused(&self, paused: bool) {
        self.virtio.iter().for_each(|device| device.set_paused(paused));
    }

    pub(super) fn slots(&self) -> Vec<VirtioSlot> {
        VirtioSlot::all().take(self.virtio.len()).collect()
    }
}

pub(super) struct Wiring<'a> {
    machine: &'a VmFd,
    pub(super) ports: Bus,
    pub(super) mmio: Bus,
    virtio: Vec<Arc<dyn Device>>,
}

impl<'a> Wiring<'a> {
    pub(super) fn new(machine: &'a VmFd, control: &Arc<Control>) -> Self {
        let mut ports = Bus::default();
        let mut add = |port: u16, command, exit| {
            ports.insert(port..port + 1, Arc::new(Switch { command, exit, control: control.clone() }));
        };
        add(layout::RESET_PORT, layout::RESET_COMMAND, || Exit::Reboot);
        add(layout::SLEEP_PORT, layout::POWER_OFF_COMMAND, || Exit::PowerOff);
        Self { machine, ports, mmio: Bus::default(), virtio: Vec::new() }
    }

    fn line(&self, irq: Irq) -> io::Result<EventFd> {
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        self.machine.register_irqfd(&line, irq.get())?;
        Ok(line)
    }

    fn attach<D: Device + 'static>(
        &mut self,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<Arc<D>> {
        let slot =
            VirtioSlot::all().nth(self.virtio.len()).ok_or_else(|| io::Error::other("no interrupt line is left"))?;
        let interrupt = Arc::new(Interrupt::new(self.line(slot.irq())?));
        let device = Arc::new(build(interrupt.clone())?);
        let (transport, start) = (Mmio::new(device.clone(), interrupt)?, slot.address().0);
        for (queue, doorbell) in (0u32..).zip(transport.doorbells()) {
            self.machine.register_ioevent(doorbell, &IoEventAddress::Mmio(start + Mmio::DOORBELL_OFFSET), queue)?;
        }
        self.mmio.insert(start..start + VirtioSlot::SIZE, Arc::new(transport));
        self.virtio.push(device.clone());
        Ok(device)
    }

    pub(super) fn build(
        &mut self,
        config: &VmConfig,
        arenas: &mut Arenas,
        console: Arc<Output>,
    ) -> io::Result<Devices> {
        let serial = Arc::new(Serial::new(self.line(layout::SERIAL_IRQ)?, console));
        self.ports.insert(layout::SERIAL_PORTS, serial.clone());

        let balloon = config.balloon.map(|section| {
            let mut options = balloon::Options::default();
            options.target = ByteSize::from_mib(section.amount_mib);
            options.deflate_on_oom = section.deflate_on_oom;
            options.statistics_interval = statistics_interval(section.stats_polling_interval_s);
            options.reporting = section.free_page_reporting.then(|| arenas.next());
            self.attach(|interrupt| Balloon::new(options, arenas.next(), interrupt))
        });
        let hotplug = config.hotplug.map(|section| {
            let block = ByteSize::from_mib(section.block_size_mib);
            let regions =
                arenas.regions.clone().into_iter().filter(|region| matches!(region.kind, RegionKind::Hotplug { .. }));
            let devices = regions.map(|region| self.attach(|line| Mem::new(region.range, block, arenas.next(), line)));
            io::Result::Ok(Hotplug::new(devices.collect::<io::Result<_>>()?, ByteSize::from_mib(section.slot_size_mib)))
        });
        let (balloon, hotplug) = (balloon.transpose()?, hotplug.transpose()?);
        Ok(Devices { serial, balloon, hotplug, virtio: std::mem::take(&mut self.virtio) })
    }
}
