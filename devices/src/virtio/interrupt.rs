//! How a device gets its driver's attention, whatever its transport is.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// What an interrupt is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// The queue of this number has used buffers.
    Queue(usize),
    Config,
}

/// A transport's way to the guest. MMIO has one line for every cause, and MSI-X a vector for each.
pub(super) trait Vectors: Debug + Send + Sync {
    fn raise(&self, cause: Cause);
    /// The status register: what it has been raised for, and the driver has not acknowledged.
    fn reasons(&self) -> u32;
    /// Raises it for those of a saved device.
    fn repeat(&self, reasons: u32);
    /// Follows a reset of the device.
    fn reset(&self);
}

/// A device's interrupt for what concerns it as a whole. Its transport gives it one.
#[derive(Debug)]
pub struct Interrupt {
    pub(super) vectors: Arc<dyn Vectors>,
    needs_reset: AtomicBool,
}

impl Interrupt {
    pub(super) fn new(vectors: Arc<dyn Vectors>) -> Self {
        Self { vectors, needs_reset: AtomicBool::new(false) }
    }

    pub(super) fn of_queue(self: &Arc<Self>, number: usize) -> QueueInterrupt {
        QueueInterrupt { device: self.clone(), number }
    }

    pub(crate) fn config_changed(&self) {
        self.vectors.raise(Cause::Config);
    }

    /// Tells the driver that only a reset makes the device work again.
    pub(crate) fn demand_reset(&self) {
        self.set_needs_reset(true);
        self.config_changed();
    }

    pub(super) fn reset(&self) {
        self.vectors.reset();
        self.set_needs_reset(false);
    }

    pub(super) fn demands_reset(&self) -> bool {
        self.needs_reset.load(SeqCst)
    }

    pub(super) fn set_needs_reset(&self, needs_reset: bool) {
        self.needs_reset.store(needs_reset, SeqCst);
    }
}

/// One queue's.
#[derive(Debug)]
pub(super) struct QueueInterrupt {
    pub(super) device: Arc<Interrupt>,
    pub(super) number: usize,
}

impl QueueInterrupt {
    pub(super) fn buffers_used(&self) {
        self.device.vectors.raise(Cause::Queue(self.number));
    }
}
