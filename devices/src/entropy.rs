//! virtio-rng: random bytes from the host kernel.
//!
//! Threads: one.

use std::io;
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use crate::Counts;
use crate::complaint::complain;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::threads::Kind;
use crate::virtio::{Device, Fault, Features, Job, Memory, Progress, Side, Virtqueue, Worker};

/// The most that one request gets. A driver asks again for the rest.
const LONGEST: usize = 4096;

counts!(Tally {
    entropy_event_count,
    entropy_event_fails,
    entropy_bytes,
    host_rng_fails,
    entropy_rate_limiter_throttled
});

struct Shared {
    limiter: Limiter,
    tally: Tally,
}

/// The entropy device.
pub struct Entropy {
    shared: Arc<Shared>,
    worker: Worker,
}

impl Entropy {
    /// A device that no driver has started yet.
    pub fn new(limits: Limits, memory: Memory) -> io::Result<Self> {
        let shared = Arc::new(Shared { limiter: Limiter::new(limits), tally: Tally::default() });
        Ok(Self { shared, worker: Worker::new(Kind::Entropy, "entropy".into(), memory)? })
    }
}

impl Job for Arc<Shared> {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let (mut ring, tally) = (queues[0].open(memory.arena())?, &self.tally);
        let Some(request) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        let bytes = &mut [0; LONGEST][..request.len(Side::ToGuest).min(LONGEST)];
        if let Err(then) = self.limiter.admit(bytes.len()) {
            tally.entropy_rate_limiter_throttled.add(1);
            ring.put_back([request]);
            return Ok(Progress::Idle(Some(then)));
        }
        let count = getrandom(&mut *bytes, GetRandomFlags::empty()).unwrap_or_else(|errno| {
            complain!("entropy: the host has given none: {errno}");
            tally.host_rng_fails.add(1);
            0
        });
        let written = request.reply(memory.arena(), &bytes[..count]).map(|()| count).unwrap_or_else(|flaw| {
            complain!("entropy: failed a request: {flaw}");
            tally.entropy_event_fails.add(1);
            0
        });
        tally.entropy_event_count.add(1);
        tally.entropy_bytes.add(written as u64);
        ring.stage(request, written)?;
        ring.publish().map(|()| Progress::Busy)
    }
}

impl Device for Entropy {
    fn kind(&self) -> u32 {
        VIRTIO_ID_RNG
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn queue_count(&self, _: Features) -> usize {
        1
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(&self, _: Features, queues: Vec<Virtqueue>) {
        self.worker.start(self.shared.clone(), queues);
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
    }

    fn counts(&self) -> Counts {
        self.shared.tally.read()
    }
}
