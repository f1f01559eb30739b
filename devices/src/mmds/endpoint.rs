//! The service as a machine on one interface's network.

use std::sync::Arc;
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, PollResult, SocketSet};
use smoltcp::socket::tcp::{Socket, State};
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, HardwareAddress, IpCidr, IpEndpoint, IpProtocol, Ipv4Packet, TcpPacket,
    TcpSeqNumber,
};

use super::Mmds;
use super::connection::{Connection, PORT};
use super::wire::{MOST_WAITING, Wire};

const MOST_CONNECTIONS: usize = 32;
/// A connection that has been silent for so long makes way for a new one.
const STALE: Duration = Duration::from_secs(5);
/// After so many frames without one from the guest, all connections end. A sound guest answers far sooner.
const MOST_UNANSWERED: usize = 1024;

/// Takes the guest's frames for the service, and makes those for the guest. It has no thread and reads no clock.
pub struct Endpoint {
    mmds: Arc<Mmds>,
    wire: Wire,
    stack: Interface,
    sockets: SocketSet<'static>,
    connections: Vec<Connection>,
    origin: Instant,
    due: Option<Instant>,
    unanswered: usize,
}

impl Endpoint {
    /// It has no connections.
    pub fn new(mmds: Arc<Mmds>, now: Instant) -> Self {
        let (mut wire, mut config) = (Wire::default(), Config::new(HardwareAddress::Ip));
        // A restored guest's old connections must not match a new one's numbers.
        config.random_seed = mmds.tokens.seed();
        let mut stack = Interface::new(config, &mut wire, smoltcp::time::Instant::ZERO);
        stack.update_ip_addrs(|all| all.extend([IpCidr::new(mmds.options.address.into(), 0)]));
        Self {
            mmds,
            wire,
            stack,
            sockets: SocketSet::new(Vec::new()),
            connections: Vec::new(),
            origin: now,
            due: None,
            unanswered: 0,
        }
    }

    /// Takes a frame that is [the service's](Mmds::is_addressed_by).
    pub fn receive(&mut self, frame: &[u8], now: Instant) {
        self.mmds.tally.rx_accepted.add(1);
        self.unanswered = 0;
        // The guest may have changed it since its head was read.
        let taken =
            self.mmds.is_addressed_by(frame).then(|| EthernetFrame::new_unchecked(frame)).and_then(|frame| match frame
                .ethertype()
            {
                EthernetProtocol::Arp => self.wire.answer_arp(frame.payload()),
                _ => self.receive_packet(&frame, now),
            });
        self.mmds.tally.rx_accepted_err.add(taken.is_none().into());
    }

    fn receive_packet(&mut self, frame: &EthernetFrame<&[u8]>, now: Instant) -> Option<()> {
        let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
        if packet.next_header() != IpProtocol::Tcp {
            self.mmds.tally.rx_accepted_unusual.add(1);
            return Some(());
        }
        let segment = TcpPacket::new_checked(packet.payload()).ok()?;
        let peer = IpEndpoint::new(packet.src_addr().into(), segment.src_port());
        if segment.syn() && !segment.ack() && segment.dst_port() == PORT {
            self.admit(peer, segment.seq_number(), now)?;
        }
        if let Some(connection) = self.connections.iter_mut().find(|connection| connection.peer == peer) {
            connection.is_near(segment.seq_number()).then(|| connection.last_heard = now)?;
        }
        self.wire.deliver(&packet, frame.src_addr());
        self.poll(now);
        Some(())
    }

    /// `None` if there is no room. The guest then asks again.
    fn admit(&mut self, peer: IpEndpoint, first: TcpSeqNumber, now: Instant) -> Option<()> {
        let is_full = self.connections.len() == MOST_CONNECTIONS;
        self.forget(|connection, socket| match socket.state() {
            _ if connection.peer == peer && connection.first != first => true,
            State::TimeWait => is_full || connection.peer == peer,
            _ => is_full && now.saturating_duration_since(connection.last_heard) >= STALE,
        });
        if self.connections.iter().all(|connection| connection.peer != peer) {
            (self.connections.len() < MOST_CONNECTIONS).then_some(())?;
            self.connections.push(Connection::new(&mut self.sockets, peer, first, now));
            self.mmds.tally.connections_created.add(1);
        }
        Some(())
    }

    fn forget(&mut self, is_over: impl Fn(&Connection, &Socket<'_>) -> bool) {
        self.connections.retain(|connection| {
            let goes = is_over(connection, self.sockets.get(connection.handle));
            if goes {
                self.sockets.remove(connection.handle);
                self.mmds.tally.connections_destroyed.add(1);
            }
            !goes
        });
    }

    fn poll(&mut self, now: Instant) {
        let time = smoltcp::time::Instant::from_micros(now.saturating_duration_since(self.origin).as_micros() as i64);
        self.stack.poll_ingress_single(time, &mut self.wire, &mut self.sockets);
        for connection in &mut self.connections {
            connection.serve(self.sockets.get_mut(connection.handle), &self.mmds, now);
        }
        (0..MOST_WAITING).find(|_| self.stack.poll_egress(time, &mut self.wire, &mut self.sockets) == PollResult::None);
        // One without a peer has not been opened after all, or its last segment is out. One that has had all its data acknowledged
        // behind a closed window would have smoltcp probe that without a pause.
        let (is_crowded, is_unheard) = (!self.wire.has_room(), self.unanswered >= MOST_UNANSWERED);
        self.forget(|_, socket| {
            socket.remote_endpoint().is_none() || is_crowded && socket.state() == State::FinWait2 || is_unheard
        });
        self.due = self.stack.poll_delay(time, &self.sockets).map(|delay| now + Duration::from(delay));
    }

    /// The next Ethernet frame for the guest.
    pub fn transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.wire.is_empty() && self.due.is_some_and(|due| due <= now) {
            self.poll(now);
        }
        let frame = self.wire.take_frame()?;
        self.unanswered += 1;
        self.mmds.tally.tx_frames.add(1);
        self.mmds.tally.tx_bytes.add(frame.len() as u64);
        Some(frame)
    }

    /// Once [`Self::transmit`] has nothing, when it may have more without a further frame from the guest.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }
}
