//! All devices that have a state.

use bellows_devices::saved::{self, RestoreError};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::vm::devices::{Attached, Devices};

#[derive(Serialize, Deserialize)]
pub(super) struct DevicesState {
    serial: saved::Serial,
    keyboard: saved::Keyboard,
    /// In the order of their addresses.
    virtio: Vec<Slot>,
}

#[derive(Serialize, Deserialize)]
struct Slot {
    name: String,
    state: saved::Virtio,
}

fn name(attached: &Attached) -> String {
    attached.id.as_ref().map_or_else(|| attached.section.into(), |id| format!("{} {id}", attached.section))
}

fn refusal(name: &str) -> impl FnOnce(RestoreError) -> Error {
    move |flaw| Error::Unrestorable(format!("the device {name:?}: {flaw}"))
}

impl DevicesState {
    pub(super) fn save(devices: &Devices) -> Self {
        let virtio =
            devices.virtio.iter().map(|attached| Slot { name: name(attached), state: attached.transport.save() });
        Self { serial: devices.serial.save(), keyboard: devices.keyboard.save(), virtio: virtio.collect() }
    }

    pub(super) fn count(&self) -> usize {
        self.virtio.len()
    }

    pub(super) fn disk(&self, id: &str) -> Option<(u64, [u8; 20])> {
        self.virtio.iter().find(|slot| slot.name.strip_prefix("block ") == Some(id))?.state.disk()
    }

    pub(super) fn names(&self) -> String {
        let names = Vec::from_iter(self.virtio.iter().map(|slot| slot.name.escape_debug().to_string()));
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }

    /// Leaves the devices paused. There must be as many as were saved.
    pub(super) fn restore(&self, devices: &Devices) -> Result<(), Error> {
        devices.serial.restore(&self.serial).map_err(refusal("serial"))?;
        devices.keyboard.restore(&self.keyboard).map_err(refusal("keyboard"))?;
        for (Slot { name: saved, state }, attached) in self.virtio.iter().zip(&devices.virtio) {
            if *saved != name(attached) {
                let flaw = format!("it has the device {saved:?} where its configuration has {:?}", name(attached));
                return Err(Error::Unrestorable(flaw));
            }
            attached.transport.restore(state).map_err(refusal(saved))?;
        }
        Ok(())
    }
}
