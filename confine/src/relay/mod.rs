//! Sockets and FIFOs belong to one kernel. These calls make them work from outside the emulated host
//! too, and do the plain thing anywhere else.

pub mod protocol;

use std::fs::File;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::process;
use crate::socket::{self, Purpose};
use protocol::{CLONES, MOVED_VARIABLE, RELAY_VARIABLE, Refusal, RelayRequest, Reply, receive, send};

/// The requests of listeners, by their paths.
static LISTENING: Mutex<Vec<(PathBuf, UnixStream)>> = Mutex::new(Vec::new());

fn relay() -> Option<PathBuf> {
    std::env::var_os(RELAY_VARIABLE).map(PathBuf::from)
}

/// Whether this process runs on the emulated host.
pub fn is_inside() -> bool {
    relay().is_some()
}

/// Whether it came there by itself, so that its user means the taps of another machine.
pub fn has_moved() -> bool {
    std::env::var_os(MOVED_VARIABLE).is_some()
}

/// Whether a process outside may have a lock on `file`, of which none here learns.
pub fn hides_locks(file: &File) -> bool {
    let device = |about: io::Result<std::fs::Metadata>| about.ok().map(|about| about.dev());
    is_inside() && device(file.metadata()) == device(Path::new("/").metadata())
}

/// The relay and the absolute path, if `path` is in one of the outside's folders.
fn shared(path: &Path) -> Option<(PathBuf, PathBuf)> {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    let (relay, path) = (relay()?, std::path::absolute(path).ok()?);
    (device(path.parent()?)? == device("/".as_ref())?).then_some((relay, path))
}

/// The request holds while the connection is open.
fn ask(relay: &Path, request: &RelayRequest) -> io::Result<UnixStream> {
    let unreachable = |error| io::Error::other(format!("cannot reach the emulated host's relay: {error}"));
    let connection = UnixStream::connect(relay).map_err(unreachable)?;
    send(&connection, request)?;
    match receive::<Reply>(&connection)? {
        Ok(()) => Ok(connection),
        Err(Refusal::InUse) => Err(socket::in_use()),
        Err(Refusal::Other(cause)) => Err(io::Error::other(cause)),
    }
}

/// Listens at `path` until the process ends.
pub fn listen(path: &Path, purpose: Purpose) -> io::Result<UnixListener> {
    let Some((relay, whole)) = shared(path) else {
        return socket::create(path, purpose, || socket::bind(path, purpose));
    };
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let inner = relay.with_file_name(format!("socket-{}-{}", std::process::id(), NEXT.fetch_add(1, Relaxed)));
    let listener = socket::bind(&inner, purpose)?;
    let held = ask(&relay, &RelayRequest::Listen { path: whole.into(), inner: inner.into(), purpose })?;
    LISTENING.lock().push((path.into(), held));
    Ok(listener)
}

/// Frees the path of a listener that is closed.
pub fn stop_listening(path: &Path) {
    for (_, mut held) in LISTENING.lock().extract_if(.., |(listened, _)| listened == path) {
        // A byte tells this from the end of the process. The relay closes its end once the outside has let go.
        let _ = held.write_all(&[0]);
        let _ = held.shutdown(Shutdown::Write).and_then(|()| io::copy(&mut held, &mut io::sink()));
    }
    socket::remove(path);
}

/// Locks one of the outside's files there, for as long as the result is open. `EWOULDBLOCK` says that it is taken.
pub fn lock_outside(path: &Path, writable: bool) -> io::Result<UnixStream> {
    let (relay, path) = shared(&path.canonicalize()?).ok_or(io::ErrorKind::NotFound)?;
    ask(&relay, &RelayRequest::Lock { path: path.into(), writable }).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => rustix::io::Errno::WOULDBLOCK.into(),
        _ => error,
    })
}

/// For a clone: keeps a host that its parent has moved to from ending with that.
pub fn keep_host_up() -> io::Result<()> {
    if let Some(relay) = relay().filter(|_| has_moved()) {
        let file = File::create(relay.with_file_name(CLONES))?;
        file.lock_shared().map(|()| std::mem::forget(file))?;
    }
    Ok(())
}

/// To a listener on either side.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    socket::connect(path).or_else(|error| match shared(path) {
        Some((relay, path)) => ask(&relay, &RelayRequest::Connect(path.into())),
        None => Err(error),
    })
}

/// A file or a FIFO, to which a write never waits.
pub fn open_sink(path: &Path) -> io::Result<File> {
    let Some((relay, path)) = shared(path).filter(|_| path.metadata().is_ok_and(|found| found.file_type().is_fifo()))
    else {
        return process::open_sink(path);
    };
    let stream = ask(&relay, &RelayRequest::Sink(path.into()))?;
    stream.set_nonblocking(true).map(|()| OwnedFd::from(stream).into())
}
