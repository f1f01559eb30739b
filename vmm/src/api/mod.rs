//! Firecracker's API, and Bellows' own routes beside it, on a Unix socket.

mod client;
mod http;
mod monitor;
mod routes;
mod socket;

use std::os::unix::net::UnixListener;
use std::path::Path;

pub(crate) use client::Client;
pub(crate) use http::serve;
pub(crate) use monitor::Monitor;
pub(crate) use socket::{InUse, LONGEST_PATH, bind, check_free};

/// An API socket, which is removed when the process ends. Clients wait until it is served.
pub(crate) struct Listener(UnixListener);

impl Listener {
    pub(crate) fn new(path: &Path) -> anyhow::Result<Self> {
        crate::emulate::listen(path).map(Self)
    }
}
