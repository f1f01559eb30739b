//! Unix sockets that have a path.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use parking_lot::Mutex;
use rustix::fs::{Access, Mode, access, fchmod};
use rustix::io::retry_on_intr;
use rustix::net::*;
use serde::{Deserialize, Serialize};

use crate::files::{folder, take_turn};

pub const LONGEST_PATH: usize = 107;
const ANY_BYTES: &str = "bellows-agent-";

/// The sockets of this process that are to outlast it.
static LASTING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Purpose {
    /// Only its owner can use it. A console is served as privately.
    Api,
    /// The umask decides who can.
    Vsock,
    /// The same, and it outlasts the process as Firecracker's does, whose clients insist on removing it.
    LastingVsock,
}

/// Its kind is `AddrInUse`, which no other refusal has.
pub fn in_use() -> io::Error {
    io::Error::new(io::ErrorKind::AddrInUse, "another process listens there")
}

/// Checks that a socket could be made at `path`. One that nobody listens on may be in the way.
pub fn check_free(path: &Path) -> io::Result<()> {
    if !(1..=LONGEST_PATH).contains(&path.as_os_str().len()) {
        return Err(io::Error::other(format!("a socket's path has 1 to {LONGEST_PATH} bytes")));
    }
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => return Err(io::Error::other("a file of that name exists")),
        Ok(_) => match connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => return Err(in_use()),
        },
        Err(_) => {}
    }
    Ok(access(folder(path), Access::WRITE_OK | Access::EXEC_OK)?)
}

/// Listens at `path`. The caller removes the file.
pub fn bind(path: &Path, purpose: Purpose) -> io::Result<UnixListener> {
    let _turn = take_turn(path);
    check_free(path)?;
    let _ = fs::remove_file(path);
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    if purpose == Purpose::Api {
        // The file takes its mode from the socket, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    }
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    rustix::net::listen(&socket, 1024)?;
    Ok(socket.into())
}

/// Calls `bind`, and has the socket at `path` removed when the process ends, unless it is to last.
pub fn create(
    path: &Path,
    purpose: Purpose,
    bind: impl FnOnce() -> io::Result<UnixListener>,
) -> io::Result<UnixListener> {
    match purpose {
        Purpose::LastingVsock => bind().inspect(|_| LASTING.lock().push(path.into())),
        _ => crate::process::create_temporary(path.into(), bind),
    }
}

/// Removes a socket that [`create`] has made and that is given up before the end, also one that was to last.
pub fn remove(path: &Path) {
    LASTING.lock().extract_if(.., |lasting| lasting == path).for_each(|path| _ = fs::remove_file(path));
    crate::process::remove_temporary(path);
}

/// Fails rather than wait for a listener whose queue is full.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    connect_as(None, path)
}

/// The same for a connection to the API that will carry what the user does not control, such as a file's content. Its own address
/// says so, and the broker then takes nothing in it for a request.
pub fn connect_for_any_bytes(path: &Path) -> io::Result<UnixStream> {
    connect_as(Some(&format!("{ANY_BYTES}{:032x}", fastrand::u128(..))), path)
}

pub(crate) fn carries_any_bytes(connection: &UnixStream) -> bool {
    connection
        .peer_addr()
        .map_or(true, |peer| peer.as_abstract_name().is_some_and(|name| name.starts_with(ANY_BYTES.as_bytes())))
}

fn connect_as(name: Option<&str>, path: &Path) -> io::Result<UnixStream> {
    let socket =
        socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    name.map(|name| rustix::net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)).transpose()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    let stream = UnixStream::from(socket);
    stream.set_nonblocking(false).map(|()| stream)
}

/// One short message, with a descriptor attached.
pub fn send_with(socket: impl AsFd, bytes: &[u8], descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let (descriptors, mut space) = ([descriptor], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut extras = SendAncillaryBuffer::new(&mut space);
    extras.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(retry_on_intr(|| sendmsg(&socket, &[io::IoSlice::new(bytes)], &mut extras, SendFlags::NOSIGNAL)).map(drop)?)
}
