//! The VM's virtio devices, each in its place on one of the two transports.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bellows_arch::layout::{self, Irq, VirtioSlot};
use bellows_devices::Bus;
use bellows_devices::io_apic::Message;
use bellows_devices::virtio::pci::{Chipset, Function, PciBus};
use bellows_devices::virtio::{Device, Interrupt, Memory, Mmio};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use parking_lot::RwLock;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

/// A kind of device. A snapshot lists them in this order. Those that a guest needs most come first, since one with `noapic` has only
/// lines up to 15.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Section {
    Block,
    Pmem,
    Net,
    Vsock,
    Entropy,
    Balloon,
    Hotplug,
}

impl Section {
    /// In the metrics, and in a snapshot.
    pub(super) fn name(self) -> &'static str {
        ["block", "pmem", "net", "vsock", "entropy", "balloon", "memory_hotplug"][self as usize]
    }

    pub(super) fn name_with(self, id: Option<&str>) -> String {
        id.map_or_else(|| self.name().into(), |id| format!("{} {id}", self.name()))
    }
}

#[derive(Clone)]
pub(super) enum Place {
    Mmio(VirtioSlot, Arc<Mmio>),
    Pci(u8, Arc<Function>),
}

#[derive(Clone)]
pub(super) struct Attached {
    pub(super) device: Arc<dyn Device>,
    pub(super) place: Place,
    pub(super) section: Section,
    pub(super) id: Option<String>,
}

impl Attached {
    pub(super) fn name(&self) -> String {
        self.section.name_with(self.id.as_deref())
    }

    /// `None` if it is of another type.
    pub(super) fn as_a<D: Device>(&self) -> Option<Arc<D>> {
        (self.device.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
    }
}

#[derive(Debug)]
struct InKvm(Arc<VmFd>);

impl Chipset for InKvm {
    fn send_message(&self, address: u64, data: u32) {
        super::interrupts::send(&self.0, Message { address, data });
    }

    fn connect(&self, doorbell: &EventFd, address: u64) {
        let _ = self.0.register_ioevent(doorbell, &IoEventAddress::Mmio(address), NoDatamatch);
    }

    fn disconnect(&self, doorbell: &EventFd, address: u64) {
        let _ = self.0.unregister_ioevent(doorbell, &IoEventAddress::Mmio(address), NoDatamatch);
    }
}

/// Writing to it interrupts the guest.
pub(super) fn line(machine: &VmFd, irq: Irq) -> io::Result<EventFd> {
    let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
    machine.register_irqfd(&line, irq.get())?;
    Ok(line)
}

pub(super) struct Virtio {
    machine: Arc<VmFd>,
    pub(super) pci: Option<Arc<PciBus>>,
    /// By section, and then in the order in which they came. It is locked only for a moment.
    attached: RwLock<Vec<Attached>>,
}

impl Virtio {
    pub(super) fn new(machine: Arc<VmFd>, has_pci: bool) -> io::Result<Self> {
        let bus = |line| Arc::new(PciBus::new(Arc::new(InKvm(machine.clone())), layout::PCI_WINDOW, line));
        let pci = has_pci.then(|| line(&machine, layout::PCI_HOTPLUG_IRQ).map(bus)).transpose()?;
        Ok(Self { machine, pci, attached: RwLock::default() })
    }

    pub(super) fn all(&self) -> Vec<Attached> {
        self.attached.read().clone()
    }

    pub(super) fn count(&self, section: Section) -> usize {
        self.attached.read().iter().filter(|attached| attached.section == section).count()
    }

    /// Those that have an id, by that.
    pub(super) fn of_section(&self, section: Section) -> BTreeMap<String, Attached> {
        self.all().into_iter().filter(|it| it.section == section).filter_map(|it| Some((it.id.clone()?, it))).collect()
    }

    /// The same for one type of device.
    pub(super) fn of_type<D: Device>(&self) -> BTreeMap<String, Arc<D>> {
        self.attached.read().iter().filter_map(|attached| attached.id.clone().zip(attached.as_a())).collect()
    }

    pub(super) fn mmio_slots(&self) -> Vec<VirtioSlot> {
        let slot = |attached: &Attached| if let Place::Mmio(slot, _) = attached.place { Some(slot) } else { None };
        self.attached.read().iter().filter_map(slot).collect()
    }

    /// Has `build` make a device, and gives it the PCI `slot` that it has had, or else the first free place.
    pub(super) fn attach<D: Device>(
        &self,
        (section, id): (Section, Option<&str>),
        slot: Option<u8>,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<Arc<D>> {
        let (place, device) = if let Some(pci) = &self.pci {
            let slot = slot.or_else(|| pci.free_slots().next()).expect("the devices were counted");
            pci.insert(slot, build).map(|(function, device)| (Place::Pci(slot, function), device))?
        } else {
            let slot = VirtioSlot::all().nth(self.attached.read().len()).expect("the devices were counted");
            let (transport, device) = Mmio::new(line(&self.machine, slot.irq())?, build)?;
            let at = IoEventAddress::Mmio(slot.address().0 + Mmio::DOORBELL_OFFSET);
            transport
                .doorbells()
                .try_for_each(|(queue, doorbell)| self.machine.register_ioevent(doorbell, &at, queue))?;
            (Place::Mmio(slot, transport.into()), device)
        };
        let mut all = self.attached.write();
        let behind = all.partition_point(|other| other.section <= section);
        all.insert(behind, Attached { device: device.clone(), place, section, id: id.map(Into::into) });
        Ok(device)
    }

    /// Empties a PCI slot. The VM is at rest.
    pub(super) fn detach(&self, slot: u8) {
        self.pci.iter().for_each(|pci| pci.remove(slot));
        self.attached.write().retain(|attached| !matches!(attached.place, Place::Pci(its, _) if its == slot));
    }

    /// Puts the devices on the buses of the vCPU that has `memory`.
    pub(super) fn attach_for(&self, memory: &Memory, ports: &mut Bus, mmio: &mut Bus) {
        if let Some(pci) = &self.pci {
            ports.insert(layout::PCI_PORTS, pci.clone());
            ports.insert(layout::PCI_HOTPLUG_PORTS, pci.hotplug().clone());
            mmio.insert(layout::PCI_WINDOW, Arc::new(pci.clone().window_for_vcpu(memory.clone())));
        }
        for attached in self.attached.read().iter() {
            if let Place::Mmio(slot, transport) = &attached.place {
                let start = slot.address().0;
                mmio.insert(start..start + VirtioSlot::SIZE, Arc::new(transport.clone().for_vcpu(memory.clone())));
            }
        }
    }
}
