//! The one interrupt line of an MMIO device.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

use crate::virtio::interrupt::{Cause, Vectors};

/// An edge-triggered line, and the reasons for which it was raised.
///
/// A reason is stored before its edge. So a driver that reads the reasons after an edge sees it,
/// and one that acknowledged just too early gets a further edge.
#[derive(Debug)]
pub(super) struct Line {
    edge: EventFd,
    reasons: AtomicU32,
}

impl Line {
    pub(super) fn new(edge: EventFd) -> Self {
        Self { edge, reasons: AtomicU32::new(0) }
    }

    pub(super) fn acknowledge(&self, reasons: u32) {
        self.reasons.fetch_and(!reasons, SeqCst);
    }
}

impl Vectors for Line {
    fn raise(&self, cause: Cause) {
        self.repeat(match cause {
            Cause::Queue(_) => VIRTIO_MMIO_INT_VRING,
            Cause::Config => VIRTIO_MMIO_INT_CONFIG,
        });
    }

    fn reasons(&self) -> u32 {
        self.reasons.load(SeqCst)
    }

    /// Without a reason there is no edge.
    fn repeat(&self, reasons: u32) {
        if reasons != 0 {
            self.reasons.fetch_or(reasons, SeqCst);
            // Fails only if the eventfd is full, and then an edge is on its way already.
            let _ = self.edge.write(1);
        }
    }

    fn reset(&self) {
        self.acknowledge(u32::MAX);
    }
}
