//! Moves frames between the queues and the tap.

use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use guest_mm::ByteSize;
use parking_lot::Mutex;
use virtio_bindings::virtio_net::VIRTIO_NET_F_MRG_RXBUF;

use super::{HEADER_BYTES, Shared, Tap, passt};
use crate::Count;
use crate::complaint::complain;
use crate::mmds::{Endpoint, Mmds};
use crate::virtio::{BadRequest, Fault, Features, Job, Memory, Progress, Request, Ring, Side, Spans, Virtqueue};

/// The header, an Ethernet header with a VLAN tag, and the longest IPv6 packet.
const LONGEST: usize = HEADER_BYTES + 18 + 40 + 0xffff;
/// The frames that one step moves each way.
const BATCH: usize = 32;
/// After a frame of this length, the next is likely to be worth guards on room for the longest.
const LARGE: usize = 16 << 10;
/// Where the header says how many buffers the frame takes.
const BUFFER_COUNT_AT: usize = 10;

/// How long the guest's frames wait while passt is behind.
const RETRY: Duration = Duration::from_millis(1);

/// The metadata service on one interface. Any pair may send to it, and the first has its answers.
pub(super) struct Metadata {
    pub(super) mmds: Arc<Mmds>,
    pub(super) endpoint: Mutex<Endpoint>,
    pub(super) wake_first_pair: Box<dyn Fn() + Send + Sync>,
}

/// The work on one pair of queues. The first also has the queue for commands.
pub(super) struct Frames {
    shared: Arc<Shared>,
    pair: usize,
    /// How many the driver has set up.
    pairs: u16,
    features: Features,
    has_begun: bool,
    frame: Vec<u8>,
    mmds: Option<Arc<Metadata>>,
    /// The guest's frame for passt or for that service, where the guest cannot change it after its check.
    outgoing: Vec<u8>,
    /// The length of the frame that waits in `frame`, if one does.
    waiting: Option<usize>,
    /// Of the last one from the tap.
    last_len: usize,
}

impl Frames {
    pub(super) fn new(
        shared: Arc<Shared>,
        (pair, pairs): (usize, u16),
        features: Features,
        mmds: Option<Arc<Metadata>>,
    ) -> Self {
        Self {
            shared,
            pair,
            pairs,
            features,
            has_begun: false,
            frame: vec![0; LONGEST],
            mmds,
            outgoing: Vec::new(),
            waiting: None,
            last_len: 0,
        }
    }

    fn tap(&self) -> &Tap {
        &self.shared.taps[self.pair % self.shared.taps.len()]
    }

    fn begin(&self) {
        let (Shared { name, options, .. }, tap) = (&*self.shared, self.tap());
        self.shared.steer();
        if options.is_on_passt {
            let _turn = self.shared.passt_turn.lock();
            // It could not deliver a connection to a published port before the guest's first frame.
            options.mac.inspect(|&mac| _ = passt::send(&tap.file, &mut passt::greeting(mac, Ipv4Addr::UNSPECIFIED)));
        } else if let Err(error) = tap.set_offloads(self.features) {
            complain!("{name}: the guest receives without offloads, which its tap refuses: {error}");
        }
    }

    /// The frame is lost, as on a cable. A tap that was deleted takes the guest's link down.
    fn tap_failed(&self, error: &io::Error, count: &Count) {
        let Shared { name, is_linked, interrupt, .. } = &*self.shared;
        count.add(1);
        match error.raw_os_error() {
            _ if self.shared.options.is_on_passt => {
                if is_linked.swap(false, SeqCst) {
                    tracing::warn!("{name}: passt has gone ({error}), so the guest's link is down for good");
                    interrupt.config_changed();
                }
            }
            Some(libc::EBADFD) if is_linked.swap(false, SeqCst) => {
                tracing::warn!("{name}: its tap has been deleted, so the guest's link is down for good");
                interrupt.config_changed();
            }
            Some(libc::EBADFD) => {}
            Some(libc::EIO) => complain!("{name}: dropped a frame, since its tap is down: bring that up"),
            _ => complain!("{name}: dropped a frame: {error}"),
        }
    }

    /// `None` unless the metadata service has taken the frame. A flawed one is left for the usual way to refuse.
    fn divert(&mut self, request: &Request, memory: &Memory) -> Option<()> {
        let (service, len) = (self.mmds.as_ref()?, request.len(Side::FromGuest).checked_sub(HEADER_BYTES)?);
        let (access, mut head) = (memory.arena().access(), [0; Mmds::HEAD]);
        let head = &mut head[..len.min(Mmds::HEAD)];
        request.read_at(&access, HEADER_BYTES, head).ok()?;
        (service.mmds.is_addressed_by(head) && HEADER_BYTES + len <= LONGEST).then(|| self.outgoing.resize(len, 0))?;
        request.read_at(&access, HEADER_BYTES, &mut self.outgoing).ok()?;
        service.endpoint.lock().receive(&self.outgoing, Instant::now());
        (self.pair > 0).then(&service.wake_first_pair);
        Some(())
    }

    fn send(&mut self, ring: &mut Ring<'_, '_>, memory: &Memory) -> Result<Progress, Fault> {
        let Some(request) = ring.pop()? else { return Ok(Progress::Idle(None)) };
        if self.divert(&request, memory).is_some() {
            return ring.stage(request, 0).map(|()| Progress::Busy);
        }
        let Shared { name, taps, options, is_linked, send_limiter, tally, .. } = &*self.shared;
        let (tap, _turn) = (&taps[self.pair % taps.len()], options.is_on_passt.then(|| self.shared.passt_turn.lock()));
        if options.is_on_passt && is_linked.load(SeqCst) && !passt::takes_more(&tap.file) {
            ring.put_back([request]);
            return Ok(Progress::Idle(Some(Instant::now() + RETRY)));
        }
        let len = request.len(Side::FromGuest);
        if let Err(then) = send_limiter.admit(len.min(LONGEST)) {
            tally.tx_rate_limiter_throttled.add(1);
            ring.put_back([request]);
            return Ok(Progress::Idle(Some(then)));
        }
        let sent = match len.max(HEADER_BYTES + 1) {
            len @ ..=LONGEST if options.is_on_passt => {
                self.outgoing.resize(len, 0);
                request.read_at(&memory.arena().access(), 0, &mut self.outgoing).map(|()| {
                    let goes = is_linked.load(SeqCst) && passt::is_allowed(&self.outgoing[HEADER_BYTES..]);
                    if goes { passt::send(&tap.file, &mut self.outgoing) } else { Ok(()) }
                })
            }
            len @ ..=LONGEST => Spans::of(memory.arena(), &request, Side::FromGuest, 0..len)
                .map(|it| it.transfer(tap.file.as_fd()).map(drop)),
            _ => Err(BadRequest::TooLong(ByteSize::new(len as u64))),
        };
        match sent {
            Ok(Ok(())) => {
                tally.tx_packets_count.add(1);
                tally.tx_bytes_count.add(len as u64);
            }
            Ok(Err(error)) => self.tap_failed(&error, &tally.tap_write_fails),
            Err(flaw) => {
                complain!("{name}: dropped a frame from the guest: {flaw}");
                tally.tx_malformed_frames.add(1);
            }
        }
        ring.stage(request, 0).map(|()| Progress::Busy)
    }

    /// The service, if its frames are this pair's to deliver.
    fn answering(&self) -> Option<&Mutex<Endpoint>> {
        self.mmds.as_ref().filter(|_| self.pair == 0).map(|service| &service.endpoint)
    }

    /// The length of the next frame for the guest.
    fn next_frame(&mut self) -> Option<usize> {
        while self.waiting.is_none() && self.shared.is_linked.load(SeqCst) {
            let mut file = &self.shared.taps[self.pair].file;
            match if self.shared.options.is_on_passt {
                passt::receive(file, &mut self.frame)
            } else {
                file.read(&mut self.frame)
            } {
                Ok(0) => break,
                Ok(len) => self.waiting = Some(len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                // A frame that the tap cannot describe is gone with this, and others may follow.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    self.tap_failed(&error, &self.shared.tally.tap_read_fails)
                }
                Err(error) => {
                    self.tap_failed(&error, &self.shared.tally.tap_read_fails);
                    break;
                }
            }
        }
        self.waiting
    }

    /// Buffers for `len` bytes, or as many as one frame may have. `None` if the guest has yet to give them.
    fn gather(&self, ring: &mut Ring<'_, '_>, len: usize) -> Result<Option<Vec<Request>>, Fault> {
        let most = if self.features.has(VIRTIO_NET_F_MRG_RXBUF) { ring.size() } else { 1 };
        // Linux's have a page each, once frames are large.
        let (mut buffers, mut room) = (Vec::with_capacity(len.div_ceil(4096)), 0);
        while room < len && buffers.len() < most {
            let Some(buffer) = ring.pop()? else {
                ring.put_back(buffers);
                return Ok(None);
            };
            room += buffer.len(Side::ToGuest);
            buffers.push(buffer);
        }
        Ok(Some(buffers))
    }

    /// Reads a frame straight into the guest. `None` leaves whatever is unusual to the way through `frame`.
    fn receive_in_place(&mut self, ring: &mut Ring<'_, '_>, memory: &Memory) -> Result<Option<Progress>, Fault> {
        // Every step ends on an empty tap, and asking costs far less than guards on buffers that stay unused.
        if self.tap().is_empty() {
            return Ok(Some(Progress::Idle(None)));
        }
        let Some(buffers) = self.gather(ring, LONGEST)? else { return Ok(None) };
        let (mut spans, room) =
            (Spans::new(memory.arena(), Side::ToGuest), |buffer: &Request| buffer.len(Side::ToGuest).min(LONGEST));
        let is_usable = room(&buffers[0]) >= HEADER_BYTES
            && spans.add_all(buffers.iter().map(|buffer| (buffer, 0..room(buffer)))).is_ok()
            && spans.vector().iter().map(|span| span.iov_len).sum::<usize>() >= LONGEST;
        let read = is_usable.then(|| spans.transfer(self.tap().file.as_fd()));
        let Some(Ok(len @ HEADER_BYTES..=LONGEST)) = read else {
            ring.put_back(buffers);
            return Ok(None);
        };
        let mut rest = len;
        let written = Vec::from_iter(buffers.iter().map_while(|buffer| {
            let part = (rest > 0).then_some(room(buffer).min(rest))?;
            rest -= part;
            Some(part)
        }));
        let count = (written.len() as u16).to_le_bytes();
        buffers[0].write_at(&memory.arena().access(), BUFFER_COUNT_AT, &count).map_err(|_| Fault::RingOutsideMemory)?;
        let mut buffers = buffers.into_iter();
        written.into_iter().zip(&mut buffers).try_for_each(|(written, buffer)| ring.stage(buffer, written))?;
        ring.put_back(buffers);
        self.last_len = len;
        self.shared.tally.rx_packets_count.add(1);
        self.shared.tally.rx_bytes_count.add(len as u64);
        Ok(Some(Progress::Busy))
    }

    fn receive(&mut self, ring: &mut Ring<'_, '_>, memory: &Memory) -> Result<Progress, Fault> {
        if self.waiting.is_none()
            && let Some(frame) = self.answering().and_then(|endpoint| endpoint.lock().transmit(Instant::now()))
        {
            self.frame[..HEADER_BYTES].fill(0);
            self.frame[HEADER_BYTES..][..frame.len()].copy_from_slice(&frame);
            self.waiting = Some(HEADER_BYTES + frame.len());
        }
        if self.waiting.is_none()
            && self.last_len >= LARGE
            && !self.shared.options.is_on_passt
            && self.shared.receive_limiter.is_off()
            && let Some(progress) = self.receive_in_place(ring, memory)?
        {
            return Ok(progress);
        }
        let Some(len) = self.next_frame() else { return Ok(Progress::Idle(None)) };
        self.last_len = len;
        let Shared { name, receive_limiter, tally, .. } = &*self.shared;
        let Some(buffers) = self.gather(ring, len)? else {
            tally.no_rx_avail_buffer.add(1);
            return Ok(Progress::Idle(None));
        };
        if let Err(then) = receive_limiter.admit(len) {
            tally.rx_rate_limiter_throttled.add(1);
            ring.put_back(buffers);
            return Ok(Progress::Idle(Some(then)));
        }
        self.waiting = None;
        // A network's broadcasts would leave no guest asleep.
        if self.frame[HEADER_BYTES] & 1 == 0 {
            memory.arena().access().wake();
        }
        self.frame[BUFFER_COUNT_AT..HEADER_BYTES].copy_from_slice(&(buffers.len() as u16).to_le_bytes());
        let written =
            match self.frame.get(..len).ok_or(BadRequest::TooShort).and_then(|frame| spread(frame, &buffers, memory)) {
                Ok(written) => {
                    tally.rx_packets_count.add(1);
                    tally.rx_bytes_count.add(len as u64);
                    written
                }
                Err(flaw) => {
                    complain!("{name}: dropped a frame of {len} bytes, for a flaw in the guest's buffer: {flaw}");
                    tally.rx_fails.add(1);
                    vec![0; buffers.len()]
                }
            };
        buffers.into_iter().zip(written).try_for_each(|(buffer, written)| ring.stage(buffer, written))?;
        Ok(Progress::Busy)
    }
}

/// Returns the bytes in each buffer.
fn spread(mut frame: &[u8], buffers: &[Request], memory: &Memory) -> Result<Vec<usize>, BadRequest> {
    let fill = |buffer: &Request| {
        let part =
            frame.split_off(..buffer.len(Side::ToGuest).min(frame.len())).expect("it is no longer than the frame");
        buffer.reply(memory.arena(), part).map(|()| part.len())
    };
    let written = buffers.iter().map(fill).collect::<Result<_, _>>()?;
    if frame.is_empty() { Ok(written) } else { Err(BadRequest::TooShort) }
}

impl Job for Frames {
    fn step(&mut self, memory: &Memory, queues: &mut [Virtqueue]) -> Result<Progress, Fault> {
        if !std::mem::replace(&mut self.has_begun, true) && self.pair == 0 {
            self.begin();
        }
        // Sending comes first, since the host often answers at once.
        let mut progress = queues[1].serve(memory.arena(), BATCH, |ring| self.send(ring, memory))?;
        if self.pair < self.shared.taps.len() {
            progress = progress.and(queues[0].serve(memory.arena(), BATCH, |ring| self.receive(ring, memory))?);
        }
        if let Some(commands) = queues.get_mut(2) {
            progress =
                progress.and(commands.serve(memory.arena(), BATCH, |ring| self.shared.obey(ring, memory, self.pairs))?);
        }
        // A frame that waits has its own reason to wake.
        let due = self.answering().filter(|_| self.waiting.is_none()).and_then(|endpoint| endpoint.lock().due());
        Ok(progress.and(Progress::Idle(due)))
    }
}
