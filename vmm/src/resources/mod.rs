//! The one way in which a VM reaches what its configuration names: files, taps and sockets.

mod boot;
mod brokered;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

pub(crate) use brokered::{INSTALL_PASST, refuse_vsock};

use crate::Error;
use crate::config::{ConfigError, DriveConfig, PmemConfig, PublishedPort};
use crate::disk::{Image, PmemImage, SavedDisks};

/// This host's, through the process's broker if it has one.
pub(crate) const HOST: &dyn Resources = &brokered::Brokered;

/// What lies behind a network interface.
#[derive(Clone)]
pub(crate) struct Link {
    /// Those of a tap, or passt's socket.
    pub(crate) queues: Vec<Arc<OwnedFd>>,
    /// Keeps other monitors off a tap that has several queues, which the kernel does not.
    pub(crate) claim: Option<Arc<OwnedFd>>,
}

impl From<OwnedFd> for Link {
    fn from(only: OwnedFd) -> Self {
        Self { queues: vec![only.into()], claim: None }
    }
}

/// Each refusal names the thing, and what may help.
pub(crate) trait Resources: Send + Sync {
    /// A regular file to read, such as the `role` "kernel".
    fn image(&self, role: &'static str, path: &Path) -> Result<File, ConfigError>;

    /// The drives' images, locked, and checked against what a snapshot needs of them.
    fn disks(&self, drives: &[DriveConfig], saved: &SavedDisks) -> Result<Vec<Image>, Error>;

    /// A pmem device's, locked.
    fn pmem(&self, section: &PmemConfig) -> Result<PmemImage, Error>;

    /// The image of a drive that has been patched, in the place of `earlier`.
    fn replace_disk(&self, earlier: &Image, drive: &DriveConfig) -> Result<Image, Error>;

    /// A file that is appended to, or a FIFO, which needs no reader yet. A write to it never waits.
    fn sink(&self, role: &str, path: &Path) -> Result<File, ConfigError>;

    /// The tap `name`, of which this process may have `some` already, with at most so many `queues`.
    fn tap(&self, name: &str, some: Option<Link>, queues: usize) -> Result<Link, ConfigError>;

    /// The connection to a vhost-user back end.
    fn back_end(&self, socket: &str) -> Result<UnixStream, ConfigError>;

    /// Says which image a drive of the running VM has from now on, if any. Later saves, forks and rollbacks may use that.
    fn note_drive(&self, id: &str, drive: Option<&DriveConfig>);

    /// The socket of a new passt.
    fn passt(&self, published: &[PublishedPort]) -> Result<OwnedFd, ConfigError>;

    /// vsock's socket. One that `lasts` outlives the process.
    fn listen(&self, path: &Path, lasts: bool) -> Result<UnixListener, ConfigError>;

    /// The host's program for a port, beside that socket.
    fn connect(&self, socket: &Path, port: u32) -> io::Result<UnixStream>;

    /// A new file for evicted pages: at `path`, `beside` it with no name, or else on some disk.
    fn cold_store(&self, path: Option<&Path>, beside: bool) -> Result<File, ConfigError>;

    /// Removes a socket or a cold store that was made here, and no other file.
    fn remove(&self, path: &Path);
}
