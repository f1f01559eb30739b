//! virtio-net on a tap, with checksum and segmentation offloads, or on passt's socket.
//!
//! Threads: one for each pair of queues. A frame from the guest goes to the tap with no copy, and so does a stream
//! of large ones the other way. Any other passes through a buffer, where it waits until the guest and
//! the rate limit have room.

mod commands;
mod frames;
pub mod passt;
mod tap;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::time::Instant;

use parking_lot::Mutex;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

pub use tap::Tap;

use crate::Counts;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::mmds::{Endpoint, Mmds};
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, MOST_LANES, Memory, Virtqueue, Worker};

/// Before each frame, in both the queues and the tap.
const HEADER_BYTES: usize = size_of::<virtio_net_hdr_v1>();

counts!(Tally {
    rx_bytes_count,
    rx_packets_count,
    rx_fails,
    no_rx_avail_buffer,
    rx_rate_limiter_throttled,
    tap_read_fails,
    tx_bytes_count,
    tx_packets_count,
    tx_malformed_frames,
    tx_rate_limiter_throttled,
    tap_write_fails,
});

/// How an interface behaves.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Without one the guest picks its own.
    pub mac: Option<[u8; 6]>,
    /// The same.
    pub mtu: Option<u16>,
    /// The tap is really [`passt`]'s socket.
    pub is_on_passt: bool,
    /// On what the guest receives.
    pub receive_limits: Limits,
    /// On what it sends.
    pub send_limits: Limits,
}

/// What the threads and the owner share.
struct Shared {
    name: String,
    /// The tap's queues. Every pair sends, and one receives only if it has a queue of its own here.
    taps: Vec<Tap>,
    /// The pairs on which the driver receives.
    active_pairs: AtomicU16,
    /// Held from the look at passt's socket until a frame is in it.
    passt_turn: Mutex<()>,
    options: Options,
    /// Cleared for good when the tap is deleted, and before the interrupt that says so.
    is_linked: AtomicBool,
    interrupt: Arc<Interrupt>,
    receive_limiter: Limiter,
    send_limiter: Limiter,
    tally: Tally,
}

/// A network interface.
pub struct Net {
    shared: Arc<Shared>,
    workers: Vec<Worker>,
    mmds: Option<Arc<Mmds>>,
}

impl Net {
    /// `id` names its thread, and the interface in the log.
    pub fn new(id: &str, tap: Tap, options: Options, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        Self::with_lanes(id, vec![tap], options, vec![memory], interrupt)
    }

    /// One with a pair of queues for each of the `memories`, up to [`MOST_LANES`]. `taps` are at least one queue of one tap.
    pub fn with_lanes(
        id: &str,
        taps: Vec<Tap>,
        options: Options,
        memories: Vec<Memory>,
        interrupt: Arc<Interrupt>,
    ) -> io::Result<Self> {
        let name = format!("net {id}");
        let workers = memories.into_iter().take(MOST_LANES).map(|it| Worker::new(Kind::Network, name.clone(), it));
        let workers = workers.collect::<io::Result<Vec<_>>>()?;
        workers.iter().zip(&taps).try_for_each(|(worker, tap)| worker.watch(&tap.file))?;
        let shared = Shared {
            name,
            taps,
            active_pairs: 1.into(),
            passt_turn: Mutex::new(()),
            options,
            is_linked: true.into(),
            interrupt,
            receive_limiter: Limiter::new(options.receive_limits),
            send_limiter: Limiter::new(options.send_limits),
            tally: Tally::default(),
        };
        Ok(Self { shared: shared.into(), workers, mmds: None })
    }

    /// The guest's frames for that service then go there, and not to the tap.
    pub fn with_mmds(self, mmds: Option<Arc<Mmds>>) -> Self {
        Self { mmds, ..self }
    }

    /// Changes its rate limits.
    pub fn limit(&self, receive: Limits, send: Limits) {
        self.shared.receive_limiter.update(receive);
        self.shared.send_limiter.update(send);
        self.workers.iter().for_each(Worker::wake);
    }

    fn pairs(&self, features: Features) -> usize {
        if features.has(VIRTIO_NET_F_MQ) { self.workers.len() } else { 1 }
    }
}

impl Device for Net {
    fn kind(&self) -> u32 {
        VIRTIO_ID_NET
    }

    fn features(&self) -> Features {
        let always = [VIRTIO_RING_F_EVENT_IDX, VIRTIO_NET_F_STATUS, VIRTIO_NET_F_MRG_RXBUF];
        let offloads = tap::OFFLOADS.iter().flat_map(|offload| [offload.from_guest, offload.to_guest]);
        let offloads = offloads.filter(|_| !self.shared.options.is_on_passt);
        let features = always.into_iter().chain(offloads).fold(Features::default(), |all, bit| all.with(bit, true));
        features
            .with(VIRTIO_NET_F_CTRL_VQ, self.workers.len() > 1)
            .with(VIRTIO_NET_F_MQ, self.workers.len() > 1)
            .with(VIRTIO_NET_F_MAC, self.shared.options.mac.is_some())
            .with(VIRTIO_NET_F_MTU, self.shared.options.mtu.is_some())
    }

    /// The one for commands is the last.
    fn queue_count(&self, features: Features) -> usize {
        2 * self.pairs(features) + usize::from(features.has(VIRTIO_NET_F_CTRL_VQ))
    }

    fn needs_queue(&self, number: usize, features: Features) -> bool {
        number < 2 || number == 2 * self.pairs(features)
    }

    fn config(&self) -> Vec<u8> {
        let status = if self.shared.is_linked.load(SeqCst) { VIRTIO_NET_S_LINK_UP as u16 } else { 0 };
        let (queue_pairs, mtu) = (self.workers.len() as u16, self.shared.options.mtu.unwrap_or(0));
        [
            &self.shared.options.mac.unwrap_or_default()[..],
            [status, queue_pairs, mtu].map(u16::to_le_bytes).as_flattened(),
        ]
        .concat()
    }

    fn start(&self, features: Features, mut queues: Vec<Virtqueue>) {
        let commands = queues.pop_if(|last| last.number() == 2 * self.pairs(features));
        // A pair counts only if it is whole, as are all before it.
        let usable = queues.iter().enumerate().take_while(|(place, queue)| queue.number() == *place).count() / 2;
        self.shared.active_pairs.fetch_min(usable as u16, SeqCst);
        let mmds = self.mmds.clone().map(|mmds| {
            let endpoint = Endpoint::new(mmds.clone(), Instant::now()).into();
            Arc::new(frames::Metadata { mmds, endpoint, wake_first_pair: Box::new(self.workers[0].waker()) })
        });
        let (mut queues, mut commands) = (queues.into_iter(), commands);
        for (pair, worker) in self.workers.iter().enumerate().take(usable) {
            let own = queues.by_ref().take(2).chain(commands.take()).collect();
            worker.start(frames::Frames::new(self.shared.clone(), (pair, usable as u16), features, mmds.clone()), own);
        }
    }

    fn workers(&self) -> Vec<&Worker> {
        self.workers.iter().collect()
    }

    fn reset(&self) {
        self.workers.iter().for_each(Worker::stop);
        self.shared.active_pairs.store(1, SeqCst);
    }

    fn save(&self) -> saved::Device {
        match self.shared.active_pairs.load(SeqCst) {
            1 => saved::Device::Plain,
            active_pairs => saved::Device::Net { active_pairs },
        }
    }

    fn restore(&self, state: &saved::Device, _: bool) -> Result<(), RestoreError> {
        match *state {
            saved::Device::Plain => {}
            saved::Device::Net { active_pairs } => self.shared.active_pairs.store(active_pairs.max(1), SeqCst),
            _ => return Err(RestoreError::OtherKind),
        }
        Ok(())
    }

    fn counts(&self) -> Counts {
        self.shared.tally.read()
    }
}
