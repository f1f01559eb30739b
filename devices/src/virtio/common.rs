//! What a driver negotiates with a device, whichever transport has the registers for it.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER, VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
pub(super) use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::interrupt::Vectors;
use super::{Device, Features, Interrupt, Memory, Virtqueue};
use crate::complaint::complain;

pub(super) const QUEUE_SIZE: u16 = 256;

#[derive(Clone, Copy)]
pub(super) enum Half {
    Low = 0,
    High = 32,
}

/// A register that every transport has. Those from `QueueLimit` on are the selected queue's.
#[derive(Clone, Copy)]
pub(super) enum Field {
    DeviceFeaturesPage,
    DeviceFeatures,
    DriverFeaturesPage,
    DriverFeatures,
    Status,
    Generation,
    SelectedQueue,
    QueueLimit,
    QueueSize,
    QueueReady,
    Descriptors(Half),
    AvailableRing(Half),
    UsedRing(Half),
}

/// What the driver has written since the last reset.
#[derive(Clone, Default)]
pub(super) struct Setup {
    pub(super) status: u32,
    pub(super) device_features_page: u32,
    pub(super) driver_features_page: u32,
    pub(super) features: Features,
    pub(super) selected: u32,
    pub(super) queues: Vec<QueueState>,
    /// The configuration space as the driver last met it, and how often that has differed.
    pub(super) config: Vec<u8>,
    pub(super) generation: u32,
}

impl Setup {
    fn new(queues: usize) -> Self {
        let queue = QueueState { max_size: QUEUE_SIZE, size: QUEUE_SIZE, ..QueueState::default() };
        Self { queues: vec![queue; queues], ..Self::default() }
    }

    pub(super) fn refresh_config(&mut self, device: &dyn Device) {
        let config = device.config();
        if config != self.config {
            (self.config, self.generation) = (config, self.generation.wrapping_add(1));
        }
    }
}

impl Half {
    fn of_page(page: u32) -> Option<Self> {
        [Self::Low, Self::High].get(page as usize).copied()
    }

    pub(super) fn of(self, whole: u64) -> u32 {
        (whole >> self as u32) as u32
    }

    pub(super) fn set(self, whole: &mut u64, half: u32) {
        *whole = *whole & !(u64::from(u32::MAX) << self as u32) | u64::from(half) << self as u32;
    }
}

/// A device with its doorbells, and with what its driver has set up.
pub(super) struct Common {
    pub(super) device: Arc<dyn Device>,
    pub(super) interrupt: Arc<Interrupt>,
    pub(super) doorbells: Vec<Arc<EventFd>>,
    pub(super) setup: Mutex<Setup>,
}

impl Common {
    pub(super) fn new<D: Device>(
        vectors: Arc<dyn Vectors>,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Self, Arc<D>)> {
        let interrupt = Arc::new(Interrupt::new(vectors));
        let device = Arc::new(build(interrupt.clone())?);
        let queues = device.queue_count(device.features());
        let doorbells = (0..queues).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map(Arc::new));
        let doorbells = doorbells.collect::<io::Result<_>>()?;
        Ok((Self { device: device.clone(), interrupt, doorbells, setup: Mutex::new(Setup::new(queues)) }, device))
    }

    /// The queues whose doorbells KVM may ring without leaving the kernel, with those doorbells.
    pub(super) fn quiet_doorbells(&self) -> impl Iterator<Item = (u32, &EventFd)> {
        let all = (0..).zip(self.doorbells.iter().map(|doorbell| &**doorbell));
        all.filter(|&(queue, _)| self.device.brief_worker(queue as usize).is_none())
    }

    /// Rings a doorbell, unless the vCPU that has `memory` can do the work itself.
    pub(super) fn notify(&self, memory: Option<&Memory>, queue: u32) {
        let brief = self.device.brief_worker(queue as usize).zip(memory);
        if !brief.is_some_and(|(worker, memory)| worker.serve_briefly(memory)) {
            _ = self.doorbells.get(queue as usize).map(|doorbell| doorbell.write(1));
        }
    }

    pub(super) fn offered(&self) -> Features {
        self.device.features().with(VIRTIO_F_VERSION_1, true)
    }

    pub(super) fn has_a_driver(&self) -> bool {
        self.setup.lock().status & (VIRTIO_CONFIG_S_DRIVER | DRIVER_OK) != 0
    }

    pub(super) fn get(&self, field: Field) -> u32 {
        let mut setup = self.setup.lock();
        let absent = QueueState { max_size: 0, size: 0, ..QueueState::default() };
        let queue = setup.queues.get(setup.selected as usize).copied().unwrap_or(absent);
        let page_of = |features: Features, page| Half::of_page(page).map_or(0, |half| half.of(features.0));
        match field {
            Field::DeviceFeaturesPage => setup.device_features_page,
            Field::DeviceFeatures => page_of(self.offered(), setup.device_features_page),
            Field::DriverFeaturesPage => setup.driver_features_page,
            Field::DriverFeatures => page_of(setup.features, setup.driver_features_page),
            Field::Status if self.interrupt.demands_reset() => setup.status | NEEDS_RESET,
            Field::Status => setup.status,
            Field::Generation => {
                setup.refresh_config(&*self.device);
                setup.generation
            }
            Field::SelectedQueue => setup.selected,
            Field::QueueLimit => queue.max_size.into(),
            Field::QueueSize => queue.size.into(),
            Field::QueueReady => queue.ready.into(),
            Field::Descriptors(half) => half.of(queue.desc_table),
            Field::AvailableRing(half) => half.of(queue.avail_ring),
            Field::UsedRing(half) => half.of(queue.used_ring),
        }
    }

    pub(super) fn set(&self, field: Field, value: u32) {
        let setup = &mut *self.setup.lock();
        // A running device has its own copy of each queue, so those count from the next start on.
        match (field, setup.queues.get_mut(setup.selected as usize)) {
            (Field::DeviceFeaturesPage, _) => setup.device_features_page = value,
            (Field::DriverFeaturesPage, _) => setup.driver_features_page = value,
            (Field::DriverFeatures, _) if setup.status & FEATURES_OK == 0 => {
                Half::of_page(setup.driver_features_page).inspect(|half| half.set(&mut setup.features.0, value));
            }
            (Field::Status, _) => self.set_status(setup, value),
            (Field::SelectedQueue, _) => setup.selected = value,
            (Field::QueueSize, Some(queue)) => queue.size = value.try_into().unwrap_or(0),
            (Field::QueueReady, Some(queue)) => queue.ready = value == 1,
            (Field::Descriptors(half), Some(queue)) => half.set(&mut queue.desc_table, value),
            (Field::AvailableRing(half), Some(queue)) => half.set(&mut queue.avail_ring, value),
            (Field::UsedRing(half), Some(queue)) => half.set(&mut queue.used_ring, value),
            _ => {}
        }
    }

    pub(super) fn read_config(&self, offset: usize, data: &mut [u8]) {
        let mut setup = self.setup.lock();
        setup.refresh_config(&*self.device);
        if let Some(bytes) = setup.config.get(offset..offset + data.len()) {
            data.copy_from_slice(bytes);
            self.device.config_read(offset, &setup.config);
        }
    }

    /// Zero resets the device. Anything else only adds bits, each when its condition holds.
    fn set_status(&self, setup: &mut Setup, status: u32) {
        if status == 0 {
            self.device.reset();
            self.interrupt.reset();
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
            match self.live_queues(&setup.queues, setup.features) {
                Ok(queues) => self.device.start(setup.features, queues),
                Err(_) => {
                    complain!("the guest started virtio device type {} without proper queues", self.device.kind());
                    self.interrupt.demand_reset();
                }
            }
        }
    }

    fn live_queue(&self, number: usize, state: QueueState, features: Features) -> Option<Virtqueue> {
        let event_idx_enabled = features.has(VIRTIO_RING_F_EVENT_IDX);
        let ring = Queue::try_from(QueueState { event_idx_enabled, ..state }).ok().filter(|_| state.ready)?;
        let doorbell = self.doorbells.get(number)?.clone();
        Some(Virtqueue { ring, doorbell, interrupt: self.interrupt.of_queue(number) })
    }

    /// Those that the driver uses, or else the number of one that is wrong.
    pub(super) fn live_queues(&self, states: &[QueueState], features: Features) -> Result<Vec<Virtqueue>, usize> {
        let offered = states.iter().copied().take(self.device.queue_count(features)).enumerate();
        let used = offered.filter(|&(number, state)| state.ready || self.device.needs_queue(number, features));
        used.map(|(number, state)| self.live_queue(number, state, features).ok_or(number)).collect()
    }
}
