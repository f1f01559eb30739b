//! The disks that a snapshot holds, and the private layers that a restore gets over them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bellows_confine::broker::Copies;

use super::State;
use super::disk_copies::check_ids;
use crate::config::{DriveCopy, DriveOverride};
use crate::disk::HeldDisk;
use crate::error::file_call;
use crate::{Error, SnapshotError};

impl State {
    /// By the drive's id, for the state file at `path`.
    pub(crate) fn disk_paths(&self, path: &Path) -> BTreeMap<String, PathBuf> {
        self.disk_folders.iter().map(|(id, name)| (id.clone(), path.with_file_name(name))).collect()
    }

    /// It has yet to be checked.
    pub(crate) fn open_disk(&self, id: &str, folder: &Path) -> Result<HeldDisk, SnapshotError> {
        HeldDisk::open(folder, self.moment.disks.digests()[id])
    }
}

/// The disks that a restore is about to make, each with what it has been checked to hold.
#[derive(Default)]
pub(super) struct NewDisks(Vec<(HeldDisk, PathBuf)>);

impl NewDisks {
    /// Points the drives of `state`, which lies at `path`, at these `copies`.
    pub(super) fn plan(state: &mut State, path: &Path, copies: &[DriveCopy]) -> Result<Self, Error> {
        let folders = state.disk_paths(path);
        check_ids(copies, |id| folders.contains_key(id), "the snapshot")?;
        let open = |copy: &DriveCopy| {
            let disk = state.open_disk(&copy.drive_id, &folders[&copy.drive_id])?;
            disk.check().map(|()| (disk, copy.path_on_host.clone()))
        };
        let disks = copies.iter().map(open).collect::<Result<_, _>>()?;
        // They need no second check.
        let unchecked =
            |it: &DriveCopy| DriveOverride { swapped: true, ..DriveOverride::new(&it.drive_id, &it.path_on_host) };
        let overrides = Vec::from_iter(copies.iter().map(unchecked));
        state.moment.config.redirect(&[], None, &overrides)?;
        state.moment.disks.redirect(&overrides);
        Ok(Self(disks))
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.0.iter().any(|(_, planned)| planned == path)
    }

    /// They go again unless they are kept.
    pub(super) fn make(&self) -> Result<Copies, SnapshotError> {
        let mut made = Copies::default();
        for (disk, path) in &self.0 {
            made.add(path).and_then(|folder| disk.copy_to(&folder)).map_err(file_call("create the disk", path))?;
        }
        Ok(made)
    }
}
