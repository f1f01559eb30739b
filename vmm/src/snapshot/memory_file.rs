//! Telling which snapshot a memory file belongs to, and merging a diff into one.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bellows_arch::layout::SNAPSHOT_STAMP;
use guest_mm::{ByteSize, Damage};

use serde::{Deserialize, Serialize};

use super::{SnapshotError, State, file_call, unusable};
use crate::broker::{self, Draft, Request};
use crate::config::SnapshotType;
use crate::vm;

/// A file is longer by so much while a diff is merged into it, so that no tool takes it for whole.
const MERGE_MARK: ByteSize = ByteSize::PAGE;

/// Random bytes in the guest's firmware area, which are new for each moment that is saved. So they reach
/// every copy of the memory file, and every merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Stamp(#[serde(with = "hex")] pub(crate) [u8; 16]);

impl Stamp {
    /// All zeros if the file has none.
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let mut stamp = Self::default();
        file.read_exact_at(&mut stamp.0, SNAPSHOT_STAMP.0).map(|()| stamp)
    }

    /// By which a working set knows its snapshot.
    pub(crate) fn tag(self) -> u128 {
        u128::from_le_bytes(self.0)
    }
}

/// Opens it, and keeps every diff from being merged into it while it is open.
pub(super) fn open(path: &Path) -> Result<File, SnapshotError> {
    let file: File = broker::open(Request::Image(path.into())).map_err(file_call("read the memory file", path))?;
    // A file system without locks is no reason to refuse.
    match file.try_lock_shared() {
        Err(TryLockError::WouldBlock) => {
            Err(unusable("memory file", path, "a diff is being merged into it: wait for that"))
        }
        _ => Ok(file),
    }
}

impl State {
    /// The state at `path`, or the one that belongs to `memory` and that a save has left beside it
    /// when it was killed between its renames.
    pub(crate) fn read_for(path: &Path, memory: &Path) -> Result<Self, SnapshotError> {
        let stamp = broker::open(Request::Image(memory.into())).and_then(|file| Stamp::of(&file)).ok();
        let fits = |state: &Self| Some(state.moment.stamp) == stamp;
        match Self::read(path) {
            Ok(state) if fits(&state) => Ok(state),
            other => Self::read(&Draft::leftover(path)).ok().filter(fits).map_or(other, Ok),
        }
    }
    /// Checks, with a few small reads, that `file` is this snapshot's memory file.
    pub(super) fn check_file(&self, file: &File, path: &Path) -> Result<(), SnapshotError> {
        let is_ours = || Stamp::of(file).is_ok_and(|stamp| stamp == self.moment.stamp);
        let flaw = match self.manifest.spot_check(file, &vm::regions(&self.moment.config)) {
            Err(Damage::Size { found, expected }) if found == expected.saturating_add(MERGE_MARK) => {
                "a diff was being merged into it, and that did not finish: use a copy from before".into()
            }
            Err(damage @ Damage::Size { .. }) => format!("it is truncated, or another snapshot's: {damage}"),
            Err(Damage::Unreadable(cause)) => return Err(file_call("read the memory file", path)(cause)),
            _ if !is_ours() && self.snapshot_type == SnapshotType::Diff => {
                "it belongs to another snapshot, or this diff has not been merged into it".into()
            }
            _ if !is_ours() => "it belongs to another snapshot".into(),
            Err(damage) if self.snapshot_type == SnapshotType::Diff => {
                format!("it is a diff alone, or half merged, or an earlier diff is missing: {damage}")
            }
            Err(damage) => format!("it is damaged: {damage}"),
            Ok(()) => return Ok(()),
        };
        Err(unusable("memory file", path, flaw))
    }

    /// The same for a file that is not open yet.
    pub(crate) fn check_memory(&self, path: &Path) -> Result<(), SnapshotError> {
        self.check_file(&open(path)?, path)
    }

    /// The same, and then reads all of its data.
    pub(crate) fn verify_memory(&self, path: &Path, progress: impl FnMut(ByteSize)) -> Result<(), SnapshotError> {
        let file = open(path)?;
        self.check_file(&file, path)?;
        let verified = self.manifest.verify(&file, &vm::regions(&self.moment.config), progress);
        verified.map_err(|damage| unusable("memory file", path, format!("it is damaged: {damage}")))
    }
}

/// Has `merge` write into `file`, which until that is on the disk is marked as unfinished.
pub(super) fn while_marked<T, E>(
    file: &File,
    size: ByteSize,
    failed: impl Fn(io::Error) -> E,
    merge: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    let resize = |size: ByteSize| file.set_len(size.bytes()).and_then(|()| file.sync_all()).map_err(&failed);
    resize(size.saturating_add(MERGE_MARK))?;
    let merged = merge()?;
    file.sync_all().map_err(&failed)?;
    resize(size).map(|()| merged)
}
