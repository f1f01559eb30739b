//! virtio-vsock, whose streams end in Unix sockets of the host, by Firecracker's protocol.
//!
//! A host program connects to the listener, sends `CONNECT <port>\n`, and gets `OK <its port>\n` once
//! the guest has accepted. A guest that connects to a port of the host is joined to the socket that
//! the owner's `connect` returns. The owner can also [call](Vsock::call) the guest itself.
//!
//! Threads: one. It waits for no socket, only for `connect`. A side that does not read stops the other through
//! vsock's credit, and what is buffered meanwhile is bounded by the windows (I9).

mod connection;
mod packet;
mod queues;
mod severance;
mod switch;

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use parking_lot::Mutex;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::Counts;
use crate::counts::counts;
use crate::saved::{self, RestoreError};
use crate::threads::Kind;
use crate::virtio::{Device, Features, Memory, Virtqueue, Worker};
use connection::Connection;

/// The most connections at a time. Further ones are refused.
pub const MAX_CONNECTIONS: usize = 1023;
/// See [`Vsock::call`].
pub const FIRST_OWN_PORT: u32 = 1 << 31;
/// What `sockets` reports for the listener. Connections are numbered from 1.
const LISTENER: u64 = 0;

counts!(Tally {
    rx_bytes_count,
    rx_packets_count,
    rx_read_fails,
    tx_bytes_count,
    tx_packets_count,
    tx_write_fails,
    conns_added,
    conns_removed,
    conns_killed,
});

type Connect = Box<dyn Fn(u32) -> io::Result<UnixStream> + Send + Sync>;

/// What outlives a reset.
struct Shared {
    guest_cid: u64,
    listener: Option<UnixListener>,
    /// The owner's calls that the thread has yet to see, each with the guest's port.
    dialled: Mutex<Vec<(UnixStream, u32)>>,
    connect: Connect,
    /// Edge-triggered on the listener and every connection.
    sockets: Epoll,
    /// The last connection's number. None is used twice, since the sockets of `orphans` still have theirs.
    last_token: Mutex<u64>,
    /// Connections that a reset has ended, and that still owe their sockets something. Linux resets
    /// its devices when it shuts down.
    orphans: Mutex<Vec<Connection>>,
    /// What all connections hold for their sockets. Relaxed: its reader asks until it is zero.
    backlog: AtomicUsize,
    /// Numbers the host's calls. Relaxed, like the next: the worker's lock orders a save and a restore with the thread.
    calls: AtomicU32,
    /// Whether the next job takes over from a saved one.
    is_restored: AtomicBool,
    tally: Tally,
}

impl Shared {
    fn drain_orphans(&self) {
        self.orphans.lock().retain_mut(|orphan| {
            let before = orphan.backlog();
            orphan.notice(false);
            self.backlog.fetch_sub(before - orphan.backlog(), Relaxed);
            self.tally.conns_removed.add((orphan.backlog() == 0).into());
            orphan.backlog() > 0
        });
    }
    /// Room is watched only on demand, or each read by a host program would wake the thread.
    fn watch(&self, how: ControlOperation, socket: &impl AsRawFd, token: u64, room: bool) -> io::Result<()> {
        let mut events = EventSet::IN | EventSet::EDGE_TRIGGERED;
        events.set(EventSet::OUT, room);
        self.sockets.ctl(how, socket.as_raw_fd(), EpollEvent::new(events, token))
    }
}

/// The vsock device.
pub struct Vsock {
    shared: Arc<Shared>,
    worker: Worker,
}

impl Vsock {
    /// `connect` gets the port that the guest calls, and must not wait for a listener.
    pub fn new(
        guest_cid: u32,
        listener: impl Into<Option<UnixListener>>,
        connect: impl Fn(u32) -> io::Result<UnixStream> + Send + Sync + 'static,
        memory: Memory,
    ) -> io::Result<Self> {
        let listener = listener.into();
        listener.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let (guest_cid, connect, tally) = (guest_cid.into(), Box::new(connect), Tally::default());
        let shared = Arc::new(Shared {
            guest_cid,
            listener,
            dialled: Mutex::default(),
            connect,
            sockets: Epoll::new()?,
            last_token: Mutex::new(LISTENER),
            orphans: Mutex::default(),
            backlog: 0.into(),
            calls: 0.into(),
            is_restored: false.into(),
            tally,
        });
        shared
            .listener
            .iter()
            .try_for_each(|listener| shared.watch(ControlOperation::Add, listener, LISTENER, false))?;
        let theirs = shared.clone();
        let worker = Worker::with_chore(Kind::Vsock, "vsock".into(), memory, move || theirs.drain_orphans())?;
        worker.watch(&shared.sockets)?;
        Ok(Self { shared, worker })
    }

    /// Joins `socket` to a `port` of the guest's, with no greeting either way, or else closes it. The guest sees a port from
    /// [`FIRST_OWN_PORT`] on, which no caller of the listener gets.
    pub fn call(&self, socket: UnixStream, port: u32) {
        let mut dialled = self.shared.dialled.lock();
        if dialled.len() < MAX_CONNECTIONS {
            dialled.push((socket, port));
        }
        drop(dialled);
        self.worker.wake();
    }

    /// Takes what the guest has sent so far, and returns how much of that no socket has taken yet.
    pub fn backlog(&self) -> usize {
        self.worker.catch_up();
        self.held_bytes()
    }

    /// The same for what it has taken already. It waits for nothing.
    pub fn held_bytes(&self) -> usize {
        self.shared.backlog.load(Relaxed)
    }
}

impl Device for Vsock {
    fn kind(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn features(&self) -> Features {
        Features::default().with(VIRTIO_RING_F_EVENT_IDX, true)
    }

    fn queue_count(&self, _: Features) -> usize {
        3
    }

    fn config(&self) -> Vec<u8> {
        self.shared.guest_cid.to_le_bytes().into()
    }

    fn start(&self, _: Features, queues: Vec<Virtqueue>) {
        self.worker.start(switch::Switch::new(self.shared.clone()), queues);
    }

    /// Closes every connection, each once its socket has all that the guest sent.
    fn reset(&self) {
        self.worker.catch_up();
        self.worker.stop();
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
    }

    fn save(&self) -> saved::Device {
        saved::Device::Vsock { host_calls: self.shared.calls.load(Relaxed) }
    }

    /// The guest keeps the ports of a connection until its program closes it, so the numbering goes on.
    fn restore(&self, state: &saved::Device, was_started: bool) -> Result<(), RestoreError> {
        let &saved::Device::Vsock { host_calls } = state else { return Err(RestoreError::OtherKind) };
        self.shared.calls.store(host_calls, Relaxed);
        self.shared.is_restored.store(was_started, Relaxed);
        Ok(())
    }

    fn counts(&self) -> Counts {
        self.shared.tally.read()
    }
}
