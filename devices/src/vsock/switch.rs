//! The table of connections: how they begin, whose turn it is, and how they end.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use guest_mm::Arena;
use vmm_sys_util::epoll::{ControlOperation, EpollEvent, EventSet};

use super::connection::{Connection, Stage};
use super::packet::*;
use super::severance::Severance;
use super::{FIRST_OWN_PORT, LISTENER, MAX_CONNECTIONS, Shared};
use crate::complaint::complain;
use crate::virtio::{Progress, Request};

/// So many connections get a wide window, which makes them fast, and the others a narrow one.
const WIDE_CONNECTIONS: usize = 16;
const WIDE: u32 = 256 << 10;
const NARROW: u32 = 64 << 10;
/// The sockets that one step attends to, and accepts.
const BATCH: usize = 32;
/// The pause after the host had no descriptor for a new connection.
const RETRY: Duration = Duration::from_millis(100);
/// The host's end of its own calls gets a port from here on, as under Firecracker.
const FIRST_PORT: u32 = 1 << 30;

/// A connection's number, which is never used again.
pub(super) type Token = u64;

pub(super) struct Switch {
    pub(super) shared: Arc<Shared>,
    connections: HashMap<Token, Connection>,
    /// The connections that the guest knows of.
    by_ports: HashMap<Ports, Token>,
    /// Those that may have something for the guest.
    pub(super) line: VecDeque<Token>,
    /// The resets that the guest is owed.
    pub(super) resets: VecDeque<Ports>,
    pub(super) severance: Severance,
    may_accept: bool,
}

impl Switch {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let (connections, by_ports, line, resets) = Default::default();
        let severance = if shared.is_restored.swap(false, Relaxed) { Severance::Untold } else { Severance::Over };
        Self { shared, connections, by_ports, line, resets, severance, may_accept: true }
    }

    /// For a token from `line` or `by_ports`.
    pub(super) fn connection(&mut self, token: Token) -> &mut Connection {
        self.connections.get_mut(&token).expect("a connection leaves every list when it ends")
    }

    fn check_room(&self) -> io::Result<()> {
        // Each connection may end in a reset, so this bounds those too.
        if self.connections.len() + self.resets.len() + self.shared.orphans.lock().len() < MAX_CONNECTIONS {
            return Ok(());
        }
        complain!("vsock: refused a connection, since there are {MAX_CONNECTIONS} already");
        Err(io::ErrorKind::QuotaExceeded.into())
    }

    fn add(&mut self, socket: UnixStream, build: impl FnOnce(UnixStream, u32) -> Connection) -> io::Result<Token> {
        let mut token = self.shared.last_token.lock();
        *token += 1;
        socket.set_nonblocking(true)?;
        self.shared.watch(ControlOperation::Add, &socket, *token, false)?;
        let window = if self.connections.len() < WIDE_CONNECTIONS { WIDE } else { NARROW };
        self.connections.insert(*token, build(socket, window));
        self.shared.tally.conns_added.add(1);
        Ok(*token)
    }

    /// Makes the guest forget a connection, which then lasts until the socket has all that the guest sent.
    fn end(&mut self, token: Token, tells_guest: bool) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if matches!(std::mem::replace(&mut connection.stage, Stage::Draining), Stage::Calling | Stage::Open) {
            self.by_ports.remove(&connection.ports);
            self.resets.extend(tells_guest.then_some(connection.ports));
        }
        if connection.backlog() == 0 {
            if connection.is_in_line {
                self.line.retain(|&waiting| waiting != token);
            }
            self.connections.remove(&token);
            self.shared.tally.conns_removed.add(1);
        }
    }

    /// To be called after any work on a connection, with how that went.
    pub(super) fn review(&mut self, token: Token, result: io::Result<()>) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        let backlog = connection.backlog();
        let noted = std::mem::replace(&mut connection.noted_backlog, backlog);
        self.shared.backlog.fetch_add(backlog.wrapping_sub(noted), Relaxed);
        if (noted == 0) != (backlog == 0) {
            let changed = self.shared.watch(ControlOperation::Modify, &connection.socket, token, backlog > 0);
            changed.expect("a change to a watched socket needs no memory");
        }
        if let Err(error) = result {
            if error.kind() != io::ErrorKind::UnexpectedEof {
                complain!("vsock: closed a connection: {error}");
            }
            self.shared.tally.conns_killed.add(1);
            self.end(token, true);
        } else if connection.stage == Stage::Draining || connection.is_closed_by_guest() {
            self.end(token, true);
        } else if connection.due().is_some() && !std::mem::replace(&mut connection.is_in_line, true) {
            self.line.push_back(token);
        }
    }

    /// Attends to what has happened on the host's side.
    pub(super) fn poll(&mut self) -> Progress {
        let mut events = [EpollEvent::default(); BATCH];
        // With no wait, only a signal can fail it.
        let Ok(count) = self.shared.sockets.wait(0, &mut events) else { return Progress::Busy };
        for event in &events[..count] {
            self.may_accept |= event.data() == LISTENER;
            self.attend(event.data(), event.event_set().contains(EventSet::HANG_UP));
        }
        self.make_own_calls();
        self.accept().and(if count == BATCH { Progress::Busy } else { Progress::Idle(None) })
    }

    fn attend(&mut self, token: Token, hung_up: bool) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        connection.notice(hung_up);
        let greeted =
            connection.greet().map(|port| port.into_iter().for_each(|port| self.call(token, FIRST_PORT, port)));
        self.review(token, greeted);
    }

    /// Asks the guest to take a connection, from a port of the host's from `first` on.
    fn call(&mut self, token: Token, first: u32, guest: u32) {
        let mut candidates = std::iter::repeat_with(|| {
            let call = self.shared.calls.fetch_add(1, Relaxed).wrapping_add(1);
            Ports { host: first + call % FIRST_PORT, guest }
        });
        let ports = candidates.find(|ports| !self.by_ports.contains_key(ports)).expect("the search has no end");
        self.connection(token).call(ports);
        self.by_ports.insert(ports, token);
    }

    fn make_own_calls(&mut self) {
        let dialled = std::mem::take(&mut *self.shared.dialled.lock());
        for (socket, port) in dialled {
            if let Ok(token) = self.check_room().and_then(|()| self.add(socket, Connection::from_host)) {
                self.call(token, FIRST_OWN_PORT, port);
                self.review(token, Ok(()));
            }
        }
    }

    fn accept(&mut self) -> Progress {
        for _ in 0..BATCH {
            let Some(listener) = self.shared.listener.as_ref().filter(|_| self.may_accept) else {
                return Progress::Idle(None);
            };
            match listener.accept() {
                // One that is refused is closed, which is all that its program can be told.
                Ok((socket, _)) => _ = self.check_room().and_then(|()| self.add(socket, Connection::from_host)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.may_accept = false,
                Err(error) => {
                    complain!("vsock: cannot accept a connection: {error}");
                    return Progress::Idle(Some(Instant::now() + RETRY));
                }
            }
        }
        Progress::Busy
    }

    /// Acts on a packet from the guest, whose payload lies in `request`.
    pub(super) fn route(&mut self, packet: &Packet, request: &Request, arena: Arena<'_>) {
        match (self.by_ports.get(&packet.ports).copied().filter(|_| packet.kind == STREAM), packet.operation) {
            (Some(token), RESET) => self.end(token, false),
            (Some(token), _) => {
                let result = self.connection(token).take(packet, request, arena);
                self.shared.tally.tx_write_fails.add(result.is_err().into());
                self.review(token, result);
            }
            (None, RESET) => {}
            (None, REQUEST) if packet.kind == STREAM => self.connect(packet).unwrap_or_else(|error| {
                tracing::debug!("vsock: the guest cannot reach port {}: {error}", packet.ports.host);
                self.resets.push_back(packet.ports);
            }),
            (None, _) => self.resets.push_back(packet.ports),
        }
    }

    fn connect(&mut self, request: &Packet) -> io::Result<()> {
        self.check_room()?;
        let socket = (self.shared.connect)(request.ports.host)?;
        let token = self.add(socket, |socket, window| Connection::from_guest(socket, window, request))?;
        self.by_ports.insert(request.ports, token);
        self.review(token, Ok(()));
        Ok(())
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        self.shared.orphans.lock().extend(self.connections.drain().map(|(_, connection)| connection));
        self.shared.drain_orphans();
    }
}
