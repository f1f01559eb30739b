//! A disk that another process serves, over vhost-user. That *back end* maps guest memory, and hears the doorbells itself.
//!
//! Threads: one, which sets the back end up and passes its interrupts on. A pause does not reach the back end.

use std::io;
use std::mem::offset_of;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::time::Duration;

use parking_lot::Mutex;
use vhost::vhost_user::message::{
    VhostUserConfigFlags, VhostUserProtocolFeatures as Protocol, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{Frontend, FrontendReqHandler, HandlerResult, VhostUserFrontend, VhostUserFrontendReqHandler};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::{GuestAddress, GuestMemoryBackend};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::complaint::complain;
use crate::threads::Kind;
use crate::virtio::{Device, Fault, Features, Interrupt, Job, MOST_LANES, Memory, Progress, Virtqueue, Worker};

/// How long the back end gets to answer the device's owner.
const TIMEOUT: Duration = Duration::from_secs(5);
const HAS_PROTOCOL: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// Tells an event of the back end's channel for requests.
const REQUEST: u64 = 0;
/// The guest gets these if the back end has them.
const PASSED_ON: [u32; 9] = [
    VIRTIO_RING_F_EVENT_IDX,
    VIRTIO_RING_F_INDIRECT_DESC,
    VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_BLK_SIZE,
    VIRTIO_BLK_F_TOPOLOGY,
    VIRTIO_BLK_F_DISCARD,
    VIRTIO_BLK_F_WRITE_ZEROES,
];
/// As far as those reach.
const CONFIG_BYTES: usize = offset_of!(virtio_blk_config, write_zeroes_may_unmap) + 4;

fn no_disk(error: vhost::Error) -> io::Error {
    io::Error::other(format!("its back end is no vhost-user disk, or has gone ({error})"))
}

/// Gives the back end up if `talk` takes too long, as it does with one that serves another VM.
fn promptly<T>(socket: &UnixStream, talk: impl FnOnce() -> vhost::Result<T>) -> io::Result<T> {
    let (done, is_done) = mpsc::channel::<()>();
    let watch = move || {
        let is_late = is_done.recv_timeout(TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout);
        is_late && socket.shutdown(Shutdown::Both).is_ok()
    };
    std::thread::scope(|scope| {
        let (watch, result) = (Builder::new().name("probe".into()).spawn_scoped(scope, watch)?, talk());
        drop(done);
        if watch.join().expect("it only waits") {
            return Err(io::Error::other(format!(
                "its back end has not answered in {TIMEOUT:?}: does it serve another VM?"
            )));
        }
        result.map_err(no_disk)
    })
}

fn read_config(mut link: Frontend, queues: usize) -> vhost::Result<Vec<u8>> {
    let (_, mut config) = link.get_config(0, CONFIG_BYTES as u32, VhostUserConfigFlags::empty(), &[0; CONFIG_BYTES])?;
    super::set_queue_count(&mut config, queues);
    Ok(config)
}

/// Takes the one request that a back end may make, which says that its disk has changed.
struct OnlyChanges;

impl VhostUserFrontendReqHandler for OnlyChanges {
    fn handle_config_change(&self) -> HandlerResult<u64> {
        Ok(0)
    }
}

struct Shared {
    name: String,
    link: Frontend,
    /// QEMU's back end gives up at a resize unless it has this channel.
    requests: Mutex<FrontendReqHandler<OnlyChanges>>,
    /// Readable at a request, and when the back end has gone.
    events: Epoll,
    config: Mutex<Vec<u8>>,
    /// Held by the one thread that may wait for a stalled back end on the owner's behalf.
    asking: Mutex<()>,
    /// For each queue, what the back end writes to when it has used buffers.
    calls: Vec<EventFd>,
    interrupt: Arc<Interrupt>,
}

impl Shared {
    fn refresh(&self) -> vhost::Result<()> {
        *self.config.lock() = read_config(self.link.clone(), self.calls.len())?;
        self.interrupt.config_changed();
        Ok(())
    }
}

/// A block device whose requests a back end serves.
pub struct VhostBlock {
    shared: Arc<Shared>,
    features: Features,
    worker: Worker,
}

impl VhostBlock {
    /// The most regions of guest memory that a back end takes.
    pub const MOST_REGIONS: usize = 8;

    /// `memory` must be [shared](guest_mm::Config::is_shared). It has at most so many `queues`, and lets the guest send `flushes`
    /// if the back end takes them.
    pub fn new(
        id: &str,
        socket: UnixStream,
        (queues, flushes): (usize, bool),
        memory: Memory,
        interrupt: Arc<Interrupt>,
    ) -> io::Result<Self> {
        let (name, mut link) = (format!("disk {id}"), Frontend::from_stream(socket.try_clone()?, 1));
        let requests = FrontendReqHandler::new(Arc::new(OnlyChanges)).map_err(io::Error::other)?;
        let greet = || {
            link.set_owner()?;
            let (features, protocol) = (Features(link.get_features()?), link.get_protocol_features()?);
            link.set_protocol_features(protocol & (Protocol::CONFIG | Protocol::MQ | Protocol::BACKEND_REQ))?;
            if protocol.contains(Protocol::BACKEND_REQ) {
                link.set_backend_request_fd(&requests.get_tx_raw_fd())?;
            }
            let has_several = features.has(VIRTIO_BLK_F_MQ) && protocol.contains(Protocol::MQ);
            let queues = queues.min(if has_several { link.get_queue_num()? as usize } else { 1 }).clamp(1, MOST_LANES);
            Ok((features, queues, read_config(link.clone(), queues)?))
        };
        let (theirs, queues, config) =
            promptly(&socket, greet).map_err(|error| io::Error::other(format!("{name}: {error}")))?;
        let wanted = PASSED_ON.into_iter().fold(Features::default(), |all, bit| all.with(bit, true));
        let features =
            Features(theirs.0 & wanted.with(VIRTIO_BLK_F_FLUSH, flushes).with(VIRTIO_BLK_F_MQ, queues > 1).0);

        let worker = Worker::new(Kind::Vhost, name.clone(), memory)?;
        let calls = (0..queues).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)).collect::<io::Result<Vec<_>>>()?;
        let events = Epoll::new()?;
        events.ctl(ControlOperation::Add, requests.as_raw_fd(), EpollEvent::new(EventSet::IN, REQUEST))?;
        events.ctl(ControlOperation::Add, link.as_raw_fd(), EpollEvent::new(EventSet::READ_HANG_UP, REQUEST + 1))?;
        calls.iter().try_for_each(|call| worker.watch(call)).and_then(|()| worker.watch(&events))?;
        let (requests, config, asking) = (requests.into(), config.into(), Mutex::default());
        Ok(Self {
            shared: Shared { name, link, requests, events, config, asking, calls, interrupt }.into(),
            features,
            worker,
        })
    }

    /// Asks the back end for the disk's size again, and tells the guest. A slow back end keeps its disk, and may answer later.
    pub fn refresh(&self) -> io::Result<()> {
        let late = || io::Error::other(format!("its back end has not answered in {TIMEOUT:?}"));
        let (shared, (answer, answered)) = (self.shared.clone(), mpsc::channel());
        let ask = move || shared.asking.try_lock_for(TIMEOUT).map(|_turn| answer.send(shared.refresh()));
        Builder::new().name("probe".into()).spawn(ask)?;
        answered.recv_timeout(TIMEOUT).map_err(|_| late())?.map_err(no_disk)
    }
}

struct Relay {
    shared: Arc<Shared>,
    /// Until the back end has been told of them.
    features: Option<Features>,
}

impl Relay {
    /// The queues' rings lie in `memory`.
    fn begin(&self, features: Features, memory: &Memory, queues: &[Virtqueue]) -> vhost::Result<()> {
        let mut link = self.shared.link.clone();
        link.set_features(features.0 | HAS_PROTOCOL)?;
        let regions = memory.space().shared_regions().map(|(region, file)| VhostUserMemoryRegionInfo {
            guest_phys_addr: region.range().start().get(),
            memory_size: region.range().size().bytes(),
            userspace_addr: region.as_ptr().addr() as u64,
            mmap_offset: 0,
            mmap_handle: file.as_raw_fd(),
        });
        link.set_mem_table(&Vec::from_iter(regions))?;
        let in_the_host = |at| {
            let address = memory.space().host_memory().get_host_address(GuestAddress(at));
            address.map(|it| it.addr() as u64).map_err(|_| vhost::Error::InvalidGuestMemory)
        };
        for (queue, number, state) in queues.iter().map(|queue| (queue, queue.number(), queue.state())) {
            let rings = VringConfigData {
                queue_max_size: state.max_size,
                queue_size: state.size,
                desc_table_addr: in_the_host(state.desc_table)?,
                used_ring_addr: in_the_host(state.used_ring)?,
                avail_ring_addr: in_the_host(state.avail_ring)?,
                ..Default::default()
            };
            link.set_vring_num(number, state.size)?;
            link.set_vring_addr(number, &rings)?;
            link.set_vring_base(number, 0)?;
            link.set_vring_call(number, &self.shared.calls[number])?;
            link.set_vring_kick(number, queue.doorbell())?;
            link.set_vring_enable(number, true)?;
        }
        Ok(())
    }

    fn give_up(&self, cause: impl std::fmt::Display) {
        complain!("{}: the guest gets no more answers, since {cause}", self.shared.name);
        self.shared.interrupt.demand_reset();
    }
}

impl Job for Relay {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        if let Some(features) = self.features {
            queues.iter_mut().try_for_each(|queue| queue.open(memory.arena()).map(drop))?;
            self.features = None;
            if let Err(error) = self.begin(features, memory, queues) {
                self.give_up(format_args!("its back end cannot be set up ({error})"));
            }
        }
        queues
            .iter()
            .filter(|queue| self.shared.calls[queue.number()].read().is_ok())
            .for_each(Virtqueue::buffers_used);
        let mut event = [EpollEvent::default()];
        match self.shared.events.wait(0, &mut event) {
            Ok(1) if event[0].data() == REQUEST => {
                let obeyed = self.shared.requests.lock().handle_request().map_err(Into::into);
                if let Err(error) = obeyed.and_then(|_| self.shared.refresh()) {
                    self.give_up(format_args!("a request of its back end has failed ({error})"));
                }
                return Ok(Progress::Busy);
            }
            Ok(1) => self.give_up("its back end has gone"),
            _ => {}
        }
        Ok(Progress::Idle(None))
    }

    fn hears_doorbells(&self) -> bool {
        false
    }

    /// The answer says that the back end has let go of the queue.
    fn end(&mut self, queues: &[Virtqueue]) {
        queues
            .iter()
            .filter(|_| self.features.is_none())
            .for_each(|it| _ = self.shared.link.get_vring_base(it.number()));
    }
}

impl Device for VhostBlock {
    fn kind(&self) -> u32 {
        VIRTIO_ID_BLOCK
    }

    fn features(&self) -> Features {
        self.features
    }

    fn queue_count(&self, features: Features) -> usize {
        if features.has(VIRTIO_BLK_F_MQ) { self.shared.calls.len() } else { 1 }
    }

    fn needs_queue(&self, number: usize, _: Features) -> bool {
        number == 0
    }

    fn config(&self) -> Vec<u8> {
        self.shared.config.lock().clone()
    }

    fn start(&self, features: Features, queues: Vec<Virtqueue>) {
        self.worker.start(Relay { shared: self.shared.clone(), features: Some(features) }, queues);
    }

    fn workers(&self) -> Vec<&Worker> {
        vec![&self.worker]
    }
}
