//! The sockets of a migration, and their TLS.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Error, Result, bail};
use bellows_confine::address::Address;
use bellows_confine::broker::{self, CREDENTIALS, Request};
use bellows_migration::{Credentials, Listener, Security};
use rustix::net::{SocketFlags, accept_with};

const LONGEST_PEM: u64 = 1 << 20;

/// An address that a client has named, with what secures it.
pub(crate) struct Way<'a> {
    pub(crate) address: &'a str,
    pub(crate) tls_path: Option<&'a Path>,
    pub(crate) insecure: bool,
}

fn read(folder: &Path) -> Result<Credentials> {
    let read = |name| {
        let (path, mut bytes) = (folder.join(name), Vec::new());
        let read = broker::open(Request::Image(path.clone().into()))
            .and_then(|it: File| it.take(LONGEST_PEM + 1).read_to_end(&mut bytes));
        match read.with_context(|| format!("cannot read {path:?} (`bellows credentials` makes such a folder)"))? as u64
        {
            0..=LONGEST_PEM => Ok(bytes),
            _ => bail!("{path:?} has more than 1 MiB, so it is no certificate or key"),
        }
    };
    let [authority, certificate, key] = CREDENTIALS.map(read);
    Ok(Credentials { authority: authority?, certificate: certificate?, key: key? })
}

impl Way<'_> {
    fn secure(&self, with: fn(&Credentials, &str) -> Result<Security>) -> Result<Security> {
        match (self.address.parse().map_err(Error::msg)?, self.tls_path, self.insecure) {
            (_, Some(_), true) => bail!("tls_path and insecure exclude each other: leave one out"),
            (Address::Unix(_), Some(_), _) => {
                bail!("a Unix socket is private to its owner, and takes no TLS: leave tls_path (--tls) out")
            }
            (Address::Tcp { .. }, None, false) => {
                bail!("TCP needs certificates: set tls_path to a folder that `bellows credentials` has made")
            }
            (Address::Tcp { host, .. }, Some(folder), _) => {
                with(&read(folder)?, &host).with_context(|| format!("cannot use {folder:?} for TLS"))
            }
            (_, None, _) => Ok(Security::Plain),
        }
    }

    /// For a source.
    pub(crate) fn out(&self) -> Result<(impl Fn() -> io::Result<OwnedFd> + Sync, Security)> {
        let address = self.address;
        let explain = move |error| {
            io::Error::other(format!("cannot reach {address} (is `bellows receive` waiting there?): {error}"))
        };
        Ok((
            move || broker::open(Request::Peer(address.into())).map_err(explain),
            self.secure(Credentials::for_dialling)?,
        ))
    }

    /// For a destination.
    pub(crate) fn open(&self) -> Result<(Door, Security)> {
        let (security, address) = (self.secure(|credentials, _| credentials.for_listening())?, self.address);
        let socket =
            broker::open(Request::Door(address.into())).with_context(|| format!("cannot listen at {address}"))?;
        Ok((Door::Listening(socket, address.parse().map_err(Error::msg)?), security))
    }
}

/// Where a destination's streams come from.
pub(crate) enum Door {
    Listening(OwnedFd, Address),
    /// Each message of a monitor on this host has one.
    Local(broker::Channel),
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Listening(socket, _) => socket.as_fd(),
            Self::Local(channel) => channel.as_fd(),
        }
    }
}

impl Listener for Door {
    fn accept(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Listening(socket, _) => Ok(accept_with(socket, SocketFlags::CLOEXEC)?),
            Self::Local(channel) => channel.receive::<()>()?.1.ok_or(rustix::io::Errno::MFILE.into()),
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if let Self::Listening(_, Address::Unix(path)) = self {
            broker::remove_temporary(path);
        }
    }
}
