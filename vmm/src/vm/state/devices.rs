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

impl DevicesState {
    pub(super) fn save(devices: &Devices) -> Self {
        let (virtio, pci) =
            (devices.virtio.all().iter().map(Slot::of).collect(), devices.virtio.pci.as_ref().map(|it| it.save()));
        Self { serial: devices.serial.save(), keyboard: devices.keyboard.save(), virtio, pci }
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
        devices.serial.restore(&self.serial).map_err(refusal("serial"))?;
        devices.keyboard.restore(&self.keyboard).map_err(refusal("keyboard"))?;
        let pci = devices.virtio.pci.as_ref();
        if let Some(pci) = pci {
            pci.restore(
                self.pci.as_ref().ok_or_else(|| Error::Unrestorable("it lacks the state of its PCI bus".into()))?,
            );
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
