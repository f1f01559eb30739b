//! virtio-net on a tap, with checksum and segmentation offloads, or on passt's socket.
//!
//! Threads: one per interface. A frame from the guest goes to the tap with no copy, and so does a stream
//! of large ones the other way. Any other passes through a buffer, where it waits until the guest and
//! the rate limit have room.

mod frames;
pub mod passt;
mod tap;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

pub use tap::Tap;

use crate::Counts;
use crate::counts::counts;
use crate::limiter::{Limiter, Limits};
use crate::mmds::{Endpoint, Mmds};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Interrupt, Memory, Virtqueue, Worker};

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

/// What the thread and the owner share.
struct Shared {
    name: String,
    tap: Tap,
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
    worker: Worker,
    mmds: Option<Arc<Mmds>>,
}

impl Net {
    /// `id` names its thread, and the interface in the log.
    pub fn new(id: &str, tap: Tap, options: Options, memory: Memory, interrupt: Arc<Interrupt>) -> io::Result<Self> {
        let name = format!("net {id}");
        let worker = Worker::new(Kind::Network, name.clone(), memory)?;
        worker.watch(&tap.file)?;
        let (receive_limiter, send_limiter) = (Limiter::new(options.receive_limits), Limiter::new(options.send_limits));
        let (is_linked, tally) = (true.into(), Tally::default());
        let shared =
            Arc::new(Shared { name, tap, options, is_linked, interrupt, receive_limiter, send_limiter, tally });
        Ok(Self { shared, worker, mmds: None })
    }

    /// The guest's frames for that service then go there, and not to the tap.
    pub fn with_mmds(self, mmds: Option<Arc<Mmds>>) -> Self {
        Self { mmds, ..self }
    }

    /// Changes its rate limits.
    pub fn limit(&self, receive: Limits, send: Limits) {
        self.shared.receive_limiter.update(receive);
        self.shared.send_limiter.update(send);
        self.worker.wake();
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
            .with(VIRTIO_NET_F_MAC, self.shared.options.mac.is_some())
            .with(VIRTIO_NET_F_MTU, self.shared.options.mtu.is_some())
    }

    fn queue_count(&self, _: Features) -> usize {
        2
    }

    fn config(&self) -> Vec<u8> {
        let status = if self.shared.is_linked.load(SeqCst) { VIRTIO_NET_S_LINK_UP as u16 } else { 0 };
        let (queue_pairs, mtu) = (1, self.shared.options.mtu.unwrap_or(0));
        [
            &self.shared.options.mac.unwrap_or_default()[..],
            [status, queue_pairs, mtu].map(u16::to_le_bytes).as_flattened(),
        ]
        .concat()
    }

    fn start(&self, features: Features, queues: Vec<Virtqueue>) {
        let mmds = self.mmds.clone().map(|mmds| Endpoint::new(mmds, Instant::now()));
        self.worker.start(frames::Frames::new(self.shared.clone(), features, mmds), queues);
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
    }

    fn counts(&self) -> Counts {
        self.shared.tally.read()
    }
}
