//! A driver that does to the registers and rings what a guest would.

use std::sync::Arc;

use bellows_devices::Registers;
use bellows_devices::virtio::{Device, Interrupt, Mmio};
use virtio_bindings::virtio_mmio::*;
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::{Guest, MIB, eventually};

pub const VERSION_1: u64 = 1 << 32;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
/// Where requests keep their payload.
pub const SCRATCH: u64 = 2 * MIB;
const QUEUE_SIZE: u16 = 64;

pub struct Driver {
    pub guest: Guest,
    pub mmio: Mmio,
    pub line: EventFd,
    /// Where each queue's three pages start.
    pub rings: [u64; 4],
    added: [u16; 4],
}

impl Driver {
    pub fn new<D: Device + 'static>(guest: &Guest, build: impl FnOnce(Arc<Interrupt>) -> D) -> (Self, Arc<D>) {
        let line = EventFd::new(EFD_NONBLOCK).unwrap();
        let interrupt = Arc::new(Interrupt::new(line.try_clone().unwrap()));
        let device = Arc::new(build(interrupt.clone()));
        let mmio = Mmio::new(device.clone(), interrupt).unwrap();
        let rings = [0, 1, 2, 3].map(|queue| MIB + queue * 0x3000);
        (Self { guest: guest.clone(), mmio, line, rings, added: [0; 4] }, device)
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut word = [0; 4];
        self.mmio.read(register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    /// Resets and starts the device, and returns whether it took the features.
    pub fn start(&mut self, features: u64, queues: usize) -> bool {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.guest.write(MIB, &[0; 4 * 0x3000]);
        self.added = [0; 4];
        for page in 0..2 {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
        }
        self.set(VIRTIO_MMIO_STATUS, 0b1011);
        for (queue, ring) in (0..).zip(&self.rings[..queues]) {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            self.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_SIZE.into());
            let parts = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
            for (at, register) in (*ring..).step_by(0x1000).zip(parts) {
                self.set(register, at as u32);
                self.set(register + 4, (at >> 32) as u32);
            }
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(VIRTIO_MMIO_STATUS, 0b1111);
        self.get(VIRTIO_MMIO_STATUS) & 0b1111 == 0b1111
    }

    pub fn needs_reset(&self) -> bool {
        self.get(VIRTIO_MMIO_STATUS) & 0x40 != 0
    }

    /// Adds a chain of (address, length, flags). A last link that has `NEXT` loops to the first.
    pub fn submit(&mut self, queue: usize, chain: &[(u64, u32, u16)]) {
        for (index, &(at, len, flags)) in chain.iter().enumerate() {
            let next = ((index + 1) % chain.len()) as u16;
            let flags = if next == 0 { flags } else { flags | NEXT };
            let link = [&at.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
            self.guest.write(self.rings[queue] + 16 * index as u64, &link.concat());
        }
        // Every chain starts at descriptor 0, which is what the zeroed ring says.
        self.added[queue] = self.added[queue].wrapping_add(1);
        self.guest.write(self.rings[queue] + 0x1002, &self.added[queue].to_le_bytes());
        self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
    }

    pub fn is_answered(&self, queue: usize) -> bool {
        u16::from_le_bytes(self.guest.read(self.rings[queue] + 0x2002)) == self.added[queue]
    }

    #[track_caller]
    pub fn call(&mut self, queue: usize, chain: &[(u64, u32, u16)]) {
        self.submit(queue, chain);
        eventually("the request comes back", || self.is_answered(queue));
    }
}
