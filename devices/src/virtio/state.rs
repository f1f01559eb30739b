//! Saves a device with what its driver has set up, and restores it. Neither touches guest memory.

use std::collections::BTreeMap;

use virtio_queue::QueueState;

use super::common::{Common, DRIVER_OK, FEATURES_OK, QUEUE_SIZE, Setup};
use crate::saved::{self, RestoreError};
use crate::virtio::{Features, Virtqueue, Worker};

fn save_queue(queue: QueueState) -> saved::Queue {
    saved::Queue {
        size: queue.size,
        ready: queue.ready,
        descriptors: queue.desc_table,
        available_ring: queue.avail_ring,
        used_ring: queue.used_ring,
        next_available: queue.next_avail,
        next_used: queue.next_used,
    }
}

fn restore_queue(queue: &saved::Queue) -> QueueState {
    QueueState {
        max_size: QUEUE_SIZE,
        size: queue.size,
        ready: queue.ready,
        desc_table: queue.descriptors,
        avail_ring: queue.available_ring,
        used_ring: queue.used_ring,
        next_avail: queue.next_available,
        next_used: queue.next_used,
        event_idx_enabled: false,
    }
}

fn check_count(queues: &[saved::Queue], needed: usize) -> Result<(), RestoreError> {
    if queues.len() == needed { Ok(()) } else { Err(RestoreError::QueueCount { saved: queues.len(), needed }) }
}

impl Common {
    pub(super) fn save(&self) -> saved::Virtio {
        let mut setup = self.setup.lock().clone();
        setup.refresh_config(&*self.device);
        saved::Virtio {
            device_type: self.device.kind(),
            status: setup.status,
            driver_features: setup.features.0,
            device_features_page: setup.device_features_page,
            driver_features_page: setup.driver_features_page,
            selected_queue: setup.selected,
            config: setup.config,
            config_generation: setup.generation,
            interrupt_reasons: self.interrupt.vectors.reasons(),
            needs_reset: self.interrupt.demands_reset(),
            queues: setup.queues.into_iter().map(save_queue).collect(),
            live_queues: self.positions(setup.features).into_iter().map(save_queue).collect(),
            device: self.device.save(),
            pci: None,
        }
    }

    /// One that the driver leaves unused is not ready.
    fn positions(&self, features: Features) -> Vec<QueueState> {
        let live = BTreeMap::from_iter(self.device.workers().into_iter().flat_map(Worker::positions));
        let count = if live.is_empty() { 0 } else { self.device.queue_count(features) };
        (0..count).map(|number| live.get(&number).copied().unwrap_or_default()).collect()
    }

    pub(super) fn restore(&self, state: &saved::Virtio) -> Result<(), RestoreError> {
        if state.device_type != self.device.kind() {
            return Err(RestoreError::OtherKind);
        }
        let (features, lacking) = (Features(state.driver_features), state.driver_features & !self.offered().0);
        if state.status & FEATURES_OK != 0 && lacking != 0 {
            return Err(RestoreError::Features(lacking));
        }
        if state.status & (DRIVER_OK | FEATURES_OK) == DRIVER_OK {
            return Err(RestoreError::Impossible("status"));
        }
        check_count(&state.queues, self.doorbells.len())?;
        let queues = self.restore_queues(state)?;

        let mut setup = self.setup.lock();
        *setup = Setup {
            status: state.status,
            device_features_page: state.device_features_page,
            driver_features_page: state.driver_features_page,
            features,
            selected: state.selected_queue,
            queues: state.queues.iter().map(restore_queue).collect(),
            config: state.config.clone(),
            generation: state.config_generation,
        };
        self.device.set_paused(true);
        self.device.restore(&state.device, !queues.is_empty())?;
        self.interrupt.set_needs_reset(state.needs_reset);
        // The interrupt for a saved reason may not have reached the saved interrupt controller.
        self.interrupt.vectors.repeat(state.interrupt_reasons);
        if !queues.is_empty() {
            self.device.start(features, queues);
            // A disk may have another size now, and a link may be up again.
            if self.device.config() != state.config {
                self.interrupt.config_changed();
            }
        }
        Ok(())
    }

    fn restore_queues(&self, state: &saved::Virtio) -> Result<Vec<Virtqueue>, RestoreError> {
        let (features, failed_to_start) =
            (Features(state.driver_features), state.needs_reset && state.live_queues.is_empty());
        let was_started = state.status & DRIVER_OK != 0 && !failed_to_start;
        check_count(&state.live_queues, if was_started { self.device.queue_count(features) } else { 0 })?;
        let states = Vec::from_iter(state.live_queues.iter().map(restore_queue));
        self.live_queues(&states, features).map_err(RestoreError::Queue)
    }
}
