//! What a snapshot holds of each device. The names of the fields are part of its format.
//!
//! Counts and rate limits are not saved: they begin anew.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

/// Why a device cannot take a saved state. It is of no use afterwards.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RestoreError {
    /// The state is another kind of device's.
    #[error("its state is that of another kind of device")]
    OtherKind,
    /// The device was configured differently.
    #[error("its driver uses the features {0:#x}, which it does not offer as it is configured")]
    Features(u64),
    /// There are too many or too few queues.
    #[error("its state has {saved} queues, where it needs {needed}")]
    QueueCount {
        /// In the state.
        saved: usize,
        /// For the device, or for the features in use.
        needed: usize,
    },
    /// No driver could have started this queue.
    #[error("its queue {0} has an impossible size or address")]
    Queue(usize),
    /// The named part has a value that the device never gives it.
    #[error("its state has an impossible {0}")]
    Impossible(&'static str),
}

/// The I/O APIC of a machine with wide APIC ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IoApic {
    pub(crate) selected: u8,
    pub(crate) id: u8,
    pub(crate) entries: Vec<u64>,
}

/// Which vCPUs a guest has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VcpuHotplug {
    pub(crate) requested: u32,
    pub(crate) unplugged: BTreeSet<u32>,
    /// They may run, and the guest has yet to say that it has taken them.
    pub(crate) offered: BTreeSet<u32>,
    /// Those of which there is news.
    pub(crate) unread: BTreeSet<u32>,
    pub(crate) asked: u32,
}

/// A virtio device with its transport.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Virtio {
    pub(crate) device_type: u32,
    pub(crate) status: u32,
    pub(crate) driver_features: u64,
    pub(crate) device_features_page: u32,
    pub(crate) driver_features_page: u32,
    pub(crate) selected_queue: u32,
    #[serde(with = "hex")]
    pub(crate) config: Vec<u8>,
    pub(crate) config_generation: u32,
    pub(crate) interrupt_reasons: u32,
    pub(crate) needs_reset: bool,
    /// As the registers have them.
    pub(crate) queues: Vec<Queue>,
    /// As the device serves them. There are none unless it was started.
    pub(crate) live_queues: Vec<Queue>,
    pub(crate) device: Device,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pci: Option<Pci>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pci {
    pub(crate) command: u16,
    pub(crate) bar: u32,
    pub(crate) msix: Msix,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Msix {
    pub(crate) control: u16,
    pub(crate) table: Vec<MsixVector>,
    /// The configuration's vector, and then each queue's.
    pub(crate) chosen: Vec<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MsixVector {
    pub(crate) address: u64,
    pub(crate) data: u32,
    pub(crate) is_unmasked: bool,
    pub(crate) is_pending: bool,
}

/// The PCI bus, without its functions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PciBus {
    pub(crate) address: u32,
    /// A bit for each slot of which the guest has yet to hear that.
    pub(crate) leaving: u32,
    /// The same.
    pub(crate) arrived: u32,
}

impl Virtio {
    /// Of a pmem device: where its file lies in the guest.
    pub fn pmem_address(&self) -> Option<u64> {
        Some(u64::from_le_bytes(*self.config.first_chunk().filter(|_| self.device_type == VIRTIO_ID_PMEM)?))
    }

    /// Of a disk: its size in sectors, and its serial number.
    pub fn disk(&self) -> Option<(u64, [u8; 20])> {
        let Device::Block { serial } = self.device else { return None };
        Some((u64::from_le_bytes(*self.config.first_chunk()?), serial))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Queue {
    pub(crate) size: u16,
    pub(crate) ready: bool,
    pub(crate) descriptors: u64,
    pub(crate) available_ring: u64,
    pub(crate) used_ring: u64,
    pub(crate) next_available: u16,
    pub(crate) next_used: u16,
}

/// What a virtio device has beside its queues.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Device {
    /// Nothing.
    Plain,
    /// A balloon's.
    Balloon(Balloon),
    /// A disk's.
    Block {
        /// What the guest knows the disk by.
        #[serde(with = "hex")]
        serial: [u8; 20],
    },
    /// A hotplug device's.
    Mem {
        /// What the guest was asked to have.
        requested_bytes: u64,
        /// What it has.
        plugged_bytes: u64,
    },
    /// That of an interface with several pairs of queues.
    Net {
        /// Those on which its driver receives.
        active_pairs: u16,
    },
    /// Connections end with a restore, so vsock has little.
    Vsock {
        /// Decides the host's port of the next call.
        host_calls: u32,
    },
}

/// A balloon's sizes and statistics. Which pages it holds is known to the address space alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Balloon {
    pub(crate) requested_pages: u32,
    pub(crate) shown_pages: u32,
    pub(crate) seen_pages: u32,
    pub(crate) actual_pages: u32,
    pub(crate) poison: u32,
    pub(crate) statistics: BTreeMap<String, u64>,
    pub(crate) statistics_wanted: bool,
    /// The first descriptor of the buffer that the device holds.
    pub(crate) statistics_buffer: Option<u16>,
    /// The number of the latest, where hints are offered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hint_run: Option<u32>,
}

/// The serial port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serial {
    pub(crate) divisor: u16,
    pub(crate) interrupt_enable: u8,
    pub(crate) interrupt_identification: u8,
    pub(crate) line_control: u8,
    pub(crate) line_status: u8,
    pub(crate) modem_control: u8,
    pub(crate) modem_status: u8,
    pub(crate) scratch: u8,
    #[serde(with = "hex")]
    pub(crate) fifo: Vec<u8>,
    /// What waits for room in the FIFO.
    #[serde(with = "hex")]
    pub(crate) input: Vec<u8>,
}

/// The keyboard controller.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keyboard {
    #[serde(with = "hex")]
    pub(crate) output: Vec<u8>,
    pub(crate) control: u8,
    pub(crate) output_port: u8,
    pub(crate) begun_command: Option<u8>,
}
