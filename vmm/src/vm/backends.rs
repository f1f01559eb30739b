//! The taps and the socket that a configuration names. They are taken when it names them, as under
//! Firecracker, so that a client can set them up before the guest starts.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_devices::net::Tap;

use crate::broker::{self, Request};
use crate::config::{ConfigError, VmConfig};
use crate::emulate;
use crate::socket::Purpose;

/// Removed when it is dropped, which the end of the process does not do.
struct Socket {
    path: PathBuf,
    listener: UnixListener,
}

impl Drop for Socket {
    fn drop(&mut self) {
        broker::remove_temporary(&self.path);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Backends {
    taps: HashMap<String, Arc<OwnedFd>>,
    vsock: Option<Arc<Socket>>,
    socket_lasts: bool,
}

fn open_tap(name: &str) -> Result<Arc<OwnedFd>, ConfigError> {
    broker::open(Request::Tap(name.into())).map(Arc::new).map_err(|cause| {
        let fix = match cause.raw_os_error() {
            Some(libc::EBUSY) => "stop the process that has it, or use another",
            Some(libc::EINVAL) => "name a tap that has a single queue",
            Some(libc::ENOENT | libc::ENODEV | libc::EACCES) => "check /dev/net/tun and its permissions",
            _ if emulate::has_moved() => "create it and run Bellows in one `bellows emulate -- sh -c ...`",
            _ => "create it with `ip tuntap add NAME mode tap user USER`",
        };
        ConfigError::Backend { what: format!("the tap {name:?}"), cause, fix }
    })
}

pub(crate) fn refuse_vsock(path: &Path, cause: io::Error) -> ConfigError {
    ConfigError::Backend {
        what: format!("{path:?} for vsock"),
        cause,
        fix: "choose another path (uds_path, or --vsock)",
    }
}

fn listen(path: &Path, lasts: bool) -> Result<Arc<Socket>, ConfigError> {
    let purpose = if lasts { Purpose::LastingVsock } else { Purpose::Vsock };
    let listener = broker::open(Request::Listen(path.into(), purpose)).map_err(|cause| refuse_vsock(path, cause))?;
    Ok(Arc::new(Socket { path: path.into(), listener }))
}

/// A file that is appended to, or a FIFO, which needs no reader yet. A write to it never waits.
pub(crate) fn open_sink(role: &str, path: &Path) -> Result<File, ConfigError> {
    let refuse =
        |cause| ConfigError::Backend { what: format!("the {role} {path:?}"), cause, fix: "choose another path" };
    broker::open(Request::Sink(path.into())).map_err(refuse)
}

impl Backends {
    pub(crate) fn with_lasting_socket() -> Self {
        Self { socket_lasts: true, ..Self::default() }
    }
    /// Those of `config`, of which these may have some already.
    pub(crate) fn adapted_to(&self, config: &VmConfig) -> Result<Self, ConfigError> {
        let tap = |name: &String| Ok((name.clone(), self.taps.get(name).cloned().map_or_else(|| open_tap(name), Ok)?));
        let socket = |path: &PathBuf| {
            self.vsock.clone().filter(|socket| socket.path == *path).map_or_else(|| listen(path, self.socket_lasts), Ok)
        };
        Ok(Self {
            taps: config
                .network_interfaces
                .iter()
                .map(|section| tap(&section.host_dev_name))
                .collect::<Result<_, ConfigError>>()?,
            vsock: config.vsock.as_ref().map(|section| socket(&section.uds_path)).transpose()?,
            socket_lasts: self.socket_lasts,
        })
    }

    pub(super) fn tap(&self, name: &str) -> io::Result<Tap> {
        self.taps[name].try_clone().map(Tap::from)
    }

    pub(super) fn vsock(&self) -> io::Result<UnixListener> {
        self.vsock.as_ref().expect("they were adapted to this configuration").listener.try_clone()
    }
}
