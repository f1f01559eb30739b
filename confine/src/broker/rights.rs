//! What the broker still does once a guest runs, and may have taken the monitor over.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use bellows_layers::Operation;
use serde::{Deserialize, Serialize};

use super::{Action, Request, copies, drafts};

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
    pub has_passt: bool,
    pub cold_path: Option<OsString>,
}

/// A name that has grown to this over the generations grows no further.
const LONG_NAME: usize = 96;

/// What `bellows fork` calls the counterpart of `path` for the clone `id`.
pub fn derived_name(path: &Path, id: &str) -> PathBuf {
    let is_long = path.file_name().is_some_and(|name| name.len() >= LONG_NAME);
    if is_long { path.with_extension(id) } else { path.with_added_extension(id) }
}

fn is_derived(path: &OsStr, from: &OsStr) -> bool {
    let id = Path::new(path).extension().and_then(OsStr::to_str);
    path != from && id.is_some_and(|id| derived_name(from.as_ref(), id).as_os_str() == path)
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

    /// Whether a save may make `path`.
    pub(super) fn allow_beside_a_state(&self, path: &OsStr) -> bool {
        let is_invited = || drafts::is_invited(Path::new(path).with_file_name("state").as_ref());
        self.reach == Reach::Clients || self.reach == Reach::Commands && is_invited()
    }

    fn derives_from_a_disk(&self, path: &OsStr) -> bool {
        self.disks.iter().any(|(own, _)| is_derived(path, own))
    }

    pub(super) fn allow_action(&self, action: &Action) -> bool {
        match (action, self.reach) {
            (_, Reach::Clients) => true,
            (Action::MakeDisk(path), Reach::Commands) => {
                self.derives_from_a_disk(path) || self.allow_beside_a_state(path)
            }
            (Action::RemoveDiskAtTheEnd(path), Reach::Parent) => self.derives_from_a_disk(path),
            (
                Action::MakeDisk(_) | Action::Borrow(_) | Action::RemoveDiskAtTheEnd(_) | Action::ReplaceDisk { .. },
                _,
            ) => false,
            _ => true,
        }
    }

    pub(super) fn allow_in_folder(&self, folder: &OsStr, operation: &Operation) -> bool {
        let own = self.disks.iter().find(|(own, _)| own == folder).map(|(_, is_writable)| *is_writable);
        let may_change = match self.reach {
            Reach::Clients => return true,
            Reach::Parent => self.derives_from_a_disk(folder),
            _ => own == Some(true) || copies::is_undecided(folder.as_ref()),
        };
        match operation {
            // A clone's later layers have names that its parent cannot know.
            Operation::Open(name) if name.is_sealed() && copies::is_lender(folder.as_ref()) => true,
            Operation::Open(_) => may_change || own.is_some_and(|is_writable| !is_writable),
            Operation::Link { from, name } => may_change && self.allow_in_folder(from, &Operation::Open(*name)),
            _ => may_change,
        }
    }

    pub(super) fn allow(&self, request: &Request) -> bool {
        match (request, self.reach) {
            (Request::Record { .. }, _) => true,
            // One with a name is made before the guest runs.
            (Request::ColdStore { path, beside }, _) => *path == self.cold_path && (*beside || path.is_none()),
            (Request::Disk { path, writable } | Request::DiskLock { path, writable }, Reach::Parent) => {
                self.disks.iter().any(|(own, is_writable)| match is_derived(path, own) {
                    true => *is_writable || !writable,
                    false => path == own && !is_writable && !writable,
                })
            }
            (Request::DiskWatch(path), _) => self.allow(&Request::Disk { path: path.clone(), writable: true }),
            (Request::Listen(socket, _), Reach::Parent) => {
                self.vsock.as_ref().is_some_and(|own| is_derived(socket, own))
            }
            (Request::Tap(_), Reach::Parent) => self.has_taps,
            (Request::Passt(published), Reach::Parent) => self.has_passt && published.is_empty(),
            (_, Reach::Parent) => false,
            (Request::Connect { socket, .. }, _) => self.vsock.as_ref() == Some(socket),
            (Request::Disk { .. } | Request::Memory(_) | Request::Draft { .. } | Request::Clone(_), Reach::Clients) => {
                true
            }
            (Request::FreeMemory, Reach::Clients | Reach::Commands) => true,
            (Request::DiskLock { .. } | Request::Successor(_), Reach::Clients) => true,
            (Request::Successor(successor), Reach::Commands) => successor.is_invited(),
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
