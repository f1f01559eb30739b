//! What all virtio devices share: the transport knows registers, and a device knows queues.

mod common;
mod interrupt;
mod mmio;
pub mod pci;
mod queue;
mod request;
mod spans;
mod state;
mod worker;

use std::any::Any;
use std::time::Instant;

use crate::Counts;
use crate::saved::{self, RestoreError};

pub use crate::memory::Memory;
pub use interrupt::Interrupt;
pub use mmio::Mmio;
pub use queue::Virtqueue;
pub(crate) use queue::{Fault, Ring};
pub(crate) use request::{BadRequest, Request, Side};
pub(crate) use spans::Spans;
pub use worker::Worker;
pub(crate) use worker::{Job, Progress};

/// The most queues of a disk, and pairs of queues of a network interface.
pub const MOST_LANES: usize = 16;

/// Feature bits, of the device and of virtio as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(pub u64);

impl Features {
    /// Whether `bit` is set.
    pub fn has(self, bit: u32) -> bool {
        self.0 >> bit & 1 != 0
    }

    /// These, and `bit` if it is `wanted`.
    pub fn with(self, bit: u32, wanted: bool) -> Self {
        Self(self.0 | u64::from(wanted) << bit)
    }
}

/// A virtio device, as its transport sees it.
pub trait Device: Any + Send + Sync {
    /// The device type of the virtio specification.
    fn kind(&self) -> u32;
    /// The device's own features.
    fn features(&self) -> Features;
    /// Those without which it does not work.
    fn required_features(&self) -> Features {
        Features::default()
    }
    /// How many queues a driver that took `features` may set up.
    fn queue_count(&self, features: Features) -> usize;
    /// Whether it must set this one up.
    fn needs_queue(&self, _number: usize, _features: Features) -> bool {
        true
    }
    /// The configuration space.
    fn config(&self) -> Vec<u8>;
    /// Hears that the driver has read from `offset` on in `config`.
    fn config_read(&self, _offset: usize, _config: &[u8]) {}
    /// Takes a write to the configuration space.
    fn write_config(&self, _offset: usize, _data: &[u8]) {}
    /// Starts serving the queues, which ascend.
    fn start(&self, features: Features, queues: Vec<Virtqueue>);
    /// The threads that serve them.
    fn workers(&self) -> Vec<&Worker> {
        Vec::new()
    }
    /// The worker of a queue whose requests only change the map. The vCPU that makes one serves it, in its own arena.
    fn brief_worker(&self, _queue: usize) -> Option<&Worker> {
        None
    }
    /// Stops serving the queues. When this returns, no request is in progress.
    fn reset(&self) {
        self.workers().into_iter().for_each(Worker::stop);
    }
    /// Holds back or resumes all queue work. A pause waits until no request is in progress, and a resume for nothing.
    fn set_paused(&self, paused: bool) {
        for worker in self.workers() {
            if paused {
                worker.begin_pause();
                worker.await_pause(None);
            } else {
                worker.resume();
            }
        }
    }
    /// Holds back all queue work, and waits for nothing.
    fn begin_pause(&self) {
        self.workers().into_iter().for_each(Worker::begin_pause);
    }
    /// After that, waits until no request is in progress, and says whether that was so by `deadline`.
    fn await_pause(&self, deadline: Instant) -> bool {
        self.workers().into_iter().all(|worker| worker.await_pause(Some(deadline)))
    }
    /// What it has beside its queues.
    fn save(&self) -> saved::Device {
        saved::Device::Plain
    }
    /// Takes that over, while it is new and paused. If it `was_started`, [`Self::start`] follows.
    fn restore(&self, state: &saved::Device, _was_started: bool) -> Result<(), RestoreError> {
        if *state == saved::Device::Plain { Ok(()) } else { Err(RestoreError::OtherKind) }
    }
    /// What it has done so far.
    fn counts(&self) -> Counts {
        Counts::new()
    }
}
