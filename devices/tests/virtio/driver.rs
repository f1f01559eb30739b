//! The shared fake driver, with waits and on a test's guest.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bellows_devices::driver::{Link, Ring, Transport};
pub use bellows_devices::driver::{NEXT, VERSION_1, WRITABLE};
use bellows_devices::saved::RestoreError;
use bellows_devices::virtio::{Device, Interrupt};
use bellows_devices::{Observer, Operation};
use guest_mm::{ArenaId, PageRange};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::{Guest, MIB, eventually};

/// Where requests keep their payload.
pub const SCRATCH: u64 = 2 * MIB;
const QUEUE_SIZE: u16 = 64;

pub struct Driver {
    pub guest: Guest,
    transport: Transport,
    base: u64,
    pub rings: [Ring; 4],
}

/// Whether it has heard of a change in arena 0.
#[derive(Default)]
pub struct Witness(AtomicBool);

impl Observer for Witness {
    fn served(&self, arena: ArenaId, _: Operation, _: Vec<PageRange>, _: Duration) {
        self.0.store(arena == ArenaId(0), Relaxed);
    }
}

impl Deref for Driver {
    type Target = Transport;

    fn deref(&self) -> &Transport {
        &self.transport
    }
}

impl Driver {
    pub fn new<D: Device + 'static>(guest: &Guest, build: impl FnOnce(Arc<Interrupt>) -> D) -> (Self, Arc<D>) {
        let (transport, device) = Transport::new(EventFd::new(EFD_NONBLOCK).unwrap(), |line| Ok(build(line))).unwrap();
        let rings = [0, 1, 2, 3].map(|queue| Ring::new(MIB + queue * Ring::BYTES, QUEUE_SIZE));
        (Self { guest: guest.clone(), transport, base: MIB, rings }, device)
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
        self.transport = new.transport;
        Ok(device)
    }

    /// Moves the rings, so that a second driver can share the guest.
    pub fn move_rings(&mut self, by: u64) {
        self.base += by;
        self.rings.iter_mut().for_each(|ring| ring.base += by);
    }

    /// Resets and starts the device, and returns whether it took the features.
    pub fn start(&mut self, features: u64, queues: usize) -> bool {
        self.reset();
        self.guest.write(self.base, &[0; 4 * Ring::BYTES as usize]);
        self.rings = self.rings.map(|ring| Ring::new(ring.base, ring.size));
        self.transport.start(features, &self.rings[..queues])
    }

    pub fn submit(&mut self, queue: usize, chain: &[Link]) {
        self.rings[queue].submit(&self.guest.access(), chain).unwrap();
        self.notify(queue);
    }

    /// Sends a chain as the vCPU with arena 0 does, and says whether that has changed the map itself.
    #[track_caller]
    pub fn call_as_vcpu(&mut self, queue: usize, chain: &[Link]) -> bool {
        let witness = self.submit_as_vcpu(queue, chain);
        eventually("the request comes back", || self.is_answered(queue));
        witness.0.load(Relaxed)
    }

    pub fn submit_as_vcpu(&mut self, queue: usize, chain: &[Link]) -> Arc<Witness> {
        let witness = Arc::new(Witness::default());
        self.rings[queue].submit(&self.guest.access(), chain).unwrap();
        self.notify_from(&self.guest.memory(0).observed_by(Some(witness.clone())), queue);
        witness
    }

    /// How many requests have come back.
    pub fn used(&self, queue: usize) -> u16 {
        self.rings[queue].used(&self.guest.access()).unwrap()
    }

    pub fn is_answered(&self, queue: usize) -> bool {
        self.rings[queue].is_answered(&self.guest.access()).unwrap()
    }

    /// Waits for the next request that comes back, and returns its first buffer and the bytes written.
    #[track_caller]
    pub fn take(&mut self, queue: usize) -> (u64, usize) {
        let mut entry = None;
        eventually("a request comes back", || {
            entry = self.rings[queue].take(&self.guest.access()).unwrap();
            entry.is_some()
        });
        let [head, written] = entry.unwrap();
        (u64::from_le_bytes(self.guest.read(self.rings[queue].base + 16 * u64::from(head))), written as usize)
    }

    #[track_caller]
    pub fn call(&mut self, queue: usize, chain: &[Link]) {
        self.submit(queue, chain);
        eventually("the request comes back", || self.is_answered(queue));
    }
}
