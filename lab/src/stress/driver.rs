//! Drivers that do to the virtio devices' registers and rings what Linux does, with one request in
//! flight on each queue.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bellows_devices::balloon::{self, Balloon};
use bellows_devices::driver::{Link, Ring, Transport, VERSION_1, WRITABLE};
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::virtio::{Device, Interrupt, Memory};
use guest_mm::{AddressSpace, ByteSize};
use parking_lot::{Condvar, Mutex, MutexGuard};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use crate::program::{PAGE, Span};
use crate::vcpus::native::range;

/// Where the queues lie in boot memory. Each has its ring, and then a page for its payload.
pub(super) const QUEUES: u64 = 1 << 20;

struct Attached {
    transport: Transport,
    /// A device's queues share the line. One waiter at a time reads it, and then wakes the others.
    listening: Mutex<bool>,
    rung: Condvar,
}

impl Attached {
    fn wait(&self, answered: impl Fn() -> Result<bool>) -> Result<()> {
        let mut listening = self.listening.lock();
        while !answered()? {
            ensure!(!self.transport.needs_reset(), "a device has found its queue broken, and demands a reset");
            if std::mem::replace(&mut *listening, true) {
                self.rung.wait(&mut listening);
            } else {
                MutexGuard::unlocked(&mut listening, || self.transport.line.read())?;
                *listening = false;
                self.rung.notify_all();
            }
        }
        Ok(())
    }
}

struct Queue {
    space: Arc<AddressSpace>,
    device: Arc<Attached>,
    number: usize,
    ring: Ring,
}

impl Queue {
    fn payload_at(&self) -> u64 {
        self.ring.base + Ring::BYTES
    }

    /// Sends a chain, and waits for it to come back.
    fn call(&mut self, vcpu: &Memory, payload: &[u8], chain: &[Link]) -> Result<()> {
        let memory = self.space.host_memory();
        memory.write_slice(payload, GuestAddress(self.payload_at()))?;
        self.ring.submit(memory, chain)?;
        self.device.transport.notify_from(vcpu, self.number);
        self.device.wait(|| Ok(self.ring.is_answered(memory)?))
    }
}

pub(super) struct Drivers {
    inflate: Mutex<Queue>,
    deflate: Mutex<Queue>,
    reports: Mutex<Queue>,
    hotplug: Vec<Mutex<Queue>>,
}

struct Builder<'a> {
    space: &'a Arc<AddressSpace>,
    next_queue: u64,
}

impl Builder<'_> {
    /// Builds a device, and starts it with all that it offers.
    fn attach<D: Device + 'static>(
        &mut self,
        build: impl FnOnce(Arc<Interrupt>) -> std::io::Result<D>,
    ) -> Result<(Arc<D>, Vec<Mutex<Queue>>)> {
        let (transport, device) = Transport::new(EventFd::new(EFD_CLOEXEC)?, build)?;
        let ring = |_| {
            let base = self.next_queue;
            self.next_queue += Ring::BYTES + PAGE;
            Ring::new(base, 16)
        };
        let rings = Vec::from_iter((0..device.queue_count(device.features())).map(ring));
        ensure!(transport.start(device.features().0 | VERSION_1, &rings), "a device refuses its own features");
        let attached = Arc::new(Attached { transport, listening: Mutex::new(false), rung: Condvar::new() });
        let queue = |(number, ring)| Queue { space: self.space.clone(), device: attached.clone(), number, ring };
        Ok((device, rings.into_iter().enumerate().map(queue).map(Mutex::new).collect()))
    }
}

impl Drivers {
    /// `memory` gives each device thread its arena. Every hotplug region may be plugged in full.
    pub(super) fn new(space: &Arc<AddressSpace>, regions: &[Span], mut memory: impl FnMut() -> Memory) -> Result<Self> {
        let (mut builder, mut options) = (Builder { space, next_queue: QUEUES }, balloon::Options::default());
        options.reporting = Some(memory());
        let (_, queues) = builder.attach(|line| Balloon::new(options, memory(), line))?;
        let Ok([inflate, deflate, reports]) = <[_; 3]>::try_from(queues) else { unreachable!("it has three queues") };
        let mut hotplug = Vec::new();
        for region in regions.iter().copied().map(range) {
            let (device, queues) = builder.attach(|line| Mem::new(region, ByteSize::BLOCK, memory(), line))?;
            Hotplug::new(vec![device], region.size()).request(region.size());
            hotplug.extend(queues);
        }
        Ok(Self { inflate, deflate, reports, hotplug })
    }

    /// Inflates or deflates these runs, in random order, and returns the number of pages.
    pub(super) fn balloon(&self, vcpu: &Memory, runs: &[Span], inflate: bool, rng: &mut fastrand::Rng) -> Result<u64> {
        let numbers = runs.iter().flat_map(|run| run.addresses()).map(|page| ((page / PAGE) as u32).to_le_bytes());
        let mut numbers: Vec<_> = numbers.collect();
        rng.shuffle(&mut numbers);
        for list in numbers.chunks(256).map(<[_]>::as_flattened) {
            let mut queue = if inflate { &self.inflate } else { &self.deflate }.lock();
            let chain = [(queue.payload_at(), list.len() as u32, 0)];
            queue.call(vcpu, list, &chain)?;
        }
        Ok(numbers.len() as u64)
    }

    pub(super) fn report(&self, vcpu: &Memory, span: Span) -> Result<()> {
        self.reports.lock().call(vcpu, &[], &[(span.start, (span.pages * PAGE).try_into()?, WRITABLE)])
    }

    /// Plugs or unplugs one block.
    pub(super) fn plug(&self, vcpu: &Memory, device: usize, block: Span, plug: bool) -> Result<()> {
        let mut queue = self.hotplug[device].lock();
        let (request, reply) = (queue.payload_at(), queue.payload_at() + 24);
        let payload = [(!plug).into(), block.start, 1, u64::MAX].map(u64::to_le_bytes);
        queue.call(vcpu, payload.as_flattened(), &[(request, 24, 0), (reply, 10, WRITABLE)])?;
        let status: u16 = queue.space.host_memory().read_obj(GuestAddress(reply))?;
        ensure!(status == 0, "virtio-mem answered {status} to the request for {block}");
        Ok(())
    }
}
