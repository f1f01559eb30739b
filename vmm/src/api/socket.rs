//! Creates a socket that only its owner can use.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow, bail};
use rustix::fs::{Access, Mode, access, fchmod};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

pub(crate) const LONGEST_PATH: usize = 107;

#[derive(Debug, thiserror::Error)]
#[error("another process listens at {0:?}: stop it, or choose another path with --api-sock")]
pub(crate) struct InUse(pub(crate) PathBuf);

fn refuse(path: &Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("cannot create the API socket {path:?}: {cause}; choose another path with --api-sock")
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Checks that a socket could be made at `path`. One that nobody listens on may be in the way.
pub(crate) fn check_free(path: &Path) -> Result<()> {
    if path.as_os_str().len() > LONGEST_PATH {
        bail!(refuse(path, format_args!("a socket's path has at most {LONGEST_PATH} bytes")));
    }
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => bail!(refuse(path, "a file of that name exists")),
        Ok(_) => match UnixStream::connect(path) {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {}
            Err(error) => bail!(refuse(path, error)),
            Ok(_) => bail!(InUse(path.into())),
        },
        Err(_) => {}
    }
    access(folder(path), Access::WRITE_OK | Access::EXEC_OK).map_err(|errno| refuse(path, errno))
}

/// Listens at `path`. The caller removes the file.
pub(crate) fn bind(path: &Path) -> Result<UnixListener> {
    // Processes that want the same path take turns, or one could remove the other's new socket.
    let _turn = fs::File::open(folder(path)).inspect(|folder| _ = folder.lock());
    check_free(path)?;
    let _ = fs::remove_file(path);
    let listen = || {
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // The file takes its mode from the socket, so it is never open to others.
        fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&socket, 128).map(|()| socket.into())
    };
    listen().map_err(|errno| refuse(path, errno))
}
