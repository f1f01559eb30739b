//! The API's socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use bellows_confine::broker::Fixtures;
use bellows_confine::socket::{self, Purpose};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("another process listens at {0:?}: stop it, or choose another path with --api-sock")]
    InUse(PathBuf),
    #[error("cannot create the API socket {0:?}: {1}; choose another path with --api-sock")]
    Other(PathBuf, io::Error),
}

impl Refusal {
    /// Without the advice, which is about a flag.
    pub(crate) fn cause(self) -> io::Error {
        match self {
            Self::InUse(_) => socket::in_use(),
            Self::Other(_, cause) => cause,
        }
    }
}

fn refuse(path: &Path, cause: io::Error) -> Refusal {
    if cause.kind() == io::ErrorKind::AddrInUse {
        Refusal::InUse(path.into())
    } else {
        Refusal::Other(path.into(), cause)
    }
}

/// It is removed when the process ends. Clients wait until it is served.
pub(crate) struct Listener(pub(super) UnixListener);

impl Listener {
    pub(crate) fn new(path: &Path) -> Result<Self, Refusal> {
        bellows_confine::relay::listen(path, Purpose::Api).map(Self).map_err(|cause| refuse(path, cause))
    }

    pub(crate) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Has the broker hear the clients of `all`, and no others.
    pub(crate) fn fixtures<'l>(all: impl IntoIterator<Item = &'l Self>) -> io::Result<Fixtures> {
        let address = |it: &Self| Ok(it.0.local_addr()?.as_pathname().ok_or(io::ErrorKind::InvalidInput)?.into());
        Ok(Fixtures { api: all.into_iter().map(address).collect::<io::Result<_>>()?, ..Fixtures::default() })
    }

    /// Checks that there could be one at `path`.
    pub(crate) fn check_free(path: &Path) -> Result<(), Refusal> {
        socket::check_free(path).map_err(|cause| refuse(path, cause))
    }
}

/// One that another process has made, and will remove.
impl From<OwnedFd> for Listener {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
