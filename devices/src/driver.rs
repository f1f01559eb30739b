//! The guest's side of a virtio device: what a driver does to the registers and the rings. Tests, stress
//! runs and fuzz targets share it. It is no part of the stable interface.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use virtio_bindings::virtio_config::VIRTIO_CONFIG_S_NEEDS_RESET;
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};
use vmm_sys_util::eventfd::EventFd;

use crate::Registers;
use crate::virtio::{Device, Interrupt, Memory, Mmio};

/// The feature that every driver must take.
pub const VERSION_1: u64 = 1 << 32;
/// A descriptor's flag: another follows.
pub const NEXT: u16 = 1;
/// A descriptor's flag: its buffer is for the device to fill.
pub const WRITABLE: u16 = 2;
/// A descriptor's flag: its buffer is a table of descriptors.
pub const INDIRECT: u16 = 4;

const PAGE: u64 = 0x1000;
const FEATURES_OK: u32 = 0b1011;
const DRIVER_OK: u32 = 0b1111;

/// A buffer's address, length and flags.
pub type Link = (u64, u32, u16);

/// Guest memory, checked or not.
pub trait Ram: Bytes<GuestAddress, E = GuestMemoryError> {}

impl<T: Bytes<GuestAddress, E = GuestMemoryError>> Ram for T {}

/// A device's registers and its interrupt line.
pub struct Transport {
    /// The registers.
    pub mmio: Mmio,
    /// Counts the interrupts.
    pub line: EventFd,
    device: Arc<dyn Device>,
}

impl Transport {
    /// Builds a device that interrupts through `line`.
    pub fn new<D: Device>(
        line: EventFd,
        build: impl FnOnce(Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<(Self, Arc<D>)> {
        let (mmio, device) = Mmio::new(line.try_clone()?, build)?;
        Ok((Self { mmio, line, device: device.clone() }, device))
    }

    /// Reads a register.
    pub fn get(&self, register: u32) -> u32 {
        let mut word = [0; 4];
        self.mmio.read(register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    /// Writes one.
    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    /// Resets the device.
    pub fn reset(&self) {
        self.set(VIRTIO_MMIO_STATUS, 0);
    }

    /// Starts a device that is new or was reset, on rings that are zeroed. Returns whether it took the features.
    pub fn start(&self, features: u64, rings: &[Ring]) -> bool {
        for page in 0..2 {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, page);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, (features >> (32 * page)) as u32);
        }
        self.set(VIRTIO_MMIO_STATUS, FEATURES_OK);
        for (queue, ring) in (0..).zip(rings) {
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue);
            self.set(VIRTIO_MMIO_QUEUE_NUM, ring.size.into());
            let parts = [VIRTIO_MMIO_QUEUE_DESC_LOW, VIRTIO_MMIO_QUEUE_AVAIL_LOW, VIRTIO_MMIO_QUEUE_USED_LOW];
            for (register, at) in parts.into_iter().zip([ring.base, ring.available_at(), ring.used_at()]) {
                self.set(register, at as u32);
                self.set(register + 4, (at >> 32) as u32);
            }
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
        self.set(VIRTIO_MMIO_STATUS, DRIVER_OK);
        self.get(VIRTIO_MMIO_STATUS) & DRIVER_OK == DRIVER_OK
    }

    /// Whether the device has given up.
    pub fn needs_reset(&self) -> bool {
        self.get(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_NEEDS_RESET != 0
    }

    /// Rings a queue's doorbell.
    pub fn notify(&self, queue: usize) {
        self.set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32);
    }

    /// The same for the vCPU that has `memory`, which may then serve the request itself.
    pub fn notify_from(&self, memory: &Memory, queue: usize) {
        self.mmio.notify_from(memory, queue as u32);
    }

    /// Does a paused device's work on this thread, so that the same input has the same effect each time.
    /// Returns whether `most` steps were enough for each of its workers. Like them, it blocks `SIGPIPE` for good.
    pub fn serve_here(&self, memory: &Memory, most: usize) -> bool {
        crate::threads::block_sigpipe();
        self.device.workers().into_iter().filter(|worker| !worker.serve_here(memory, most)).count() == 0
    }

    /// Waits until a running device has seen the requests that are in its queues now.
    pub fn catch_up(&self) {
        self.device.workers().into_iter().for_each(|worker| worker.catch_up());
    }
}

/// A descriptor as it lies in a table.
pub fn descriptor((at, len, flags): Link, next: u16) -> [u8; 16] {
    (u128::from(at) | u128::from(len) << 64 | u128::from(flags) << 96 | u128::from(next) << 112).to_le_bytes()
}

/// One queue: a page each of descriptors, available entries and used entries.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    /// Where its pages start.
    pub base: u64,
    /// The number of descriptors.
    pub size: u16,
    added: u16,
    /// The next descriptor. They are used in turn.
    descriptor: u16,
    taken: u16,
}

impl Ring {
    /// Of its three pages.
    pub const BYTES: u64 = 3 * PAGE;

    /// An empty one.
    pub fn new(base: u64, size: u16) -> Self {
        Self { base, size, added: 0, descriptor: 0, taken: 0 }
    }

    /// Where the available ring starts.
    pub fn available_at(&self) -> u64 {
        self.base.wrapping_add(PAGE)
    }

    /// Where the used ring starts.
    pub fn used_at(&self) -> u64 {
        self.base.wrapping_add(2 * PAGE)
    }

    /// Adds a chain, and returns its head. A last link that has [`NEXT`] loops to the first.
    pub fn submit(&mut self, memory: &impl Ram, chain: &[Link]) -> Result<u16, GuestMemoryError> {
        let (head, size) = (self.descriptor, self.size);
        let place = |index: usize| (head + index as u16) % size;
        for (index, &(at, len, flags)) in chain.iter().enumerate() {
            let (flags, next) = if index + 1 == chain.len() { (flags, head) } else { (flags | NEXT, place(index + 1)) };
            let entry = GuestAddress(self.base.wrapping_add(16 * u64::from(place(index))));
            memory.write_slice(&descriptor((at, len, flags), next), entry)?;
        }
        self.descriptor = place(chain.len());
        self.offer(memory, head).map(|()| head)
    }

    /// Adds the chain that starts at the descriptor `head`.
    pub fn offer(&mut self, memory: &impl Ram, head: u16) -> Result<(), GuestMemoryError> {
        let at = |offset| GuestAddress(self.available_at().wrapping_add(offset));
        let (entry, index) = (at(4 + 2 * u64::from(self.added % self.size)), at(2));
        memory.write_obj(head, entry)?;
        self.added = self.added.wrapping_add(1);
        // Release, paired with the device's Acquire of the index: it then sees the chain and its data.
        memory.store(self.added, index, Release)
    }

    /// How many requests have come back.
    pub fn used(&self, memory: &impl Ram) -> Result<u16, GuestMemoryError> {
        // Acquire, paired with the Release in the device's `publish`.
        memory.load(GuestAddress(self.used_at().wrapping_add(2)), Acquire)
    }

    /// Whether all have.
    pub fn is_answered(&self, memory: &impl Ram) -> Result<bool, GuestMemoryError> {
        Ok(self.used(memory)? == self.added)
    }

    /// The head of the next request that has come back, and the bytes written into it.
    pub fn take(&mut self, memory: &impl Ram) -> Result<Option<[u32; 2]>, GuestMemoryError> {
        if self.used(memory)? == self.taken {
            return Ok(None);
        }
        let entry = self.used_at().wrapping_add(4 + 8 * u64::from(self.taken % self.size));
        self.taken = self.taken.wrapping_add(1);
        memory.read_obj(GuestAddress(entry)).map(Some)
    }
}
