//! A function's configuration space, and the layout of its BAR that this describes.

use std::ops::Range;

use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET};

pub(super) const BAR_BYTES: u32 = 0x4000;
pub(super) const COMMON: Range<u64> = 0..0x38;
pub(super) const STATUS: Range<u64> = 0x100..0x101;
pub(super) const DEVICE: Range<u64> = 0x1000..0x2000;
pub(super) const DOORBELLS: Range<u64> = 0x2000..0x3000;
pub(super) const DOORBELL_BYTES: u64 = 4;
pub(super) const MSIX_TABLE: Range<u64> = 0x3000..0x3800;
pub(super) const MSIX_PENDING: Range<u64> = 0x3800..0x3808;

/// The words that take writes.
pub(super) const COMMAND: usize = 1;
pub(super) const BAR: usize = 4;
pub(super) const MSIX_CONTROL: usize = 16;

const DECODES_MEMORY: u16 = 1 << 1;
/// That, bus mastering, and switching off the interrupt pin that it does not have.
const COMMAND_BITS: u16 = DECODES_MEMORY | 1 << 2 | 1 << 10;
const VIRTIO_VENDOR: u32 = 0x1af4;
const FIRST_MODERN_ID: u32 = 0x1040;
const HAS_CAPABILITIES: u32 = 1 << 20;

/// What the guest can change in it, but for MSI-X.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub(super) command: u16,
    pub(super) bar: u32,
}

impl Header {
    pub(super) fn new(command: u16, bar: u32) -> Self {
        Self { command: command & COMMAND_BITS, bar: bar & !(BAR_BYTES - 1) }
    }

    /// Where its BAR answers, which is only within the bus's `window`.
    pub(super) fn base(self, window: &Range<u64>) -> Option<u64> {
        Some(self.bar.into()).filter(|base| self.command & DECODES_MEMORY != 0 && window.contains(base))
    }

    /// Of a device of this `kind`.
    pub(super) fn word(self, index: usize, kind: u32, msix_control: u16) -> u32 {
        let class = match kind {
            VIRTIO_ID_NET => 0x02_0000,
            VIRTIO_ID_BLOCK => 0x01_8000,
            _ => 0xff_0000,
        };
        let identity = (FIRST_MODERN_ID + kind) << 16 | VIRTIO_VENDOR;
        match index {
            // The second is the subsystem's.
            0 | 11 => identity,
            COMMAND => HAS_CAPABILITIES | u32::from(self.command),
            2 => class << 8 | 1,
            BAR => self.bar,
            13 => 4 * MSIX_CONTROL as u32,
            MSIX_CONTROL.. => capabilities(msix_control).get(index - MSIX_CONTROL).copied().unwrap_or(0),
            _ => 0,
        }
    }
}

/// MSI-X, and then one for each part of virtio's registers.
fn capabilities(msix_control: u16) -> Vec<u32> {
    const MSIX: u32 = 0x11;
    const VENDORS_OWN: u32 = 9;
    let virtio = |kind: u32, part: Range<u64>, more: &[u32]| {
        let head = kind << 24 | (16 + 4 * more.len() as u32) << 16 | VENDORS_OWN;
        [&[head, 0, part.start as u32, (part.end - part.start) as u32], more].concat()
    };
    let list = [
        vec![u32::from(msix_control) << 16 | MSIX, MSIX_TABLE.start as u32, MSIX_PENDING.start as u32],
        virtio(1, COMMON, &[]),
        virtio(2, DOORBELLS, &[DOORBELL_BYTES as u32]),
        virtio(3, STATUS, &[]),
        virtio(4, DEVICE, &[]),
    ];
    let mut words = Vec::new();
    for (place, capability) in list.iter().enumerate() {
        let next = if place + 1 < list.len() { 4 * (MSIX_CONTROL + words.len() + capability.len()) } else { 0 };
        words.extend([capability[0] | (next as u32) << 8].iter().chain(&capability[1..]));
    }
    words
}
