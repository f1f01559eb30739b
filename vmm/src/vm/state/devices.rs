//! All devices that have a state.

use bellows_devices::saved::{self, RestoreError};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::vm::devices::Devices;
use crate::vm::virtio::{Attached, Place, Section};

#[derive(Serialize, Deserialize)]
pub(super) struct DevicesState {
    serial: saved::Serial,
    keyboard: saved::Keyboard,
    /// In the order of their sections, which without PCI is that of their addresses.
    virtio: Vec<Slot>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci: Option<saved::PciBus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    io_apic: Option<saved::IoApic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    vcpu_hotplug: Option<saved::VcpuHotplug>,
}

#[derive(Serialize, Deserialize)]
struct Slot {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pci_slot: Option<u8>,
    state: saved::Virtio,
}

impl Slot {
    fn of(attached: &Attached) -> Self {
        let (pci_slot, state) = match &attached.place {
            Place::Mmio(_, transport) => (None, transport.save()),
            Place::Pci(slot, function) => (Some(*slot), function.save()),
        };
        Self { name: attached.name(), pci_slot, state }
    }
}

fn refusal(name: &str) -> impl FnOnce(RestoreError) -> Error {
    move |flaw| Error::Unrestorable(format!("the device {name:?}: {flaw}"))
}

fn require<'s, T>(state: &'s Option<T>, name: &str) -> Result<&'s T, Error> {
    state.as_ref().ok_or_else(|| Error::Unrestorable(format!("it lacks the state of its {name}")))
}

impl DevicesState {
    pub(super) fn save(devices: &Devices) -> Self {
        let (virtio, pci) =
            (devices.virtio.all().iter().map(Slot::of).collect(), devices.virtio.pci.as_ref().map(|it| it.save()));
        let (io_apic, vcpu_hotplug) =
            (devices.io_apic.as_ref().map(|it| it.save()), devices.vcpu_hotplug.as_ref().map(|it| it.save()));
        Self { serial: devices.serial.save(), keyboard: devices.keyboard.save(), virtio, pci, io_apic, vcpu_hotplug }
    }

    pub(super) fn pci_slots(&self) -> Vec<u8> {
        self.virtio.iter().filter_map(|slot| slot.pci_slot).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.virtio.len()
    }

    pub(super) fn find(&self, section: Section, id: &str) -> Option<&saved::Virtio> {
        self.virtio.iter().find(|slot| slot.name == section.name_with(Some(id))).map(|slot| &slot.state)
    }

    pub(super) fn names(&self) -> String {
        let names = Vec::from_iter(self.virtio.iter().map(|slot| slot.name.escape_debug().to_string()));
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// Leaves the devices paused. There must be as many as were saved.
    pub(super) fn restore(&self, devices: &Devices) -> Result<(), Error> {
        // First, since the others interrupt through it.
        if let Some(io_apic) = &devices.io_apic {
            io_apic.restore(require(&self.io_apic, "I/O APIC")?).map_err(refusal("I/O APIC"))?;
        }
        if let Some(hotplug) = &devices.vcpu_hotplug {
            hotplug.restore(require(&self.vcpu_hotplug, "vCPU hotplug")?).map_err(refusal("vCPU hotplug"))?;
        }
        devices.serial.restore(&self.serial).map_err(refusal("serial"))?;
        devices.keyboard.restore(&self.keyboard).map_err(refusal("keyboard"))?;
        let pci = devices.virtio.pci.as_ref();
        if let Some(pci) = pci {
            pci.restore(require(&self.pci, "PCI bus")?);
        }
        for (Slot { name: saved, state, .. }, attached) in self.virtio.iter().zip(devices.virtio.all()) {
            if *saved != attached.name() {
                let flaw = format!("it has the device {saved:?} where its configuration has {:?}", attached.name());
                return Err(Error::Unrestorable(flaw));
            }
            let restored = match &attached.place {
                Place::Mmio(_, transport) => transport.restore(state),
                Place::Pci(slot, _) => pci.expect("the function lies on it").restore_function(*slot, state),
            };
            restored.map_err(refusal(saved))?;
        }
        Ok(())
    }
}
