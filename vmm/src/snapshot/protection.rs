//! Keeps a change of a memory file from the guest that runs from it (I12).
//!
//! The guest uses the file itself under a lease, and moves to a private copy when a writer comes. Where the file
//! cannot be leased, it gets the copy at once.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_confine::broker::PrivateCopy;
use bellows_confine::files::Lease;
use guest_mm::{AddressSpace, Damage, Manifest, Region};

use super::{State, memory_file};
use crate::error::unusable;
use crate::{Error, SnapshotError};

/// An open memory file. If it has its lease, it has been checked.
pub(super) struct MemoryFile {
    path: PathBuf,
    file: Arc<File>,
    lease: io::Result<Lease>,
}

impl MemoryFile {
    pub(super) fn open(path: &Path, state: &State) -> Result<Self, SnapshotError> {
        let file = Arc::new(memory_file::open(path)?);
        let lease = Lease::take(&file);
        // Without a lease a pass would prove nothing, so it is left to the copy.
        let checked =
            if lease.is_ok() { state.check_file(&file) } else { state.manifest.spot_check(&file, &state.regions()) };
        checked.map_err(state.explain(&file, path))?;
        Ok(Self { path: path.into(), file, lease })
    }

    /// The file to run from, and unless that is a private copy, its lease with the way out of it. A copy is raw, which a
    /// guest needs that `maps_it`.
    pub(super) fn secure(self, state: &State, maps_it: bool) -> Result<(Arc<File>, Option<Leased>), SnapshotError> {
        let Self { path, file, mut lease } = self;
        if maps_it && state.manifest.frames.is_some() {
            lease = Err(io::Error::other("it is compressed, and the guest has no managed paging"));
        }
        let copy_plan = CopyPlan {
            room: PrivateCopy::beside(&path),
            file: file.clone(),
            manifest: state.manifest.clone(),
            regions: state.regions(),
            path: path.clone(),
        };
        match lease {
            Ok(lease) => Ok((file, Some(Leased { lease, copy_plan }))),
            Err(reason) => {
                tracing::info!("the guest runs from a private copy of the memory file {path:?}, since {reason}");
                let copy = copy_plan.copy().map_err(state.explain(&file, &path))?;
                // A broker that was forked meanwhile has the descriptor too.
                let _ = file.unlock();
                Ok((copy, None))
            }
        }
    }
}

pub(super) struct Leased {
    pub(super) lease: Lease,
    pub(super) copy_plan: CopyPlan,
}

/// All that it takes to move a guest to a private copy, which a confined monitor could not open later.
pub(super) struct CopyPlan {
    pub(super) path: PathBuf,
    file: Arc<File>,
    room: PrivateCopy,
    manifest: Arc<Manifest>,
    regions: Vec<Region>,
}

impl CopyPlan {
    fn copy(self) -> Result<Arc<File>, Damage> {
        self.room.fill(|copy| self.manifest.copy(&self.file, copy, &self.regions))
    }

    /// For a VM at rest, which must not run again after an error.
    pub(super) fn perform(self, space: &AddressSpace) -> Result<(), Error> {
        let path = self.path.clone();
        let flaw = |damage| format!("another process is changing it, and the guest cannot move to a copy: {damage}");
        let copy = self.copy().map_err(|damage| unusable("memory file", &path, flaw(damage)))?;
        Ok(space.replace_memory_file(copy)?)
    }
}
