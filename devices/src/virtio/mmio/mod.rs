//! The virtio-mmio transport, version 2.

mod line;
mod state;

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::{Device, Features, Interrupt, Memory, Virtqueue};
use crate::Registers;
use crate::complaint::complain;
use line::Line;

pub(super) const QUEUE_SIZE: u16 = 256;
const CONFIG: u64 = VIRTIO_MMIO_CONFIG as u64;

/// What the driver has written since the last reset.
#[derive(Clone, Default)]
struct Setup {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    features: Features,
    selected: u32,
    queues: Vec<QueueState>,
    /// The configuration space as the driver last met it, and how often that has differed.
    config: Vec<u8>,
    generation: u32,
}

impl Setup {
    fn new(queues: usize) -> Self {
        let queue = QueueState { max_size: QUEUE_SIZE, size: QUEUE_SIZE, ..QueueState::default() };
        Self { queues: vec![queue; queues], ..Self::default() }
    }

    fn refresh_config(&mut self, device: &dyn Device) {
        let config = device.config();
        if config != self.config {
            (self.config, self.generation) = (config, self.generation.wrapping_add(1));
        }
    }
}

fn set_half(whole: &mut u64, high: bool, half: u32) {
    let shift = if high { 32 } else { 0 };
    *whole = *whole & !(u64::from(u32::MAX) << shift) | u64::from(half) << shift;
}

/// A virtio device behind its page of registers.
pub struct Mmio {
    device: Arc<dyn Device>,
    line: Arc<Line>,
    interrupt: Arc<Interrupt>,
    doorbells: Vec<Arc<EventFd>>,
    setup: Mutex<Setup>,
}

impl Mmio {
    /// The register to which the driver writes the number of a queue that has a new request.
    pub const DOORBELL_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

    /// Has `build` make a device, and puts it behind registers. Writing to `line` must interrupt the guest.
    pub fn new<D: Device + 'static>(
        line: EventFd,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Self, Arc<D>)> {
        let line = Arc::new(Line::new(line));
        let interrupt = Arc::new(Interrupt::new(line.clone()));
        let device = Arc::new(build(interrupt.clone())?);
        let queues = device.queue_count(device.features());
        let doorbells = (0..queues).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map(Arc::new));
        let doorbells = doorbells.collect::<io::Result<_>>()?;
        Ok((Self { device: device.clone(), line, interrupt, doorbells, setup: Mutex::new(Setup::new(queues)) }, device))
    }

    /// The queues whose doorbells KVM may ring without leaving the kernel, with those doorbells.
    pub fn doorbells(&self) -> impl Iterator<Item = (u32, &EventFd)> {
        let all = (0..).zip(self.doorbells.iter().map(|doorbell| &**doorbell));
        all.filter(|&(queue, _)| self.device.brief_worker(queue as usize).is_none())
    }

    /// These registers for the vCPU that has `memory`. It serves its own requests where they only change the map.
    pub fn for_vcpu(self: Arc<Self>, memory: Memory) -> impl Registers {
        ForVcpu { transport: self, memory }
    }

    /// Rings a doorbell for the vCPU that has `memory`, unless that can do the work itself.
    pub(crate) fn notify_from(&self, memory: &Memory, queue: u32) {
        if !self.device.brief_worker(queue as usize).is_some_and(|worker| worker.serve_briefly(memory)) {
            self.ring(queue);
        }
    }

    fn ring(&self, queue: u32) {
        _ = self.doorbells.get(queue as usize).map(|doorbell| doorbell.write(1));
    }

    fn offered(&self) -> Features {
        self.device.features().with(VIRTIO_F_VERSION_1, true)
    }

    fn register(&self, offset: u32) -> u32 {
        let mut setup = self.setup.lock();
        let queue = setup.queues.get(setup.selected as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.device.kind(),
            VIRTIO_MMIO_DEVICE_FEATURES if setup.device_features_page < 2 => {
                (self.offered().0 >> (32 * setup.device_features_page)) as u32
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.line.reasons(),
            VIRTIO_MMIO_STATUS if self.interrupt.demands_reset() => setup.status | NEEDS_RESET,
            VIRTIO_MMIO_STATUS => setup.status,
            // There are no shared memory regions, which a length of all ones says.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => {
                setup.refresh_config(&*self.device);
                setup.generation
            }
            _ => 0,
        }
    }

    fn set_register(&self, offset: u32, value: u32) {
        let setup = &mut *self.setup.lock();
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => setup.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => setup.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if setup.status & FEATURES_OK == 0 && setup.driver_features_page < 2 => {
                set_half(&mut setup.features.0, setup.driver_features_page == 1, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => setup.selected = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring(value),
            VIRTIO_MMIO_INTERRUPT_ACK => self.line.acknowledge(value),
            VIRTIO_MMIO_STATUS => self.set_status(setup, value),
            _ => {
                // A running device has its own copy, so these count from the next start on.
                let Some(queue) = setup.queues.get_mut(setup.selected as usize) else { return };
                let high = offset & 4 != 0;
                match offset {
                    VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
                    VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
                    VIRTIO_MMIO_QUEUE_DESC_LOW | VIRTIO_MMIO_QUEUE_DESC_HIGH => {
                        set_half(&mut queue.desc_table, high, value)
                    }
                    VIRTIO_MMIO_QUEUE_AVAIL_LOW | VIRTIO_MMIO_QUEUE_AVAIL_HIGH => {
                        set_half(&mut queue.avail_ring, high, value)
                    }
                    VIRTIO_MMIO_QUEUE_USED_LOW | VIRTIO_MMIO_QUEUE_USED_HIGH => {
                        set_half(&mut queue.used_ring, high, value)
                    }
                    _ => {}
                }
            }
        }
    }

    /// Zero resets the device. Anything else only adds bits, each when its condition holds.
    fn set_status(&self, setup: &mut Setup, status: u32) {
        if status == 0 {
            self.device.reset();
            self.line.acknowledge(u32::MAX);
            self.interrupt.set_needs_reset(false);
            *setup = Setup::new(self.doorbells.len());
            return;
        }
        let added = status & !setup.status;
        setup.status |= added & !(FEATURES_OK | DRIVER_OK | NEEDS_RESET);
        if added & FEATURES_OK != 0 {
            let required = self.device.required_features().with(VIRTIO_F_VERSION_1, true);
            match (required.0 & !setup.features.0, setup.features.0 & !self.offered().0) {
                (0, 0) => setup.status |= FEATURES_OK,
                (lacking, unknown) => complain!(
                    "the guest's driver for virtio device type {} lacks features {lacking:#x} or invents \
                     {unknown:#x}: it needs a newer kernel",
                    self.device.kind()
                ),
            }
        }
        if added & DRIVER_OK != 0 && setup.status & FEATURES_OK != 0 {
            setup.status |= DRIVER_OK;
            match self.live_queues(setup) {
                Some(queues) => self.device.start(setup.features, queues),
                None => {
                    complain!("the guest started virtio device type {} without proper queues", self.device.kind());
                    self.interrupt.demand_reset();
                }
            }
        }
    }

    fn live_queue(&self, index: usize, state: QueueState, features: Features) -> Option<Virtqueue> {
        let event_idx_enabled = features.has(VIRTIO_RING_F_EVENT_IDX);
        let ring = Queue::try_from(QueueState { event_idx_enabled, ..state }).ok().filter(|_| state.ready)?;
        Some(Virtqueue {
            ring,
            doorbell: self.doorbells.get(index)?.clone(),
            interrupt: self.interrupt.of_queue(index),
        })
    }

    fn live_queues(&self, setup: &Setup) -> Option<Vec<Virtqueue>> {
        let used = setup.queues.iter().take(self.device.queue_count(setup.features));
        used.enumerate().map(|(index, &state)| self.live_queue(index, state, setup.features)).collect()
    }
}

impl Registers for Mmio {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG).map(|offset| offset as usize) {
            let mut setup = self.setup.lock();
            setup.refresh_config(&*self.device);
            if let Some(bytes) = setup.config.get(offset..offset + data.len()) {
                data.copy_from_slice(bytes);
                self.device.config_read(offset, &setup.config);
            }
        } else if data.len() == 4 {
            data.copy_from_slice(&self.register(offset as u32).to_le_bytes());
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG) {
            self.device.write_config(offset as usize, data);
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
