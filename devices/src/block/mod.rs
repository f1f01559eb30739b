//! virtio-blk: a file, a block device or a stack of layers, as a disk.
//!
//! Threads: one for each queue. Data moves between the file and guest memory with no copy in between.

mod disk;
mod flushes;
mod requests;
mod transfer;
mod uring;
mod vhost;
mod writeback;
mod zeroing;

use std::io;
use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_WRITE_ZEROES, virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use disk::{Disk, Medium, Watcher};
pub use vhost::VhostBlock;

use crate::Counts;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, MOST_LANES, Memory, Virtqueue, Worker};
use flushes::Flushes;
use uring::Uring;

/// The buffers that a driver may give one request's data. Each costs a guard on guest memory.
const MOST_SEGMENTS: u32 = 64;

counts!(Tally {
    read_count,
    read_bytes,
    write_count,
    write_bytes,
    discard_count,
    discard_bytes,
    flush_count,
    execute_fails,
    invalid_reqs_count,
    update_count,
    rate_limiter_throttled_events,
    io_engine_throttled_events,
});

/// How a disk behaves.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Fails every write.
    pub read_only: bool,
    /// Lets the guest ask that its writes be made durable. Without it they last as the host's cache does.
    pub flushes: bool,
    /// Keeps many requests in flight, through io_uring.
    pub asynchronous: bool,
    /// Its rate limits.
    pub limits: Limits,
}

/// What the threads and the owner share.
struct Shared {
    name: String,
    options: Options,
    disk: Mutex<Arc<Disk>>,
    limiter: Limiter,
    flushes: Flushes,
    tally: Tally,
}

/// What serves one queue.
struct Lane {
    worker: Worker,
    /// Only the thread locks it. It outlives a reset, since confinement forbids making another.
    uring: Option<Arc<Mutex<Uring>>>,
}

impl Lane {
    fn new(shared: &Shared, memory: Memory) -> io::Result<Self> {
        let uring = shared.options.asynchronous.then(Uring::new).transpose()?;
        let worker = Worker::new(Kind::Disk, shared.name.clone(), memory)?;
        uring.iter().try_for_each(|uring| worker.watch(uring))?;
        Ok(Self { worker, uring: uring.map(|uring| Arc::new(uring.into())) })
    }
}

/// A block device.
pub struct Block {
    shared: Arc<Shared>,
    interrupt: Arc<Interrupt>,
    lanes: Vec<Lane>,
}

impl Block {
    /// `id` names its threads, and the disk in the log.
    pub fn new(id: &str, disk: Disk, options: Options, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        let (name, disk, limiter) = (format!("disk {id}"), Mutex::new(Arc::new(disk)), Limiter::new(options.limits));
        let shared = Shared { name, options, disk, limiter, flushes: Flushes::default(), tally: Tally::default() };
        Ok(Self { lanes: vec![Lane::new(&shared, memory)?], shared: shared.into(), interrupt })
    }

    /// Gives it a further queue for each of these `memories`, up to [`MOST_LANES`] in all.
    pub fn with_lanes(mut self, memories: Vec<Memory>) -> io::Result<Self> {
        for memory in memories.into_iter().take(MOST_LANES - self.lanes.len()) {
            self.lanes.push(Lane::new(&self.shared, memory)?);
        }
        Ok(self)
    }

    /// Serves later requests from `disk`, and tells the guest its size. Returns the earlier disk, on
    /// which the requests in flight still end. It does not wait for them.
    pub fn replace(&self, disk: Disk) -> Arc<Disk> {
        let earlier = std::mem::replace(&mut *self.shared.disk.lock(), Arc::new(disk));
        self.shared.tally.update_count.add(1);
        self.interrupt.config_changed();
        earlier
    }

    /// Makes every finished write durable, if the disk takes flushes.
    pub fn flush(&self) -> io::Result<()> {
        if self.shared.options.flushes { self.flush_anyway() } else { Ok(()) }
    }

    /// The same for any disk. A failure also fails the guest's next flush, or its next write if it sends none. Until
    /// then this call fails again, unless the guest has never written.
    pub fn flush_anyway(&self) -> io::Result<()> {
        let disk = self.shared.disk.lock().clone();
        self.flush_image(&disk)
    }

    /// The same for an image that it has or had.
    pub fn flush_image(&self, disk: &Disk) -> io::Result<()> {
        if self.shared.options.read_only { Ok(()) } else { self.shared.flushes.for_owner(|| disk.flush()) }
    }

    /// Fails while the guest takes writes for done that a failed flush may have cost.
    pub fn check_nothing_lost(&self) -> io::Result<()> {
        self.shared.flushes.for_owner(|| Ok(()))
    }

    /// How many of the guest's own flushes the host has failed.
    pub fn failed_flushes(&self) -> u64 {
        self.shared.flushes.guests_failures()
    }

    /// Of its image.
    pub fn metadata(&self) -> io::Result<std::fs::Metadata> {
        self.shared.disk.lock().file.metadata()
    }

    /// Changes its rate limits.
    pub fn limit(&self, limits: Limits) {
        self.shared.limiter.update(limits);
        self.workers().into_iter().for_each(Worker::wake);
    }
}

fn set_queue_count(config: &mut [u8], count: usize) {
    config[offset_of!(virtio_blk_config, num_queues)..][..2].copy_from_slice(&(count as u16).to_le_bytes());
}

impl Device for Block {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> Features {
        Features::default()
            .with(VIRTIO_RING_F_EVENT_IDX, true)
            .with(VIRTIO_RING_F_INDIRECT_DESC, true)
            .with(VIRTIO_BLK_F_SEG_MAX, true)
            .with(VIRTIO_BLK_F_MQ, self.lanes.len() > 1)
            .with(VIRTIO_BLK_F_RO, self.shared.options.read_only)
            .with(VIRTIO_BLK_F_FLUSH, self.shared.options.flushes)
            .with(VIRTIO_BLK_F_DISCARD, !self.shared.options.read_only)
            .with(VIRTIO_BLK_F_WRITE_ZEROES, !self.shared.options.read_only)
    }

    fn queue_count(&self, features: Features) -> usize {
        if features.has(VIRTIO_BLK_F_MQ) { self.lanes.len() } else { 1 }
    }

    fn needs_queue(&self, number: usize, _: Features) -> bool {
        number == 0
    }

    fn config(&self) -> Vec<u8> {
        let mut config = self.shared.disk.lock().sectors.to_le_bytes().to_vec();
        for (offset, value) in [
            (offset_of!(virtio_blk_config, seg_max), MOST_SEGMENTS),
            (offset_of!(virtio_blk_config, max_discard_sectors), zeroing::MOST_SECTORS),
            (offset_of!(virtio_blk_config, max_discard_seg), 1),
            (offset_of!(virtio_blk_config, discard_sector_alignment), zeroing::ALIGNMENT_SECTORS),
            (offset_of!(virtio_blk_config, max_write_zeroes_sectors), zeroing::MOST_SECTORS),
            (offset_of!(virtio_blk_config, max_write_zeroes_seg), 1),
            (offset_of!(virtio_blk_config, write_zeroes_may_unmap), 1),
        ] {
            config.resize(offset, 0);
            config.extend(value.to_le_bytes());
        }
        if self.lanes.len() > 1 {
            set_queue_count(&mut config, self.lanes.len());
        }
        config
    }

    fn start(&self, features: Features, queues: Vec<Virtqueue>) {
        // A driver that turns flushes down takes every finished write for durable.
        let writes_through = self.shared.options.flushes && !features.has(VIRTIO_BLK_F_FLUSH);
        let sends_flushes = features.has(VIRTIO_BLK_F_FLUSH);
        for queue in queues {
            let (Lane { worker, uring }, shared) = (&self.lanes[queue.number()], self.shared.clone());
            worker
                .start(requests::Requests { shared, uring: uring.clone(), writes_through, sends_flushes }, vec![queue]);
        }
    }

    fn workers(&self) -> Vec<&Worker> {
        self.lanes.iter().map(|lane| &lane.worker).collect()
    }

    fn save(&self) -> saved::Device {
        saved::Device::Block { serial: self.shared.disk.lock().serial }
    }

    fn restore(&self, state: &saved::Device, _: bool) -> Result<(), RestoreError> {
        let &saved::Device::Block { serial } = state else { return Err(RestoreError::OtherKind) };
        Arc::get_mut(&mut self.shared.disk.lock()).expect("a new device has no request in flight").serial = serial;
        Ok(())
    }

    fn counts(&self) -> Counts {
        self.shared.tally.read()
    }
}
