//! Saving, restoring and forking a VM. `docs/snapshots.md` has the formats.

mod admission;
mod fork;
mod fork_disks;
mod format;
mod handler;
mod load;
mod memory_file;
mod protection;
mod save;
mod state;
mod target;

use std::io;
use std::path::{Path, PathBuf};

pub(crate) use fork::{Fork, Parent};
#[cfg(feature = "fuzzing")]
pub(crate) use format::seal;
pub(crate) use format::{VERSION, is_state_file};
pub(crate) use handler::{ASKS_FOR_FILE, HERE_IS_FILE, Handler};
pub(crate) use load::Load;
pub(crate) use memory_file::{ContentId, Stamp, open as open_memory_file, settle};
pub(crate) use protection::{Escape, changed_under_guest};
pub(crate) use state::State;

/// Why a snapshot cannot be written or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// The host refuses.
    #[error("cannot {action} {path:?}: {cause}")]
    File {
        /// What was tried, and on what.
        action: &'static str,
        /// Its name.
        path: PathBuf,
        /// The host's reason.
        cause: io::Error,
    },
    /// A file is not what it must be.
    #[error("cannot use the {role} {path:?}: {flaw}")]
    Unusable {
        /// What the file is for.
        role: &'static str,
        /// Its name.
        path: PathBuf,
        /// What is wrong, and what may help.
        flaw: String,
    },
    /// The request cannot be met.
    #[error("{0}")]
    Refused(String),
}

fn file_call(action: &'static str, path: &Path) -> impl Fn(io::Error) -> SnapshotError + Copy {
    move |cause| SnapshotError::File { action, path: path.into(), cause }
}

fn unusable(role: &'static str, path: &Path, flaw: impl ToString) -> SnapshotError {
    SnapshotError::Unusable { role, path: path.into(), flaw: flaw.to_string() }
}
