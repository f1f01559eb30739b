//! What a snapshot knows of its disks, and whether an image is one of them.

use std::collections::BTreeMap;
use std::time::SystemTime;

use bellows_devices::block::Disk;

use super::{Digest, Image};
use crate::config::{DriveConfig, DriveOverride};
use crate::{Error, SnapshotError};

/// All that format 1 tells of a disk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traces {
    pub(crate) sectors: u64,
    pub(crate) serial: [u8; 20],
    pub(crate) saved_at: SystemTime,
    /// `None` once the load has named an image, which is then taken for a copy.
    pub(crate) modified: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum SavedDisk {
    Digest(Digest),
    Traces(Traces),
}

/// By the drive's id. A drive that has no entry takes any image.
#[derive(Clone, Debug, Default)]
pub(crate) struct SavedDisks(pub(crate) BTreeMap<String, SavedDisk>);

fn other_size(found: u64, saved: u64) -> String {
    format!("it has {found} bytes, and the disk at the save had {saved}")
}

impl Traces {
    /// A time says nothing of a copy, so it counts only for the very file that the guest had.
    fn flaw(&self, drive: &DriveConfig, image: &Image, disk: &Disk) -> Option<String> {
        if disk.sectors() != self.sectors {
            return Some(other_size(disk.sectors() * 512, self.sectors.saturating_mul(512)));
        }
        let about = image.file().metadata().ok().filter(|about| about.is_file() && !drive.is_read_only)?;
        // A new file may have got the old one's inode.
        let is_same_file = disk.serial() == self.serial && about.created().is_ok_and(|born| born <= self.saved_at);
        (is_same_file && about.modified().ok()? != self.modified?).then(|| "it has changed since the snapshot".into())
    }
}

impl SavedDisks {
    pub(crate) fn digests(&self) -> BTreeMap<String, Digest> {
        let digest = |(id, disk): (&String, &SavedDisk)| match disk {
            SavedDisk::Digest(digest) => Some((id.clone(), *digest)),
            SavedDisk::Traces(_) => None,
        };
        self.0.iter().filter_map(digest).collect()
    }

    /// For format 1: whether a writable drive's file, for which the load names no other, has another time than it had.
    pub(crate) fn has_another_time(&self, drive: &DriveConfig) -> bool {
        let Some(SavedDisk::Traces(Traces { modified: Some(then), .. })) = self.0.get(&drive.drive_id) else {
            return false;
        };
        !drive.is_read_only && drive.path_on_host.metadata().and_then(|it| it.modified()).is_ok_and(|now| now != *then)
    }

    /// Takes in what a load or a clone says of its images.
    pub(crate) fn redirect(&mut self, overrides: &[DriveOverride]) {
        for DriveOverride { drive_id, swapped, .. } in overrides {
            if *swapped {
                self.0.remove(drive_id);
            } else if let Some(SavedDisk::Traces(traces)) = self.0.get_mut(drive_id) {
                traces.modified = None;
            }
        }
    }

    fn check(&self, drive: &DriveConfig, image: &Image) -> Result<(), Error> {
        let (id, path) = (&drive.drive_id, &drive.path_on_host);
        let flaw = match self.0.get(id) {
            None => None,
            Some(SavedDisk::Traces(traces)) => traces.flaw(drive, image, &image.disk(drive)?),
            Some(SavedDisk::Digest(saved)) if image.bytes() != saved.bytes => {
                Some(other_size(image.bytes(), saved.bytes))
            }
            Some(SavedDisk::Digest(saved)) => {
                let unreadable = |cause| SnapshotError::File { action: "read the disk", path: path.clone(), cause };
                let found = image.first_digest().map_err(unreadable)?;
                (found != *saved).then(|| "it has changed since the snapshot, or is another disk".into())
            }
        };
        let Some(flaw) = flaw else { return Ok(()) };
        let flaw = format!(
            "{flaw}: give a copy from the moment of the save, or say that the drive {id} is swapped on purpose \
             (`swapped` in drive_overrides, or --swapped {id})"
        );
        Err(SnapshotError::Unusable { role: "disk", path: path.clone(), flaw }.into())
    }

    /// Opens and locks the images of `drives`, and refuses one that is not what the snapshot needs.
    pub(crate) fn open(&self, drives: &[DriveConfig]) -> Result<Vec<Image>, Error> {
        // Their threads read them side by side.
        let images = drives.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
        drives.iter().zip(&images).try_for_each(|(drive, image)| self.check(drive, image))?;
        Ok(images)
    }
}
