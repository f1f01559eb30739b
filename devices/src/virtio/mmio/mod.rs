//! The virtio-mmio transport, version 2.

mod line;

use std::io;
use std::sync::Arc;

use virtio_bindings::virtio_mmio::*;
use vmm_sys_util::eventfd::EventFd;

use super::common::{Common, Field, Half};
use super::interrupt::Vectors;
use super::{Device, Interrupt, Memory};
use crate::Registers;
use crate::saved::{self, RestoreError};
use line::Line;

const CONFIG: u64 = VIRTIO_MMIO_CONFIG as u64;

fn field_at(offset: u32) -> Option<Field> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Field::DeviceFeaturesPage,
        VIRTIO_MMIO_DEVICE_FEATURES => Field::DeviceFeatures,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Field::DriverFeaturesPage,
        VIRTIO_MMIO_DRIVER_FEATURES => Field::DriverFeatures,
        VIRTIO_MMIO_STATUS => Field::Status,
        VIRTIO_MMIO_CONFIG_GENERATION => Field::Generation,
        VIRTIO_MMIO_QUEUE_SEL => Field::SelectedQueue,
        VIRTIO_MMIO_QUEUE_NUM_MAX => Field::QueueLimit,
        VIRTIO_MMIO_QUEUE_NUM => Field::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Field::QueueReady,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Field::Descriptors(Half::Low),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Field::Descriptors(Half::High),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Field::AvailableRing(Half::Low),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Field::AvailableRing(Half::High),
        VIRTIO_MMIO_QUEUE_USED_LOW => Field::UsedRing(Half::Low),
        VIRTIO_MMIO_QUEUE_USED_HIGH => Field::UsedRing(Half::High),
        _ => return None,
    })
}

/// A virtio device behind its page of registers.
pub struct Mmio {
    common: Common,
    line: Arc<Line>,
}

impl Mmio {
    /// The register to which the driver writes the number of a queue that has a new request.
    pub const DOORBELL_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

    /// Has `build` make a device, and puts it behind registers. Writing to `line` must interrupt the guest.
    pub fn new<D: Device>(
        line: EventFd,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Self, Arc<D>)> {
        let line = Arc::new(Line::new(line));
        Common::new(line.clone(), build).map(|(common, device)| (Self { common, line }, device))
    }

    /// The queues whose doorbells KVM may ring without leaving the kernel, with those doorbells.
    pub fn doorbells(&self) -> impl Iterator<Item = (u32, &EventFd)> {
        self.common.quiet_doorbells()
    }

    /// These registers for the vCPU that has `memory`. It serves its own requests where they only change the map.
    pub fn for_vcpu(self: Arc<Self>, memory: Memory) -> impl Registers {
        ForVcpu { transport: self, memory }
    }

    /// The state of a paused device. Changes nothing.
    pub fn save(&self) -> saved::Virtio {
        self.common.save()
    }

    /// Gives a new device a saved state, and leaves it paused. The interrupt controller must have its
    /// own state already, since this may raise the line.
    pub fn restore(&self, state: &saved::Virtio) -> Result<(), RestoreError> {
        if state.pci.is_some() { Err(RestoreError::Impossible("transport")) } else { self.common.restore(state) }
    }

    /// Rings a doorbell for the vCPU that has `memory`, unless that can do the work itself.
    pub(crate) fn notify_from(&self, memory: &Memory, queue: u32) {
        self.common.notify(Some(memory), queue);
    }

    fn register(&self, offset: u32) -> u32 {
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.common.device.kind(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.line.reasons(),
            // There are no shared memory regions, which a length of all ones says.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => field_at(offset).map_or(0, |field| self.common.get(field)),
        }
    }

    fn set_register(&self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.common.notify(None, value),
            VIRTIO_MMIO_INTERRUPT_ACK => self.line.acknowledge(value),
            _ => field_at(offset).into_iter().for_each(|field| self.common.set(field, value)),
        }
    }
}

impl Registers for Mmio {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG) {
            self.common.read_config(offset as usize, data);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset as u32).to_le_bytes());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG) {
            self.common.device.write_config(offset as usize, data);
        } else if let Ok(word) = data.try_into() {
            self.set_register(offset as u32, u32::from_le_bytes(word));
        }
    }
}

struct ForVcpu {
    transport: Arc<Mmio>,
    memory: Memory,
}

impl Registers for ForVcpu {
    fn read(&self, offset: u64, data: &mut [u8]) {
        self.transport.read(offset, data);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data.try_into()) {
            (Mmio::DOORBELL_OFFSET, Ok(queue)) => self.transport.notify_from(&self.memory, u32::from_le_bytes(queue)),
            _ => self.transport.write(offset, data),
        }
    }
}
