//! One TCP connection of the guest's. It takes the next request only when the last response is on its way.

use std::collections::VecDeque;
use std::time::Instant;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Duration;
use smoltcp::wire::IpEndpoint;

use super::Mmds;
use super::http::LONGEST_REQUEST;

pub(super) const PORT: u16 = 80;
const SEND_BUFFER: usize = 16 << 10;
/// A guest that does not answer for so long loses the connection, which ends its timers.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Connection {
    pub(super) handle: SocketHandle,
    pub(super) peer: IpEndpoint,
    pub(super) last_heard: Instant,
    input: Vec<u8>,
    unsent: VecDeque<u8>,
    is_closing: bool,
}

impl Connection {
    /// It listens for the segment with which `peer` opens it.
    pub(super) fn new(sockets: &mut SocketSet<'static>, peer: IpEndpoint, now: Instant) -> Self {
        let [received, sent] = [LONGEST_REQUEST, SEND_BUFFER].map(|bytes| SocketBuffer::new(vec![0; bytes]));
        let mut socket = Socket::new(received, sent);
        socket.listen(PORT).expect("it is new, and has a port");
        // A guest that routes cannot pass a response on.
        socket.set_hop_limit(Some(1));
        socket.set_timeout(Some(TIMEOUT));
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        let handle = sockets.add(socket);
        Self { handle, peer, last_heard: now, input: Vec::new(), unsent: VecDeque::new(), is_closing: false }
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
