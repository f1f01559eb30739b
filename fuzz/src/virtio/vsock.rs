//! Packets for the guest are well-formed, each stream arrives in order, and none gets another's bytes.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, mpsc};

use bellows_devices::driver::Transport;
use bellows_devices::virtio::Interrupt;
use bellows_devices::vsock::Vsock;
use rustix::net::sockopt::set_socket_send_buffer_size;
use tempfile::TempDir;

use super::{Message, Request, Subject};
use crate::guest::Guest;
use crate::input::Input;

const RECEIVE: usize = 0;
const SEND: usize = 1;
const EVENTS: usize = 2;
const HEADER: usize = 44;
const CID: u32 = 33;
/// The host listens at the ports below this.
const PORTS: u32 = 3;
/// The guest's end of every connection.
const GUEST_PORT: u32 = 1000;

const REQUEST: u32 = 1;
const RESPONSE: u32 = 2;
const RESET: u32 = 3;
const SHUTDOWN: u32 = 4;
const DATA: u32 = 5;
const CREDIT_UPDATE: u32 = 6;
const CREDIT_REQUEST: u32 = 7;

/// A host program's end of a connection. It sends the low bytes of 0, 1, 2 and so on, and gets only
/// the low byte of its port.
struct Peer {
    socket: UnixStream,
    /// Known if the guest has called.
    port: Option<u32>,
    sent: usize,
}

pub(super) struct Model {
    folder: TempDir,
    listener: UnixListener,
    accept: mpsc::Sender<Peer>,
    accepted: mpsc::Receiver<Peer>,
    peers: Vec<Peer>,
    /// How much the guest has received, by the host's port.
    streams: HashMap<u32, u32>,
    /// The host's port in its last call.
    caller: u32,
    /// Whether every request since the start was proper, so that the model has seen every packet.
    is_exact: bool,
}

fn packet(port: u32, operation: u32, flags: u32, forwarded: u32, len: usize) -> ([u32; 11], Vec<u8>) {
    let words = [CID, 0, 2, 0, GUEST_PORT, port, len as u32, 1 | operation << 16, flags, 1 << 16, forwarded];
    (words, vec![port as u8; len])
}

fn send((words, payload): ([u32; 11], Vec<u8>)) -> Message {
    Message::new(SEND, [words.map(u32::to_le_bytes).as_flattened(), &payload].concat(), 0)
}

impl Model {
    fn call(&mut self, input: &mut Input<'_>) {
        let mut socket = UnixStream::connect(self.folder.path().join("vsock")).unwrap();
        let mut greeting = format!("CONNECT {GUEST_PORT}\n").into_bytes();
        if input.one_in(4) {
            input.damage(&mut greeting);
            self.is_exact = false;
        }
        // The device may have refused it already.
        let _ = socket.write_all(&greeting);
        socket.set_nonblocking(true).unwrap();
        self.peers.push(Peer { socket, port: None, sent: 0 });
    }

    fn receive(&mut self, packet: &[u8], input: &mut Input<'_>) {
        let (header, payload) = packet.split_at(HEADER);
        let words: [u32; 11] = std::array::from_fn(|word| u32::from_le_bytes(header.as_chunks().0[word]));
        let [2, 0, CID, 0, port, _, len, both, ..] = words else { panic!("wrong addresses in {words:?}") };
        let operation = both >> 16;
        assert_eq!((len as usize, both as u16, len > 0), (payload.len(), 1, operation == DATA), "{words:?}");
        match operation {
            REQUEST | RESPONSE => {
                self.streams.insert(port, 0);
                self.caller = if operation == REQUEST { port } else { self.caller };
                input.reach(if operation == REQUEST { "a call from the host" } else { "a call from the guest" });
            }
            DATA if self.is_exact => {
                let received = self.streams.get_mut(&port).expect("data comes only on a connection");
                assert!(payload.iter().zip(*received..).all(|(&byte, at)| byte == at as u8), "a stream is garbled");
                *received += len;
                input.reach("data for the guest");
            }
            SHUTDOWN => input.reach("a shutdown"),
            DATA | RESET | CREDIT_UPDATE => {}
            _ => panic!("the device has sent operation {operation}"),
        }
    }
}

impl Subject for Model {
    type Device = Vsock;

    fn new(_: &mut Input<'_>) -> Self {
        let (folder, (accept, accepted)) = (TempDir::new().unwrap(), mpsc::channel());
        let listener = UnixListener::bind(folder.path().join("vsock")).unwrap();
        let (peers, streams) = Default::default();
        Self { folder, listener, accept, accepted, peers, streams, caller: PORTS, is_exact: false }
    }

    fn build(&self, guest: &Guest, _: Arc<Interrupt>) -> io::Result<Vsock> {
        let accept = self.accept.clone();
        let connect = move |port| {
            let (ours, socket) = if port < PORTS { UnixStream::pair()? } else { Err(io::ErrorKind::NotFound)? };
            // A few packets then make a backlog.
            set_socket_send_buffer_size(&ours, 4096)?;
            socket.set_nonblocking(true)?;
            accept.send(Peer { socket, port: Some(port), sent: 0 }).map(|()| ours).map_err(io::Error::other)
        };
        Vsock::new(CID, self.listener.try_clone()?, connect, guest.memory(1))
    }

    fn started(&mut self, _: &Arc<Vsock>, _: u64, _: &mut Guest) {
        self.accepted.try_iter().for_each(drop);
        while self.listener.accept().is_ok() {}
        (self.peers, self.streams, self.is_exact) = (Vec::new(), HashMap::new(), true);
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        let operations =
            [REQUEST, REQUEST, DATA, DATA, DATA, DATA, RESPONSE, CREDIT_UPDATE, CREDIT_REQUEST, SHUTDOWN, RESET];
        let operation = match input.below(16) {
            0..7 => {
                return Message::new(RECEIVE, [], input.pick(&[HEADER + 4096, HEADER + 100, HEADER + 1, HEADER, 9]));
            }
            7 => return Message::new(EVENTS, [], input.pick(&[4, 2])),
            _ => input.pick(&operations),
        };
        let port = input.pick(&[0, 0, 0, 1, 2, PORTS, self.caller, self.caller]);
        let len = if operation == DATA { input.pick(&[1, 100, 5000, 60_000, 0]) } else { 0 };
        let forwarded = self.streams.get(&port).copied().filter(|_| operation != REQUEST).unwrap_or(0);
        let (mut words, payload) = packet(port, operation, input.below(4) as u32, forwarded, len);
        if input.one_in(6) {
            let word = input.index(words.len());
            words[word] = input.number() as u32;
            self.is_exact &= ![4, 5].contains(&word);
        }
        send((words, payload))
    }

    fn event(&mut self, _: &Arc<Vsock>, _: &Transport, input: &mut Input<'_>) {
        self.peers.extend(self.accepted.try_iter());
        if self.peers.is_empty() || input.one_in(8) {
            // More than the listener's queue holds would wait for a device that is paused.
            return if self.peers.len() < 64 {
                self.call(input)
            };
        }
        let which = self.peers.len() - 1 - input.index(self.peers.len().min(3));
        let peer = &mut self.peers[which];
        match input.below(16) {
            0..8 => {
                let bytes = Vec::from_iter((peer.sent..).take(input.pick(&[1, 300, 9000])).map(|at| at as u8));
                peer.sent += peer.socket.write(&bytes).unwrap_or(0);
            }
            8..14 => {
                let mut bytes = vec![0; 70_000];
                let len = peer.socket.read(&mut bytes).unwrap_or(0);
                if let Some(port) = peer.port.filter(|_| self.is_exact && len > 0) {
                    assert!(bytes[..len] == vec![port as u8; len], "a socket has got bytes that are not its own");
                    input.reach("data for the host");
                }
            }
            14 => _ = peer.socket.shutdown(input.pick(&[Shutdown::Write, Shutdown::Read])),
            // It stays in the list, which thereby counts every call.
            _ => peer.socket = UnixStream::pair().unwrap().0,
        }
    }

    fn submitted(&mut self, request: &Request, _: &mut Guest) {
        self.is_exact &= request.is_proper;
    }

    fn may_keep(&self, queue: usize) -> bool {
        queue != SEND
    }

    fn check(&mut self, done: &[Request], _: &mut Guest, input: &mut Input<'_>) {
        for request in done.iter().filter(|request| request.is_proper && request.written > 0) {
            match request.queue {
                RECEIVE => self.receive(&request.reply[..request.written], input),
                _ => assert_eq!((request.queue, &request.reply[..]), (EVENTS, &[0; 4][..])),
            }
        }
    }

    fn probe(&mut self, _: &Arc<Vsock>) -> Vec<Message> {
        vec![Message::new(RECEIVE, [], HEADER), send(packet(0, REQUEST, 0, 0, 0))]
    }
}
