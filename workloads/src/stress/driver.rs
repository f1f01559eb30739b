//! Drivers that do to the virtio devices' registers and rings what Linux does, with one request in
//! flight on each queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};
use bellows_devices::Registers;
use bellows_devices::balloon::{self, Balloon};
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::virtio::{Device, Interrupt, Memory, Mmio};
use guest_mm::{AddressSpace, ByteSize};
use parking_lot::{Condvar, Mutex, MutexGuard};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use crate::crew::native::range;
use crate::program::{PAGE, Span};

/// Where the queues lie in boot memory. Each has a page of descriptors, of available and of used
/// entries, and one for its payload.
const QUEUES: u64 = 1 << 20;
const PAYLOAD: u64 = 3 * PAGE;
const NEXT: u64 = 1;
const WRITABLE: u64 = 2;

struct Transport {
    mmio: Mmio,
    line: EventFd,
    /// A device's queues share the line. One waiter at a time reads it, and then wakes the others.
    listening: Mutex<bool>,
    rung: Condvar,
}

impl Transport {
    fn set(&self, register: u32, value: u64) {
        self.mmio.write(register.into(), &(value as u32).to_le_bytes());
    }

    fn wait(&self, answered: impl Fn() -> Result<bool>) -> Result<()> {
        let mut listening = self.listening.lock();
        while !answered()? {
            if std::mem::replace(&mut *listening, true) {
                self.rung.wait(&mut listening);
            } else {
                MutexGuard::unlocked(&mut listening, || self.line.read())?;
                *listening = false;
                self.rung.notify_all();
            }
        }
        Ok(())
    }
}

struct Queue {
    space: Arc<AddressSpace>,
    transport: Arc<Transport>,
    number: u64,
    base: u64,
    sent: u16,
}

impl Queue {
    /// Sends a chain of addresses, lengths and flags, and waits for it to come back.
    fn call(&mut self, payload: &[u8], chain: &[(u64, u64, u64)]) -> Result<()> {
        let (memory, at) = (self.space.host_memory(), |offset| GuestAddress(self.base + offset));
        memory.write_slice(payload, at(PAYLOAD))?;
        for (index, &(address, len, flags)) in (0..).zip(chain) {
            memory.write_obj([address, len | flags << 32 | (index + 1) << 48], at(16 * index))?;
        }
        // Every chain starts at descriptor 0, which is what the zeroed ring says.
        self.sent = self.sent.wrapping_add(1);
        memory.store(self.sent, at(PAGE + 2), Release)?;
        self.transport.set(VIRTIO_MMIO_QUEUE_NOTIFY, self.number);
        self.transport.wait(|| Ok(memory.load::<u16>(at(2 * PAGE + 2), Acquire)? == self.sent))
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
        const VERSION_1: u64 = 1 << 32;
        const FEATURES_OK: u64 = 0b1011;
        const DRIVER_OK: u64 = 0b1111;
        let line = EventFd::new(EFD_CLOEXEC)?;
        let interrupt = Arc::new(Interrupt::new(line.try_clone()?));
        let device = Arc::new(build(interrupt.clone())?);
        let transport = Arc::new(Transport {
            mmio: Mmio::new(device.clone(), interrupt)?,
            line,
            listening: Mutex::new(false),
            rung: Condvar::new(),
        });
        for half in 0..2 {
            transport.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            transport.set(VIRTIO_MMIO_DRIVER_FEATURES, (device.features().0 | VERSION_1) >> (32 * half));
        }
        transport.set(VIRTIO_MMIO_STATUS, FEATURES_OK);
        let queue = |number| {
            let base = self.next_queue;
            self.next_queue += 4 * PAGE;
            for (register, value) in [
                (VIRTIO_MMIO_QUEUE_SEL, number),
                (VIRTIO_MMIO_QUEUE_NUM, 16),
                (VIRTIO_MMIO_QUEUE_DESC_LOW, base),
                (VIRTIO_MMIO_QUEUE_AVAIL_LOW, base + PAGE),
                (VIRTIO_MMIO_QUEUE_USED_LOW, base + 2 * PAGE),
                (VIRTIO_MMIO_QUEUE_READY, 1),
            ] {
                transport.set(register, value);
            }
            Mutex::new(Queue { space: self.space.clone(), transport: transport.clone(), number, base, sent: 0 })
        };
        let queues = (0..device.queue_count(device.features()) as u64).map(queue).collect();
        transport.set(VIRTIO_MMIO_STATUS, DRIVER_OK);
        Ok((device, queues))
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
    pub(super) fn balloon(&self, runs: &[Span], inflate: bool, rng: &mut fastrand::Rng) -> Result<u64> {
        let numbers = runs.iter().flat_map(|run| run.addresses()).map(|page| ((page / PAGE) as u32).to_le_bytes());
        let mut numbers: Vec<_> = numbers.collect();
        rng.shuffle(&mut numbers);
        for list in numbers.chunks(256).map(<[_]>::as_flattened) {
            let mut queue = if inflate { &self.inflate } else { &self.deflate }.lock();
            let chain = [(queue.base + PAYLOAD, list.len() as u64, 0)];
            queue.call(list, &chain)?;
        }
        Ok(numbers.len() as u64)
    }

    pub(super) fn report(&self, span: Span) -> Result<()> {
        self.reports.lock().call(&[], &[(span.start, span.pages * PAGE, WRITABLE)])
    }

    /// Plugs or unplugs one block.
    pub(super) fn plug(&self, device: usize, block: Span, plug: bool) -> Result<()> {
        let mut queue = self.hotplug[device].lock();
        let (request, reply) = (queue.base + PAYLOAD, queue.base + PAYLOAD + 24);
        let payload = [(!plug).into(), block.start, 1, u64::MAX].map(u64::to_le_bytes);
        queue.call(payload.as_flattened(), &[(request, 24, NEXT), (reply, 10, WRITABLE)])?;
        let status: u16 = queue.space.host_memory().read_obj(GuestAddress(reply))?;
        ensure!(status == 0, "virtio-mem answered {status} to the request for {block}");
        Ok(())
    }
}
