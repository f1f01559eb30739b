//! The taps and the sockets that a configuration names. They are taken when it names them, as under
//! Firecracker, so that a client can set them up before the guest starts.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use bellows_confine::poll::is_ready;
use rustix::event::PollFlags;

use crate::config::{ConfigError, NetworkConfig, PublishedPort, VmConfig};
use crate::resources::{Link, Resources};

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
    /// By `host_dev_name`.
    pub(crate) links: HashMap<String, Link>,
    /// By their sockets, until their devices have them.
    pub(super) back_ends: HashMap<String, Arc<UnixStream>>,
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
        links: HashMap<String, Link>,
        published: Vec<PublishedPort>,
        vsock: Option<(PathBuf, OwnedFd)>,
        resources: &'static dyn Resources,
    ) -> Self {
        let vsock = vsock.map(|(path, socket)| Arc::new(Socket { path, listener: socket.into(), resources }));
        Self { links, published, vsock, ..Self::default() }
    }

    pub(crate) fn vsock_descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.vsock.as_ref().map(|socket| socket.listener.as_fd())
    }

    /// That of an interface with so many `lanes`, which these may have already.
    pub(super) fn link_for(
        &self,
        section: &NetworkConfig,
        lanes: usize,
        resources: &dyn Resources,
    ) -> Result<Link, ConfigError> {
        let (name, published) = (&section.host_dev_name, &section.publish);
        match self.links.get(name).cloned() {
            some if !section.is_on_passt() => resources.tap(name, some, lanes),
            Some(open) if *published == self.published && !has_ended(&open.queues[0]) => Ok(open),
            _ => resources.passt(published).map(Link::from),
        }
    }

    /// Those of `config`, of which these may have some already.
    pub(crate) fn adapted_to(&self, config: &VmConfig, resources: &'static dyn Resources) -> Result<Self, ConfigError> {
        let link = |it: &NetworkConfig| Ok((it.host_dev_name.clone(), self.link_for(it, config.lanes(), resources)?));
        let back_end = |socket: &String| {
            let open = self.back_ends.get(socket).filter(|open| !has_ended(open)).cloned();
            Ok((socket.clone(), open.map_or_else(|| resources.back_end(socket).map(Arc::new), Ok)?))
        };
        let socket = |path: &PathBuf| match self.vsock.clone().filter(|socket| socket.path == *path) {
            Some(open) => Ok(open),
            None => resources
                .listen(path, self.socket_lasts)
                .map(|listener| Arc::new(Socket { path: path.clone(), listener, resources })),
        };
        Ok(Self {
            links: config.network_interfaces.iter().map(link).collect::<Result<_, ConfigError>>()?,
            back_ends: config.vhost_sockets().map(back_end).collect::<Result<_, ConfigError>>()?,
            vsock: config.vsock.as_ref().map(|section| socket(&section.uds_path)).transpose()?,
            published: config.published_ports(),
            socket_lasts: self.socket_lasts,
        })
    }

    pub(super) fn vsock(&self) -> io::Result<Option<UnixListener>> {
        self.vsock.as_ref().map(|socket| socket.listener.try_clone()).transpose()
    }
}

/// Whether the program at its other end has.
fn has_ended(socket: &impl AsFd) -> bool {
    is_ready(socket, PollFlags::empty())
}
