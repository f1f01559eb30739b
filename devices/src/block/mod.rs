//! virtio-blk: a file, a block device or a stack of layers, as a disk.
//!
//! Threads: one per disk. Data moves between the file and guest memory with no copy in between.

mod disk;
mod flushes;
mod requests;
mod transfer;
mod uring;
mod zeroing;

use std::io;
use std::mem::offset_of;
use std::sync::Arc;

use parking_lot::Mutex;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_WRITE_ZEROES,
    virtio_blk_config,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub use disk::{Disk, Medium, Watcher};

use crate::Counts;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, Memory, Virtqueue, Worker};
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

/// What the thread and the owner share.
struct Shared {
    name: String,
    options: Options,
    disk: Mutex<Arc<Disk>>,
    /// Only the thread locks it. It outlives a reset, since confinement forbids making another.
    uring: Option<Mutex<Uring>>,
    limiter: Limiter,
    flushes: Flushes,
    tally: Tally,
}

/// A block device.
pub struct Block {
    shared: Arc<Shared>,
    interrupt: Arc<Interrupt>,
    worker: Worker,
}

impl Block {
    /// `id` names its thread, and the disk in the log.
    pub fn new(id: &str, disk: Disk, options: Options, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        let (name, uring) = (format!("disk {id}"), options.asynchronous.then(Uring::new).transpose()?);
        let worker = Worker::new(Kind::Disk, name.clone(), memory)?;
        uring.iter().try_for_each(|uring| worker.watch(uring))?;
        let (disk, uring, limiter) = (Mutex::new(Arc::new(disk)), uring.map(Mutex::new), Limiter::new(options.limits));
        let shared = Arc::new(Shared {
            name,
            options,
            disk,
            uring,
            limiter,
            flushes: Flushes::default(),
            tally: Tally::default(),
        });
        Ok(Self { shared, interrupt, worker })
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
        self.worker.wake();
    }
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
            .with(VIRTIO_BLK_F_RO, self.shared.options.read_only)
            .with(VIRTIO_BLK_F_FLUSH, self.shared.options.flushes)
            .with(VIRTIO_BLK_F_DISCARD, !self.shared.options.read_only)
            .with(VIRTIO_BLK_F_WRITE_ZEROES, !self.shared.options.read_only)
    }

    fn queue_count(&self, _: Features) -> usize {
        1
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
        config
    }

    fn start(&self, features: Features, queues: Vec<Virtqueue>) {
        // A driver that turns flushes down takes every finished write for durable.
        let writes_through = self.shared.options.flushes && !features.has(VIRTIO_BLK_F_FLUSH);
        let sends_flushes = features.has(VIRTIO_BLK_F_FLUSH);
        self.worker.start(requests::Requests { shared: self.shared.clone(), writes_through, sends_flushes }, queues);
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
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
