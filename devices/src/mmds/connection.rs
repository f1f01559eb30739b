//! One TCP connection of the guest's. It takes the next request only when the last response is on its way.

use std::collections::VecDeque;
use std::time::Instant;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Duration;
use smoltcp::wire::{IpEndpoint, TcpSeqNumber};

use super::Mmds;
use super::http::LONGEST_REQUEST;

pub(super) const PORT: u16 = 80;
const SEND_BUFFER: usize = 16 << 10;
/// A guest that does not answer for so long loses the connection, which ends its timers.
const TIMEOUT: Duration = Duration::from_secs(60);
/// No sound segment's number lies further from what has been read.
const FURTHEST: u32 = 1 << 20;

pub(super) struct Connection {
    pub(super) handle: SocketHandle,
    pub(super) peer: IpEndpoint,
    pub(super) last_heard: Instant,
    /// The number of the segment that has opened it, and the bytes that have been read since.
    pub(super) first: TcpSeqNumber,
    taken: u32,
    input: Vec<u8>,
    unsent: VecDeque<u8>,
    is_closing: bool,
}

impl Connection {
    /// It listens for the segment with which `peer` opens it.
    pub(super) fn new(sockets: &mut SocketSet<'static>, peer: IpEndpoint, first: TcpSeqNumber, now: Instant) -> Self {
        let [received, sent] = [LONGEST_REQUEST, SEND_BUFFER].map(|bytes| SocketBuffer::new(vec![0; bytes]));
        let mut socket = Socket::new(received, sent);
        socket.listen(PORT).expect("it is new, and has a port");
        // A guest that routes cannot pass a response on.
        socket.set_hop_limit(Some(1));
        socket.set_timeout(Some(TIMEOUT));
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        let handle = sockets.add(socket);
        Self {
            handle,
            peer,
            last_heard: now,
            first,
            taken: 0,
            input: Vec::new(),
            unsent: VecDeque::new(),
            is_closing: false,
        }
    }

    /// smoltcp can panic on a number that lies half of all numbers away from its window.
    pub(super) fn is_near(&self, number: TcpSeqNumber) -> bool {
        number.0.wrapping_sub(self.first.0).wrapping_sub_unsigned(self.taken).unsigned_abs() <= FURTHEST
    }

    pub(super) fn serve(&mut self, socket: &mut Socket<'_>, mmds: &Mmds, now: Instant) {
        while socket.may_send() {
            while let Ok(count @ 1..) = socket.send_slice(self.unsent.as_slices().0) {
                self.unsent.drain(..count);
            }
            if !self.unsent.is_empty() {
                return;
            }
            let mut take = |bytes: &mut [u8]| {
                let count = bytes.len().min(LONGEST_REQUEST - self.input.len());
                self.input.extend_from_slice(&bytes[..count]);
                self.taken = self.taken.wrapping_add(count as u32);
                (count, count)
            };
            while let Ok(1..) = socket.recv(&mut take) {}
            match (!self.is_closing).then(|| mmds.exchange(&self.input, now)) {
                Some(Some(exchange)) => {
                    self.input.drain(..exchange.consumed);
                    (self.unsent, self.is_closing) = (exchange.response.into(), exchange.closes);
                }
                Some(None) if socket.may_recv() => return self.unsent.shrink_to_fit(),
                _ => socket.close(),
            }
        }
    }
}
