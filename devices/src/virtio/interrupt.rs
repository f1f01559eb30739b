//! How a device gets its driver's attention.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

/// An edge-triggered line, and the reasons for which it was raised.
///
/// A reason is stored before its edge. So a driver that reads the reasons after an edge sees it,
/// and one that acknowledged just too early gets a further edge.
#[derive(Debug)]
pub struct Interrupt {
    line: EventFd,
    reasons: AtomicU32,
    broken: AtomicBool,
}

impl Interrupt {
    /// Writing to `line` must interrupt the guest.
    pub fn new(line: EventFd) -> Self {
        Self { line, reasons: AtomicU32::new(0), broken: AtomicBool::new(false) }
    }

    fn raise(&self, reason: u32) {
        self.reasons.fetch_or(reason, SeqCst);
        // Fails only if the eventfd is full, and then an edge is on its way already.
        let _ = self.line.write(1);
    }

    pub(crate) fn buffers_used(&self) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    pub(crate) fn config_changed(&self) {
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    /// Tells the driver that only a reset makes the device work again.
    pub(super) fn demand_reset(&self) {
        self.broken.store(true, SeqCst);
        self.config_changed();
    }

    pub(super) fn demands_reset(&self) -> bool {
        self.broken.load(SeqCst)
    }

    pub(super) fn reasons(&self) -> u32 {
        self.reasons.load(SeqCst)
    }

    pub(super) fn acknowledge(&self, reasons: u32) {
        self.reasons.fetch_and(!reasons, SeqCst);
    }

    /// The edge for a saved reason may not have reached the saved interrupt controller, so it is repeated.
    pub(super) fn restore(&self, reasons: u32, broken: bool) {
        self.broken.store(broken, SeqCst);
        if reasons != 0 {
            self.raise(reasons);
        }
    }

    pub(super) fn reset(&self) {
        self.reasons.store(0, SeqCst);
        self.broken.store(false, SeqCst);
    }
}
