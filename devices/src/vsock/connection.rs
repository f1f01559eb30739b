//! One stream: its socket, its credit in both directions, and how far each side has closed it.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use guest_mm::Arena;

use super::FIRST_OWN_PORT;
use super::packet::*;
use crate::virtio::{Request, Side, Spans};

/// Longer than `CONNECT` with any port.
const LONGEST_GREETING: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// A host program has connected, and sent this much of its first line.
    Greeting(Vec<u8>),
    /// The guest has yet to accept it.
    Calling,
    Open,
    /// The guest has forgotten it, and the socket is still owed what it sent.
    Draining,
}

/// What a connection has for the guest.
pub(super) enum Due {
    Signal(Packet),
    /// Up to so many bytes from the socket.
    Data(usize),
}

pub(super) struct Connection {
    pub(super) socket: UnixStream,
    pub(super) stage: Stage,
    pub(super) ports: Ports,
    /// Whether it waits in the switch's line for a turn to send.
    pub(super) is_in_line: bool,
    /// The backlog as the switch last saw it. While there is one, it hears when the socket has room.
    pub(super) noted_backlog: usize,
    /// An operation that the guest is owed.
    owed: Option<u16>,

    /// What the guest has sent and the socket has not taken. At most `window`.
    backlog: VecDeque<u8>,
    window: u32,
    forwarded: Wrapping<u32>,
    /// The value of `forwarded` that the guest knows.
    announced: Wrapping<u32>,
    guest_closed: u32,
    /// The part of `guest_closed` that the socket knows.
    passed_on: u32,

    /// A read has yet to say that there is nothing.
    may_read: bool,
    guest_window: u32,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    host_closed: u32,
    /// The part of `host_closed` that the guest knows.
    told_closed: u32,
}

fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

impl Connection {
    /// For a host program, which is yet to name a port.
    pub(super) fn from_host(socket: UnixStream, window: u32) -> Self {
        Self {
            socket,
            stage: Stage::Greeting(Vec::new()),
            ports: Ports::default(),
            is_in_line: false,
            noted_backlog: 0,
            owed: None,
            backlog: VecDeque::new(),
            window,
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            guest_closed: 0,
            passed_on: 0,
            may_read: false,
            guest_window: 0,
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            host_closed: 0,
            told_closed: 0,
        }
    }

    pub(super) fn from_guest(socket: UnixStream, window: u32, request: &Packet) -> Self {
        let (stage, ports, owed) = (Stage::Open, request.ports, Some(RESPONSE));
        let (guest_window, guest_forwarded) = (request.window, Wrapping(request.forwarded));
        Self { stage, ports, owed, guest_window, guest_forwarded, ..Self::from_host(socket, window) }
    }

    /// The port that the first line names, once that is whole. Nothing after it is read.
    pub(super) fn greet(&mut self) -> io::Result<Option<u32>> {
        let Stage::Greeting(line) = &mut self.stage else { return Ok(None) };
        let mut byte = [0];
        while byte != *b"\n" && line.len() < LONGEST_GREETING {
            match self.socket.read_exact(&mut byte) {
                Err(error) if would_block(&error) => return Ok(None),
                result => result.map(|()| line.extend(byte))?,
            }
        }
        let text = String::from_utf8_lossy(line);
        let port = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [verb, port] if verb.eq_ignore_ascii_case("connect") && byte == *b"\n" => port.parse().ok(),
            _ => None,
        };
        port.map(Some)
            .ok_or_else(|| io::Error::other(format!("it began with {text:?}, and not with CONNECT and a port")))
    }

    pub(super) fn call(&mut self, ports: Ports) {
        (self.stage, self.ports, self.owed) = (Stage::Calling, ports, Some(REQUEST));
    }

    /// Hears that the socket may be read or written, and whether its other end has gone.
    pub(super) fn notice(&mut self, hung_up: bool) {
        self.may_read = true;
        if hung_up {
            self.host_closed |= RECEIVES_NO_MORE;
        }
        self.flush();
    }

    /// Takes a packet from the guest. After an error the connection must be reset.
    pub(super) fn take(&mut self, packet: &Packet, request: &Request, arena: Arena<'_>) -> io::Result<()> {
        (self.guest_window, self.guest_forwarded) = (packet.window, Wrapping(packet.forwarded));
        match (&self.stage, packet.operation) {
            (Stage::Calling, RESPONSE) if self.owed.is_none() => {
                self.stage = Stage::Open;
                // The socket is empty, so it takes this at once, unless its reader has left.
                let is_own = self.ports.host >= FIRST_OWN_PORT;
                if !is_own && self.socket.write_all(format!("OK {}\n", self.ports.host).as_bytes()).is_err() {
                    self.host_closed |= RECEIVES_NO_MORE;
                }
            }
            (Stage::Open, DATA) if self.guest_closed & SENDS_NO_MORE == 0 => {
                self.forward(packet.len as usize, request, arena)?
            }
            (Stage::Open, SHUTDOWN) => {
                self.guest_closed |= packet.flags & CLOSED;
                self.flush();
            }
            (Stage::Open, CREDIT_REQUEST) => _ = self.owed.get_or_insert(CREDIT_UPDATE),
            (Stage::Open, CREDIT_UPDATE) => {}
            (stage, operation) => {
                return Err(io::Error::other(format!("the guest sent operation {operation} in stage {stage:?}")));
            }
        }
        Ok(())
    }

    fn forward(&mut self, len: usize, request: &Request, arena: Arena<'_>) -> io::Result<()> {
        if self.backlog.len() + len > self.window as usize {
            return Err(io::Error::other("the guest sent more than its credit"));
        }
        let payload =
            Spans::of(arena, request, Side::FromGuest, HEADER_BYTES..HEADER_BYTES + len).map_err(io::Error::other)?;
        let written = if self.backlog.is_empty() { payload.transfer(self.socket.as_fd()).unwrap_or(0) } else { 0 };
        self.forwarded += written as u32;
        if written < len {
            let mut rest = vec![0; len - written];
            request.read_at(&arena.access(), HEADER_BYTES + written, &mut rest).map_err(io::Error::other)?;
            // Grown by doubling, it could take twice the window.
            self.backlog.reserve_exact(self.window as usize - self.backlog.len());
            self.backlog.extend(rest);
            self.flush();
        }
        Ok(())
    }

    /// A socket that takes no more ends this direction alone: what it has sent still reaches the guest.
    fn flush(&mut self) {
        self.pass_on(RECEIVES_NO_MORE, Shutdown::Read);
        while !self.backlog.is_empty() {
            let written = match self.socket.write(self.backlog.as_slices().0) {
                Ok(written) => written,
                Err(error) if would_block(&error) => return,
                Err(_) => {
                    self.host_closed |= RECEIVES_NO_MORE;
                    self.backlog.len()
                }
            };
            self.backlog.drain(..written);
            self.forwarded += written as u32;
        }
        self.backlog.shrink_to_fit();
        self.pass_on(SENDS_NO_MORE, Shutdown::Write);
    }

    /// Only once, since each shutdown is an event on the socket.
    fn pass_on(&mut self, flag: u32, how: Shutdown) {
        if self.guest_closed & !self.passed_on & flag != 0 {
            self.passed_on |= flag;
            // Fails only if the other end has gone.
            let _ = self.socket.shutdown(how);
        }
    }

    pub(super) fn is_closed_by_guest(&self) -> bool {
        self.guest_closed == CLOSED
    }

    pub(super) fn backlog(&self) -> usize {
        self.backlog.len()
    }

    fn packet(&self, operation: u16) -> Packet {
        let (ports, window, forwarded) = (self.ports, self.window, self.forwarded.0);
        Packet { ports, kind: STREAM, operation, flags: 0, len: 0, window, forwarded }
    }

    pub(super) fn data(&self, len: usize) -> Packet {
        Packet { len: len as u32, ..self.packet(DATA) }
    }

    pub(super) fn due(&self) -> Option<Due> {
        let credit = self.guest_window.saturating_sub((self.sent - self.guest_forwarded).0);
        // Linux also keeps what it has in flight within its own window, and does not ask for credit.
        let step = self.window.min(self.guest_window) / 2;
        let is_listening = self.host_closed & SENDS_NO_MORE == 0 && self.guest_closed & RECEIVES_NO_MORE == 0;
        Some(match (&self.stage, self.owed) {
            (Stage::Calling | Stage::Open, Some(operation)) => Due::Signal(self.packet(operation)),
            (Stage::Open, _) if is_listening && self.may_read && credit > 0 => Due::Data(credit as usize),
            (Stage::Open, _) if self.host_closed != self.told_closed => {
                Due::Signal(Packet { flags: self.host_closed, ..self.packet(SHUTDOWN) })
            }
            (Stage::Open, _) if (self.forwarded - self.announced).0 > step => Due::Signal(self.packet(CREDIT_UPDATE)),
            _ => return None,
        })
    }

    /// Reads from the socket into the guest. Zero means that there is nothing now, or ever.
    pub(super) fn read_into(&mut self, buffers: &Spans<'_>) -> io::Result<usize> {
        match buffers.transfer(self.socket.as_fd()) {
            Ok(0) => self.host_closed |= SENDS_NO_MORE,
            Err(error) if would_block(&error) => self.may_read = false,
            // It has closed with some of the guest's bytes unread, and all of its own have been read.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => self.host_closed = CLOSED,
            result => return result,
        }
        Ok(0)
    }

    /// Notes that the guest has got `packet`.
    pub(super) fn delivered(&mut self, packet: &Packet) {
        self.owed.take_if(|&mut operation| operation == packet.operation);
        (self.announced, self.told_closed) = (Wrapping(packet.forwarded), self.told_closed | packet.flags);
        self.sent += packet.len;
    }
}
