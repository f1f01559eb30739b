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
use guest_mm::{AddressSpace, Damage, Paging};

use super::content::Content;
use crate::error::unusable;
use crate::{Error, SnapshotError};

/// An open memory file. If it has its lease, it has been checked.
pub(super) struct MemoryFile {
    path: PathBuf,
    file: Arc<File>,
    content: Content,
    lease: io::Result<Lease>,
}

impl MemoryFile {
    pub(super) fn new(file: File, path: &Path, content: Content) -> Result<Self, SnapshotError> {
        let file = Arc::new(file);
        let lease = Lease::take(&file);
        // Without a lease a pass would prove nothing, so it is left to the copy.
        let checked =
            if lease.is_ok() { content.check(&file) } else { content.manifest.spot_check(&file, &content.regions) };
        checked.map_err(content.explain(&file, path))?;
        Ok(Self { path: path.into(), file, content, lease })
    }

    /// The file to run from, and unless that is a private copy, its lease with the way out of it. A copy is raw, which a
    /// guest needs that `maps_it`.
    pub(super) fn secure(self, maps_it: bool) -> Result<(Arc<File>, Option<Leased>), SnapshotError> {
        let Self { path, file, content, mut lease } = self;
        if maps_it && content.manifest.frames.is_some() {
            lease = Err(io::Error::other("it is compressed, and the guest has no managed paging"));
        }
        let copy_plan = CopyPlan {
            room: PrivateCopy::beside(&path),
            file: file.clone(),
            content: content.clone(),
            path: path.clone(),
        };
        match lease {
            Ok(lease) => Ok((file, Some(Leased { lease, copy_plan }))),
            Err(reason) => {
                tracing::info!("the guest runs from a private copy of the memory file {path:?}, since {reason}");
                let copy = copy_plan.copy().map_err(content.explain(&file, &path))?;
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
    content: Content,
}

impl CopyPlan {
    fn copy(self) -> Result<Arc<File>, Damage> {
        self.room.fill(|copy| self.content.manifest.copy(&self.file, copy, &self.content.regions))
    }

    /// For a VM at rest, which must not run again after an error.
    pub(super) fn perform(mut self, space: &AddressSpace) -> Result<(), Error> {
        if space.paging() == Paging::SharedImage {
            self.room.keep_in_memory();
        }
        let path = self.path.clone();
        let flaw = |damage| format!("another process is changing it, and the guest cannot move to a copy: {damage}");
        let copy = self.copy().map_err(|damage| unusable("memory file", &path, flaw(damage)))?;
        Ok(space.replace_memory_file(copy)?)
    }
}
