//! What the broker still does once a guest runs, and may have taken the monitor over.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::Request;
use crate::config::VmConfig;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Rights {
    vsock: Option<OsString>,
    reads_disks: bool,
    writes_disks: bool,
}

impl Rights {
    /// Only the API can name another disk.
    pub(crate) fn of(config: &VmConfig, has_api: bool) -> Self {
        Self {
            vsock: config.vsock.as_ref().map(|vsock| vsock.uds_path.clone().into()),
            reads_disks: has_api && !config.drives.is_empty(),
            writes_disks: has_api && config.drives.iter().any(|drive| !drive.is_read_only),
        }
    }

    pub(super) fn allow(&self, request: &Request) -> bool {
        match request {
            Request::Disk { writable: true, .. } => self.writes_disks,
            Request::Disk { writable: false, .. } => self.reads_disks,
            Request::Connect { socket, .. } => self.vsock.as_ref() == Some(socket),
            Request::Image(_) | Request::Sink(_) | Request::Tap(_) | Request::Listen(..) => false,
        }
    }
}
