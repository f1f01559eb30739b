//! A snapshot's memory file: opening it, and finding the state that it belongs to.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::broker::{self, Request};
use bellows_confine::content::Stamp;
use guest_mm::{ByteSize, Region};

use super::State;
use super::content::{Content, Kind};
use crate::config::SnapshotType;
use crate::error::{file_call, unusable};
use crate::{SnapshotError, vm};

/// Opens it, and keeps every diff from being merged into it while it is open.
pub(crate) fn open(path: &Path) -> Result<File, SnapshotError> {
    let busy = || unusable("memory file", path, "another process is writing it: wait for that");
    let file: File = match broker::open(Request::Memory(path.into())) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(busy()),
        opened => opened.map_err(file_call("read the memory file", path))?,
    };
    // A file system without locks is no reason to refuse.
    if matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) { Err(busy()) } else { Ok(file) }
}

/// What a compressed file starts with. It also has its stamp where a raw one does, by which an interrupted save is settled.
const COMPRESSED: [u8; 8] = *b"BELLLZ41";

pub(super) fn mark_compressed(file: &File, stamp: Stamp) -> io::Result<()> {
    file.write_all_at(&COMPRESSED, 0).and_then(|()| file.write_all_at(&stamp.0, SNAPSHOT_STAMP.0))
}

/// For whoever has no state file.
pub(crate) fn is_compressed(file: &File) -> bool {
    let mut start = [0; COMPRESSED.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == COMPRESSED
}

/// Finishes a save of these two files that was cut short, or removes what it has left.
pub(crate) fn settle(state: &Path, memory: &Path) -> Result<(), SnapshotError> {
    let stamp = State::leftover(state).map(|waiting| waiting.moment.stamp);
    broker::settle(state, memory, stamp).map_err(file_call("finish the interrupted save of", state))
}

impl State {
    /// The one that waits to replace that at `path`.
    fn leftover(path: &Path) -> Option<Self> {
        Self::decode(broker::open::<File>(Request::Leftover(path.into())).ok()?).ok()
    }

    /// The state at `path`, after [`settle`]. Where that fails, as it does for a reader who may not write there,
    /// whichever of the old and the new state `memory` is whole for.
    pub(crate) fn read_for(path: &Path, memory: &Path) -> Result<Self, SnapshotError> {
        let Err(unsettled) = settle(path, memory) else { return Self::read(path) };
        let mut states = Self::leftover(path).into_iter().chain(Self::read(path).ok());
        states.find(|state| state.check_memory(memory).is_ok()).ok_or(unsettled)
    }

    pub(super) fn regions(&self) -> Vec<Region> {
        vm::regions(&self.moment.config)
    }

    /// That of its memory file.
    pub(super) fn content(&self) -> Content {
        let kind = if self.snapshot_type == SnapshotType::Diff { Kind::Merged } else { Kind::Written };
        Content { kind, stamp: self.moment.stamp, manifest: self.manifest.clone(), regions: self.regions() }
    }

    /// Checks that every byte of the file at `path` is this snapshot's.
    pub(crate) fn check_memory(&self, path: &Path) -> Result<(), SnapshotError> {
        let (file, content) = (open(path)?, self.content());
        content.check(&file).map_err(content.explain(&file, path))
    }

    /// The same, and it reads a known file too.
    pub(crate) fn verify_memory(&self, path: &Path, progress: impl FnMut(ByteSize)) -> Result<(), SnapshotError> {
        let (file, content) = (open(path)?, self.content());
        content.verify(&file, progress).map_err(content.explain(&file, path))
    }
}
