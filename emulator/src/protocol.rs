//! What the two sides say to each other. Both are the same binary, so nothing here has a version.
//!
//! The relay opens the first stream, which carries a [`Task`], then [`Order`]s and one [`Outcome`].
//! The outside opens the next three, for input, output and errors. Any later stream starts with a
//! [`RelayRequest`](bellows_confine::relay::protocol::RelayRequest) from the inside, or from the outside with the
//! path of the socket to connect it to.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use bellows_confine::process::terminal::WindowSize;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::mux::{Side, Stream};

#[derive(Deserialize, Serialize)]
pub(super) struct Task {
    pub(super) command: Vec<OsString>,
    pub(super) environment: Vec<(OsString, OsString)>,
    pub(super) folder: OsString,
    pub(super) umask: u32,
    /// Gives the command a terminal for its input and output.
    pub(super) terminal: Option<WindowSize>,
    pub(super) errors_on_terminal: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Order {
    Signal(i32),
    Resize(WindowSize),
    /// Asks for nothing. The interrupt that brings it is the point.
    Pulse,
}

#[derive(Deserialize, Serialize)]
pub(super) enum Outcome {
    Exited(u8),
    Killed(i32),
}

/// Copies until the input ends, and holds nothing back in a buffer. Only a write can fail.
pub(super) fn try_pump(mut from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        match from.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(count @ 1..) => to.write_all(&buffer[..count]).and_then(|()| to.flush())?,
            _ => return Ok(()),
        }
    }
}

/// The same, where a write fails only because its reader has left.
pub(super) fn pump(from: impl Read, to: impl Write) {
    let _ = try_pump(from, to);
}

/// Gives each client a thread, until the listener is shut down. A lack of descriptors passes.
pub(super) fn serve_each(listener: UnixListener, serve: impl Fn(UnixStream) + Clone + Send + 'static) {
    std::thread::spawn(move || {
        for client in listener.incoming() {
            let serve = serve.clone();
            match client.and_then(|client| std::thread::Builder::new().spawn(move || serve(client))) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
                Ok(_) => {}
            }
        }
    });
}

/// Held for reading by each splice, for as long as it carries bytes away from the command.
static OUTBOUND: RwLock<()> = RwLock::new(());
/// How long the end waits for a client that does not read.
const LAST_READ: Duration = Duration::from_secs(10);

/// Joins a socket and a stream in both directions, until both have ended.
pub(super) fn splice(side: Side, socket: &UnixStream, (receiver, sender): Stream) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _outbound = matches!(side, Side::Outside).then(|| OUTBOUND.read());
            pump(receiver, socket);
            socket.shutdown(Shutdown::Write)
        });
        let _outbound = matches!(side, Side::Inside).then(|| OUTBOUND.read());
        pump(socket, sender);
        let _ = socket.shutdown(Shutdown::Read);
    });
}

/// Once the command has ended, waits until what it wrote to its sockets is passed on, such as its answer to `Stop`.
pub(super) fn finish_splices() {
    drop(OUTBOUND.try_write_for(LAST_READ));
}
