use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use bellows_devices::virtio::Device;
use bellows_devices::vsock::{FIRST_OWN_PORT, Vsock};
use tempfile::TempDir;

use crate::driver::{Driver, SCRATCH, VERSION_1, WRITABLE};
use crate::{Guest, HOTPLUG, count, eventually, noise};

const REQUEST: u32 = 1;
const RESPONSE: u32 = 2;
const RESET: u32 = 3;
const SHUTDOWN: u32 = 4;
const DATA: u32 = 5;
const CREDIT_UPDATE: u32 = 6;
const CREDIT_REQUEST: u32 = 7;

const CID: u32 = 33;
const GUEST_PORT: u32 = 1000;
/// The one port at which the host listens.
const HOST_PORT: u32 = 52;
const OUTBOX: u64 = SCRATCH + 0x8_0000;

#[derive(Debug, Default, PartialEq)]
struct Packet {
    operation: u32,
    host_port: u32,
    flags: u32,
    window: u32,
    forwarded: u32,
    payload: Vec<u8>,
}

/// A guest with one port.
struct Rig {
    driver: Driver,
    device: Arc<Vsock>,
    accepted: mpsc::Receiver<UnixStream>,
    folder: TempDir,
    host_port: u32,
    window: u32,
    forwarded: u32,
}

impl Rig {
    fn new(buffers: u64) -> Self {
        Self::with_hook(buffers, || ())
    }

    /// The device calls `before_accept` for each call that the host takes.
    fn with_hook(buffers: u64, before_accept: impl Fn() + Send + Sync + 'static) -> Self {
        let (guest, folder, (accept, accepted)) = (Guest::for_io(), TempDir::new().unwrap(), mpsc::channel());
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let connect = move |port| match port {
            HOST_PORT => {
                before_accept();
                UnixStream::pair().map(|(ours, theirs)| accept.send(theirs).map(|()| ours).unwrap())
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        let (mut driver, device) =
            Driver::new(&guest, |_| Vsock::new(CID, listener, connect, guest.memory(1)).unwrap());
        assert!(driver.start(VERSION_1, 3));
        (0..buffers).for_each(|index| driver.submit(0, &[(SCRATCH + index * 0x2000, 44 + 4096, WRITABLE)]));
        Self { driver, device, accepted, folder, host_port: HOST_PORT, window: 1 << 16, forwarded: 0 }
    }

    fn submit(&mut self, operation: u32, flags: u32, payload: &[u8]) {
        let (len, stream) = (payload.len() as u32, 1 | operation << 16);
        let words = [CID, 0, 2, 0, GUEST_PORT, self.host_port, len, stream, flags, self.window, self.forwarded];
        self.driver.guest.write(OUTBOX, &[words.map(u32::to_le_bytes).as_flattened(), payload].concat());
        self.driver.submit(
            1,
            &[(OUTBOX, 44, 0), (OUTBOX + 44, len / 2, 0), (OUTBOX + 44 + u64::from(len / 2), len - len / 2, 0)],
        );
    }

    fn send(&mut self, operation: u32, flags: u32, payload: &[u8]) {
        self.submit(operation, flags, payload);
        self.driver.take(1);
    }

    #[track_caller]
    fn receive(&mut self) -> Packet {
        let (at, written) = self.driver.take(0);
        let bytes = self.driver.guest.bytes(at, written);
        self.driver.submit(0, &[(at, 44 + 4096, WRITABLE)]);
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        assert_eq!([0, 2, 5, 6].map(word), [2, CID, GUEST_PORT, written as u32 - 44]);
        let [host_port, flags, window, forwarded] = [4, 8, 9, 10].map(word);
        Packet { operation: word(7) >> 16, host_port, flags, window, forwarded, payload: bytes[44..].into() }
    }

    /// The host's end, and its window.
    fn connect(&mut self) -> (UnixStream, usize) {
        self.send(REQUEST, 0, &[]);
        let answer = self.receive();
        assert_eq!(answer.operation, RESPONSE);
        (self.accepted.recv().unwrap(), answer.window as usize)
    }

    fn call(&self, greeting: &[u8]) -> UnixStream {
        let mut socket = UnixStream::connect(self.folder.path().join("socket")).unwrap();
        socket.write_all(greeting).map(|()| socket).unwrap()
    }

    /// Sends as the host's credit allows, until it gives no more. Returns what was sent.
    fn fill(&mut self, window: usize) -> Vec<u8> {
        let (data, mut sent, mut forwarded) = (noise(4 << 20), 0, 0);
        while let room @ 1.. = (window - (sent - forwarded)).min(50_000) {
            self.send(DATA, 0, &data[sent..sent + room]);
            self.send(CREDIT_REQUEST, 0, &[]);
            (sent, forwarded) = (sent + room, self.receive().forwarded as usize);
        }
        data[..sent].into()
    }

    /// Passes over credit updates.
    fn next_operation(&mut self) -> u32 {
        std::iter::repeat_with(|| self.receive().operation).find(|&operation| operation != CREDIT_UPDATE).unwrap()
    }
}

/// Up to its end, which is a reset if the other side had not read everything.
fn rest(mut socket: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    let result = socket.read_to_end(&mut bytes).map_err(|error| error.kind());
    assert!(matches!(result, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{result:?}");
    bytes
}

#[test]
fn the_host_calls_the_guest_and_each_side_ends_its_own_direction() {
    let mut rig = Rig::new(8);
    let socket = rig.call(b"CONNECT 1000\nearly");
    socket.shutdown(Shutdown::Write).unwrap();
    let request = rig.receive();
    rig.host_port = request.host_port;
    rig.send(RESPONSE, 0, &[]);
    let (data, end) = (rig.receive(), rig.receive());
    assert_eq!((request.operation, &data.payload[..], end.operation, end.flags), (REQUEST, &b"early"[..], SHUTDOWN, 2));
    rig.send(DATA, 0, b"late");
    rig.send(SHUTDOWN, 3, &[]);
    assert_eq!(rest(&socket), format!("OK {}\nlate", rig.host_port).as_bytes());
    assert_eq!((rig.next_operation(), count(&*rig.device, "conns_removed")), (RESET, 1));
}

#[test]
fn i9_a_write_to_a_socket_that_nobody_reads_raises_no_signal() {
    let (mut rig, raised) = (Rig::new(8), Arc::new(AtomicBool::new(false)));
    signal_hook::flag::register(libc::SIGPIPE, raised.clone()).unwrap();
    let (socket, _) = rig.connect();
    socket.shutdown(Shutdown::Read).unwrap();
    rig.send(DATA, 0, b"unheard");
    assert_eq!((rig.next_operation(), raised.load(SeqCst)), (SHUTDOWN, false));
}

#[test]
fn a_call_that_nobody_takes_or_understands_is_closed() {
    let mut rig = Rig::new(8);
    for greeting in ["HELLO 1\n", "CONNECT\n", "CONNECT -1\n", "CONNECT 1 2\n", &"CONNECT 1".repeat(9)] {
        assert_eq!(rest(&rig.call(greeting.as_bytes())), b"");
    }
    let socket = rig.call(b"connect 1000\n");
    rig.host_port = rig.receive().host_port;
    rig.send(RESET, 0, &[]);
    assert_eq!(rest(&socket), b"");
    for operation in [REQUEST, DATA, 99] {
        rig.send(operation, 0, &[]);
        assert_eq!(rig.receive().operation, RESET);
    }
}

#[test]
fn the_guest_gets_no_more_than_its_credit_and_all_that_came_before_the_close() {
    let (mut rig, data, mut received) = (Rig::new(8), noise(100_000), Vec::new());
    rig.window = 10_000;
    rig.connect().0.write_all(&data).unwrap();
    while received.len() < data.len() {
        received.extend(rig.receive().payload);
        assert!(received.len() <= (rig.forwarded + rig.window) as usize);
        if received.len() == (rig.forwarded + rig.window) as usize {
            rig.forwarded = received.len() as u32;
            rig.send(CREDIT_UPDATE, 0, &[]);
        }
    }
    assert_eq!(received, data);
    while rig.receive().flags != 3 {}
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_before_it_has_used_that_up() {
    for window in [1, 4096, 98_304] {
        let mut rig = Rig::new(8);
        rig.window = window;
        let _socket = rig.connect();
        rig.send(DATA, 0, &noise(window as usize));
        let update = rig.receive();
        assert_eq!((update.operation, update.forwarded), (CREDIT_UPDATE, window));
    }
}

#[test]
fn i9_a_peer_that_stops_reading_stops_the_guest_and_loses_nothing() {
    for farewell in [(SHUTDOWN, 3), (RESET, 0)] {
        let mut rig = Rig::new(32);
        let (socket, window) = rig.connect();
        let sent = rig.fill(window);
        rig.send(farewell.0, farewell.1, &[]);
        assert_eq!(rig.device.backlog(), window);
        assert!(sent.len() < 2 << 20 && rest(&socket) == sent, "{} bytes", sent.len());
        assert_eq!(rig.device.backlog(), 0);
        eventually("it is forgotten", || count(&*rig.device, "conns_removed") == 1);
    }
}

#[test]
fn what_the_guest_sent_before_a_reset_still_arrives() {
    for restarts in [false, true] {
        let mut rig = Rig::new(32);
        let (socket, window) = rig.connect();
        let sent = rig.fill(window);
        rig.device.reset();
        assert!(!restarts || rig.driver.start(VERSION_1, 3));
        assert!(rest(&socket) == sent && rig.device.backlog() == 0);
    }
}

#[test]
fn i9_a_guest_that_sends_beyond_its_credit_or_from_outside_its_memory_is_reset() {
    let mut rig = Rig::new(32);
    let (socket, window) = rig.connect();
    let sent = rig.fill(window);
    rig.send(DATA, 0, b"x");
    assert_eq!((rig.next_operation(), rest(&socket) == sent), (RESET, true));

    let (socket, _) = rig.connect();
    rig.send(DATA, 0, b"good");
    rig.driver.call(1, &[(OUTBOX, 44, 0), (HOTPLUG, 4, 0)]);
    assert_eq!((rig.next_operation(), rest(&socket)), (RESET, b"good".into()));
}

#[test]
fn i9_a_guest_that_takes_no_answers_must_wait() {
    let mut rig = Rig::new(0);
    (0..1023).for_each(|_| rig.send(DATA, 0, &[]));
    rig.submit(DATA, 0, &[]);
    [true, false, true].into_iter().for_each(|paused| rig.device.set_paused(paused));
    assert!(!rig.driver.is_answered(1));
    rig.device.set_paused(false);
    rig.driver.submit(0, &[(SCRATCH, 44, WRITABLE)]);
    eventually("it goes on", || rig.driver.is_answered(1));
}

#[test]
fn i5_a_buffer_outside_memory_costs_no_data_and_a_reset_closes_everything() {
    let mut rig = Rig::new(0);
    rig.driver.submit(0, &[(SCRATCH, 44, WRITABLE)]);
    rig.send(REQUEST, 0, &[]);
    rig.driver.take(0);
    let mut socket = rig.accepted.recv().unwrap();
    socket.write_all(b"kept").unwrap();
    rig.driver.submit(0, &[(SCRATCH, 44, WRITABLE), (HOTPLUG, 4096, WRITABLE)]);
    rig.driver.submit(0, &[(SCRATCH, 44 + 4096, WRITABLE)]);
    assert_eq!((rig.driver.take(0).1, rig.receive().payload), (0, b"kept".into()));
    assert!(rig.driver.start(VERSION_1, 3) && rest(&socket).is_empty());
}

#[test]
fn a_restored_guest_hears_of_the_reset_before_any_call_and_the_saved_one_hears_nothing() {
    const EVENTS: u64 = SCRATCH + 0x7_0000;
    let mut rig = Rig::new(4);
    let guest = rig.driver.guest.clone();
    guest.write(EVENTS, &[0xff; 8]);
    [EVENTS, EVENTS + 4].into_iter().for_each(|at| rig.driver.submit(2, &[(at, 4, WRITABLE)]));
    let _first = rig.call(b"CONNECT 1000\n");
    let earlier = rig.receive().host_port;
    rig.device.set_paused(true);
    let state = rig.driver.save();
    rig.device.set_paused(false);
    assert_eq!((rig.device.backlog(), rig.driver.used(2), count(&*rig.device, "conns_removed")), (0, 0, 0));
    rig.device.set_paused(true);

    rig.folder = TempDir::new().unwrap();
    let listener = UnixListener::bind(rig.folder.path().join("socket")).unwrap();
    let build = |_| Vsock::new(CID, listener, |_| Err(io::ErrorKind::NotFound.into()), guest.memory(2)).unwrap();
    rig.device = rig.driver.restore(state, build).unwrap();
    let _second = rig.call(b"CONNECT 1000\n");
    rig.device.set_paused(false);
    assert_eq!((rig.driver.take(2), guest.read(EVENTS)), ((EVENTS, 4), [0; 4]));
    eventually("the call is taken", || count(&*rig.device, "conns_added") == 1);
    assert_eq!((rig.device.backlog(), rig.driver.used(0)), (0, 1));
    rig.driver.submit(2, &[(EVENTS, 4, WRITABLE)]);
    let call = rig.receive();
    assert_eq!((call.operation, call.host_port), (REQUEST, earlier + 1));
}

#[test]
fn i13_a_pause_of_a_stuck_device_is_given_up_and_the_device_goes_on() {
    let (entered, is_stuck) = mpsc::channel();
    let release = Arc::new(Barrier::new(2));
    let released = release.clone();
    let mut rig = Rig::with_hook(4, move || {
        entered.send(()).unwrap();
        released.wait();
    });
    rig.submit(REQUEST, 0, &[]);
    is_stuck.recv().unwrap();
    rig.device.begin_pause();
    assert!(!rig.device.await_pause(Instant::now() + Duration::from_millis(50)));
    rig.device.set_paused(false);
    release.wait();
    assert_eq!(rig.next_operation(), RESPONSE);
    rig.device.begin_pause();
    assert!(rig.device.await_pause(Instant::now() + Duration::from_secs(400)));
}

#[test]
fn the_owner_calls_without_a_greeting_and_from_a_port_that_no_other_caller_gets() {
    let (mut rig, (ours, theirs)) = (Rig::new(8), UnixStream::pair().unwrap());
    let _other = rig.call(b"CONNECT 1000\n");
    assert!(rig.receive().host_port < FIRST_OWN_PORT);
    rig.device.call(theirs, GUEST_PORT);
    rig.host_port = rig.receive().host_port;
    rig.send(RESPONSE, 0, &[]);
    rig.send(DATA, 0, b"first");
    rig.send(SHUTDOWN, 3, &[]);
    assert!(rig.host_port >= FIRST_OWN_PORT && rest(&ours) == b"first");
}
