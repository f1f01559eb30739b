//! virtio-pmem: a file in the guest's address space. The device only says where that is, and flushes it.
//!
//! Threads: one.

use std::fs::File;
use std::io;
use std::sync::Arc;

use guest_mm::{ByteSize, PageRange};
use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use crate::Counts;
use crate::complaint::complain;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::threads::Kind;
use crate::virtio::{Device, Fault, Features, Job, Memory, Progress, Virtqueue, Worker};

/// The only kind of request.
const FLUSH: [u8; 4] = 0u32.to_le_bytes();

counts!(Tally { queue_event_count, event_fails, rate_limiter_throttled_events });

struct Shared {
    name: String,
    range: PageRange,
    /// `None` if the guest cannot write to it.
    file: Option<Arc<File>>,
    limiter: Limiter,
    tally: Tally,
}

/// A pmem device.
pub struct Pmem {
    shared: Arc<Shared>,
    worker: Worker,
}

impl Pmem {
    /// `written` is the file behind `range`, unless that is read-only. Each flush counts as an operation, and as
    /// many bytes as the range has.
    pub fn new(
        id: &str,
        range: PageRange,
        written: Option<Arc<File>>,
        limits: Limits,
        memory: Memory,
    ) -> io::Result<Self> {
        let (name, limiter) = (format!("pmem {id}"), Limiter::new(limits));
        let worker = Worker::new(Kind::Disk, name.clone(), memory)?;
        Ok(Self { shared: Arc::new(Shared { name, range, file: written, limiter, tally: Tally::default() }), worker })
    }

    /// Where its file lies in the guest.
    pub fn range(&self) -> PageRange {
        self.shared.range
    }

    /// Changes its rate limits.
    pub fn limit(&self, limits: Limits) {
        self.shared.limiter.update(limits);
        self.worker.wake();
    }
}

impl Job for Arc<Shared> {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        let Some(request) = queues[0].pop(memory.arena())? else { return Ok(Progress::Idle(None)) };
        if let Err(then) = self.limiter.admit(self.range.size().bytes() as usize) {
            self.tally.rate_limiter_throttled_events.add(1);
            queues[0].open(memory.arena())?.put_back([request]);
            return Ok(Progress::Idle(Some(then)));
        }
        self.tally.queue_event_count.add(1);
        let flushed = match request.read(memory.arena(), ByteSize::new(FLUSH.len() as u64)) {
            Ok(kind) if kind == FLUSH => self.file.as_deref().map_or(Ok(()), File::sync_data),
            Ok(_) => Err(io::Error::other("it is no flush")),
            Err(flaw) => Err(io::Error::other(flaw)),
        };
        if let Err(error) = &flushed {
            complain!("{}: failed a request: {error}", self.name);
            self.tally.event_fails.add(1);
        }
        let status = u32::from(flushed.is_err()).to_le_bytes();
        let written = request.reply(memory.arena(), &status).map_or(0, |()| status.len());
        queues[0].complete(memory.arena(), request, written).map(|()| Progress::Busy)
    }
}

impl Device for Pmem {
    fn kind(&self) -> u32 {
        VIRTIO_ID_PMEM
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn queue_count(&self, _: Features) -> usize {
        1
    }

    fn config(&self) -> Vec<u8> {
        [self.shared.range.start().get(), self.shared.range.size().bytes()].map(u64::to_le_bytes).concat()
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
