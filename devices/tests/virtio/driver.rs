//! A driver that does to the registers and rings what a guest would.

use std::sync::Arc;

use bellows_devices::Registers;
use bellows_devices::saved::RestoreError;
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
    base: u64,
    /// Where each queue's three pages start.
    pub rings: [u64; 4],
    added: [u16; 4],
    /// The next descriptor. They are used in turn.
    descriptor: [u16; 4],
    taken: [u16; 4],
}

impl Driver {
    pub fn new<D: Device + 'static>(guest: &Guest, build: impl FnOnce(Arc<Interrupt>) -> D) -> (Self, Arc<D>) {
        let line = EventFd::new(EFD_NONBLOCK).unwrap();
        let interrupt = Arc::new(Interrupt::new(line.try_clone().unwrap()));
        let device = Arc::new(build(interrupt.clone()));
        let mmio = Mmio::new(device.clone(), interrupt).unwrap();
        let rings = [0, 1, 2, 3].map(|queue| MIB + queue * 0x3000);
        (
            Self {
                guest: guest.clone(),
                mmio,
                line,
                base: MIB,
                rings,
                added: [0; 4],
                descriptor: [0; 4],
                taken: [0; 4],
            },
            device,
        )
    }

    /// The state of the paused device, as a snapshot has it.
    pub fn save(&self) -> serde_json::Value {
        assert_eq!(self.mmio.save(), self.mmio.save());
        serde_json::to_value(self.mmio.save()).unwrap()
    }

    /// Goes on with a new device that has `state`, and is paused.
    pub fn restore<D: Device + 'static>(
        &mut self,
        state: serde_json::Value,
        build: impl FnOnce(Arc<Interrupt>) -> D,
    ) -> Result<Arc<D>, RestoreError> {
        let (new, device) = Self::new(&self.guest, build);
        new.mmio.restore(&serde_json::from_value(state).unwrap())?;
        (self.mmio, self.line) = (new.mmio, new.line);
        Ok(device)
    }

    /// Moves the rings, so that a second driver can share the guest.
    pub fn move_rings(&mut self, by: u64) {
        (self.base, self.rings) = (self.base + by, self.rings.map(|ring| ring + by));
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
        self.guest.write(self.base, &[0; 4 * 0x3000]);
        (self.added, self.descriptor, self.taken) = Default::default();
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
        let head = self.descriptor[queue];
        let place = |index: usize| (head + index as u16) % QUEUE_SIZE;
        for (index, &(at, len, flags)) in chain.iter().enumerate() {
            let (flags, next) = if index + 1 == chain.len() { (flags, head) } else { (flags | NEXT, place(index + 1)) };
            let link = [&at.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
            self.guest.write(self.rings[queue] + 16 * u64::from(place(index)), &link.concat());
        }
        self.descriptor[queue] = place(chain.len());
        self.guest
            .write(self.rings[queue] + 0x1004 + 2 * u64::from(self.added[queue] % QUEUE_SIZE), &head.to_le_bytes());
        self.added[queue] = self.added[queue].wrapping_add(1);
        self.guest.write(self.rings[queue] + 0x1002, &self.added[queue].to_le_bytes());
        self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
    }

    /// How many requests have come back.
    pub fn used(&self, queue: usize) -> u16 {
        u16::from_le_bytes(self.guest.read(self.rings[queue] + 0x2002))
    }

    pub fn is_answered(&self, queue: usize) -> bool {
        self.used(queue) == self.added[queue]
    }

    /// Waits for the next request that comes back, and returns its first buffer and the bytes written.
    #[track_caller]
    pub fn take(&mut self, queue: usize) -> (u64, usize) {
        eventually("a request comes back", || self.used(queue) != self.taken[queue]);
        let entry = self.rings[queue] + 0x2004 + 8 * u64::from(self.taken[queue] % QUEUE_SIZE);
        self.taken[queue] = self.taken[queue].wrapping_add(1);
        let [head, written] = [entry, entry + 4].map(|at| u32::from_le_bytes(self.guest.read(at)));
        (u64::from_le_bytes(self.guest.read(self.rings[queue] + 16 * u64::from(head))), written as usize)
    }

    #[track_caller]
    pub fn call(&mut self, queue: usize, chain: &[(u64, u32, u16)]) {
        self.submit(queue, chain);
        eventually("the request comes back", || self.is_answered(queue));
    }
}
