//! The taps and the socket that a configuration names. They are taken when it names them, as under
//! Firecracker, so that a client can set them up before the guest starts.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use bellows_devices::net::Tap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::config::{ConfigError, NetworkConfig, PublishedPort, VmConfig};
use crate::resources::Resources;

/// Removed when it is dropped, which the end of the process does not do.
struct Socket {
    path: PathBuf,
    listener: UnixListener,
    resources: &'static dyn Resources,
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.resources.remove(&self.path);
    }
}

#[derive(Clone, Default)]
pub(crate) struct Backends {
    taps: HashMap<String, Arc<OwnedFd>>,
    /// By the passt among them.
    published: Vec<PublishedPort>,
    vsock: Option<Arc<Socket>>,
    socket_lasts: bool,
}

impl Backends {
    pub(crate) fn with_lasting_socket() -> Self {
        Self { socket_lasts: true, ..Self::default() }
    }

    /// Those of a VM that another process had, which also removes the socket.
    pub(crate) fn inherited(
        taps: Vec<(String, OwnedFd)>,
        published: Vec<PublishedPort>,
        vsock: Option<(PathBuf, OwnedFd)>,
        resources: &'static dyn Resources,
    ) -> Self {
        let vsock = vsock.map(|(path, socket)| Arc::new(Socket { path, listener: socket.into(), resources }));
        let taps = taps.into_iter().map(|(name, tap)| (name, tap.into())).collect();
        Self { taps, published, vsock, socket_lasts: false }
    }

    /// Of these `taps`, and then of the socket.
    pub(crate) fn descriptors(&self, taps: &[String]) -> impl Iterator<Item = BorrowedFd<'_>> {
        taps.iter().map(|name| self.taps[name].as_fd()).chain(self.vsock.iter().map(|socket| socket.listener.as_fd()))
    }

    /// Those of `config`, of which these may have some already.
    pub(crate) fn adapted_to(&self, config: &VmConfig, resources: &'static dyn Resources) -> Result<Self, ConfigError> {
        let published = config.published_ports();
        let tap = |section: &NetworkConfig| {
            let name = &section.host_dev_name;
            let tap = match self
                .taps
                .get(name)
                .filter(|open| !section.is_on_passt() || published == self.published && !has_ended(open))
            {
                Some(open) => open.clone(),
                None if section.is_on_passt() => resources.passt(&published)?.into(),
                None => resources.tap(name)?.into(),
            };
            Ok((name.clone(), tap))
        };
        let socket = |path: &PathBuf| match self.vsock.clone().filter(|socket| socket.path == *path) {
            Some(open) => Ok(open),
            None => resources
                .listen(path, self.socket_lasts)
                .map(|listener| Arc::new(Socket { path: path.clone(), listener, resources })),
        };
        Ok(Self {
            taps: config.network_interfaces.iter().map(tap).collect::<Result<_, ConfigError>>()?,
            vsock: config.vsock.as_ref().map(|section| socket(&section.uds_path)).transpose()?,
            published,
            socket_lasts: self.socket_lasts,
        })
    }

    pub(super) fn tap(&self, name: &str) -> io::Result<Tap> {
        self.taps[name].try_clone().map(Tap::from)
    }

    pub(super) fn vsock(&self) -> io::Result<Option<UnixListener>> {
        self.vsock.as_ref().map(|socket| socket.listener.try_clone()).transpose()
    }
}

/// Whether the passt at its other end has.
fn has_ended(socket: &impl AsFd) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}
