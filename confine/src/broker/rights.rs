//! What the broker still does once a guest runs, and may have taken the monitor over.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Request, drafts};

/// Who can name paths to the monitor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Reach {
    Nobody,
    /// Bellows' own commands, through the runtime folder. The paths that they name follow rules.
    Commands,
    /// The parent of a clone that is being built, where that has `Commands`. The disks and the socket are its own.
    Parent,
    /// Any client of the API.
    Clients,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Rights {
    pub reach: Reach,
    pub vsock: Option<OsString>,
    /// Each with whether it is writable.
    pub disks: Vec<(OsString, bool)>,
    pub has_taps: bool,
    pub cold_path: Option<OsString>,
}

/// What `bellows fork` calls the counterpart of `path` for the clone `id`.
pub fn derived_name(path: &Path, id: &str) -> PathBuf {
    path.with_added_extension(id)
}

fn is_derived(path: &OsStr, from: &OsStr) -> bool {
    let suffix = path.as_encoded_bytes().strip_prefix(from.as_encoded_bytes());
    suffix.is_some_and(|suffix| suffix.starts_with(b".") && !suffix.contains(&b'/'))
}

fn is_in_runtime_folder(path: &Path) -> bool {
    crate::folders::runtime().is_ok_and(|folder| path.parent() == Some(&folder))
}

impl Rights {
    /// Those that a clone has from its start. `None` if it is as free as a new monitor.
    pub(super) fn of_clones(&self) -> Option<Self> {
        (self.reach != Reach::Clients).then(|| Self { reach: Reach::Parent, ..self.clone() })
    }

    /// Whether `next` may take their place. A clone's do so once, before its guest runs.
    pub(super) fn yield_to(&self, next: &Self) -> bool {
        (self.reach, next.reach) == (Reach::Parent, Reach::Commands)
    }

    pub(super) fn allow_settling(&self) -> bool {
        self.reach == Reach::Clients
    }

    pub(super) fn allow(&self, request: &Request) -> bool {
        match (request, self.reach) {
            (Request::Record { .. }, _) => true,
            // One with a name is made before the guest runs.
            (Request::ColdStore { path, beside }, _) => *path == self.cold_path && (*beside || path.is_none()),
            (Request::Disk { path, writable } | Request::DiskLock { path, writable }, Reach::Parent) => self
                .disks
                .iter()
                .any(|(own, is_writable)| if *is_writable { is_derived(path, own) } else { path == own && !writable }),
            (Request::DiskWatch(path), _) => self.allow(&Request::Disk { path: path.clone(), writable: true }),
            (Request::Listen(socket, _), Reach::Parent) => {
                self.vsock.as_ref().is_some_and(|own| is_derived(socket, own))
            }
            (Request::Tap(_), Reach::Parent) => self.has_taps,
            (_, Reach::Parent) => false,
            (Request::Connect { socket, .. }, _) => self.vsock.as_ref() == Some(socket),
            (Request::Disk { .. } | Request::Memory(_) | Request::Draft { .. } | Request::Clone(_), Reach::Clients) => {
                true
            }
            (Request::FreeMemory, Reach::Clients | Reach::Commands) => true,
            (Request::DiskLock { .. } | Request::DiskCopy { .. }, Reach::Clients) => true,
            (Request::DiskCopy { path, .. }, Reach::Commands) => {
                self.disks.iter().any(|(own, is_writable)| *is_writable && is_derived(path, own))
            }
            (Request::Draft { path, memory, .. }, Reach::Commands) => {
                drafts::is_invited(path) && memory.as_ref().is_none_or(|memory| drafts::is_invited(&memory.state))
            }
            (Request::Clone(clone), Reach::Commands) => {
                clone.log_path.is_none()
                    && clone.console_sock.iter().chain([&clone.api_sock]).all(|path| is_in_runtime_folder(path))
            }
            _ => false,
        }
    }
}
