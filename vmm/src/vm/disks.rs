//! A running VM's disks: patching one, and what a save needs of them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bellows_confine::files::FileId;
use bellows_devices::block::Disk;
use parking_lot::Mutex;

use super::Vm;
use super::io::unknown;
use crate::config::{CacheType, ConfigError, DriveConfig, DriveUpdate, RateLimiter};
use crate::disk::{Image, SavedDisk, SavedDisks};
use crate::{Error, SnapshotError};

pub(super) struct Images {
    /// By the drive's id. Locked after the configuration, and only for a moment.
    open: Mutex<BTreeMap<String, Arc<Image>>>,
    /// How many of the guest's flushes each drive had failed at the latest freeze.
    failed_flushes: Mutex<Vec<u64>>,
}

impl Images {
    /// Also returns what the devices of `drives` are built on.
    pub(super) fn new(drives: &[DriveConfig], images: Vec<Arc<Image>>) -> Result<(Self, Vec<Disk>), Error> {
        let disks = drives.iter().zip(&images).map(|(drive, image)| image.disk(drive)).collect::<Result<_, _>>()?;
        let open = Mutex::new(drives.iter().map(|drive| drive.drive_id.clone()).zip(images).collect());
        Ok((Self { open, failed_flushes: Mutex::default() }, disks))
    }
}

impl Vm {
    /// Gives a disk another image, or other limits. The guest should not be using an image that is
    /// replaced by a different one.
    pub fn update_drive(&self, update: &DriveUpdate) -> Result<(), Error> {
        let (id, disks) = (&update.drive_id, &self.devices.disks);
        let block = disks.get(id).ok_or_else(|| unknown("drive", id, disks.keys()))?;
        if update.path_on_host.is_none() && update.rate_limiter.is_none() {
            return Err(ConfigError::Value(
                "the body names nothing to change: set path_on_host or rate_limiter".into(),
            )
            .into());
        }
        let mut drive = self.drive(id);
        let mut next = None;
        if let Some(path) = &update.path_on_host {
            drive.path_on_host = path.clone();
            let image = self.resources.replace_disk(&self.images()[id], &drive)?;
            next = Some((image.disk(&drive)?, image));
        }

        let mut config = self.config.lock();
        let section = config.drives.iter_mut().find(|it| it.drive_id == *id).expect("the device has its section");
        let earlier = next.map(|(disk, image)| {
            section.path_on_host = drive.path_on_host;
            self.images.open.lock().insert(id.clone(), image);
            block.replace(disk)
        });
        RateLimiter::patch(&mut section.rate_limiter, update.rate_limiter);
        block.limit(RateLimiter::limits(update.rate_limiter));
        drop(config);
        // The guest's next flush no longer reaches it, and fails if this does.
        let earlier = earlier.filter(|_| drive.cache_type == CacheType::Writeback);
        if let Some(Err(error)) = earlier.map(|disk| block.flush_image(&disk)) {
            tracing::warn!("disk {id}: cannot flush the image that was replaced: {error}");
        }
        Ok(())
    }

    fn drive(&self, id: &str) -> DriveConfig {
        let config = self.config.lock();
        config.drives.iter().find(|drive| drive.drive_id == id).expect("the device has its section").clone()
    }

    /// By the drive's id.
    pub(crate) fn images(&self) -> BTreeMap<String, Arc<Image>> {
        self.images.open.lock().clone()
    }

    /// Each disk's image, by the drive's id.
    pub(crate) fn disk_files(&self) -> BTreeMap<&str, FileId> {
        self.devices.disks.iter().filter_map(|(id, disk)| Some((&**id, FileId::from(&disk.metadata().ok()?)))).collect()
    }

    /// An image that has been removed or replaced ends with the VM, and no snapshot would load without it.
    pub(crate) fn check_disks_have_names(&self) -> Result<(), Error> {
        self.images().iter().try_for_each(|(id, image)| match image.file().metadata() {
            Ok(about) if about.nlink() == 0 => {
                Err(self.disk_failed("stop the guest of the disk", id)(io::Error::other(
                    "its image has been removed or replaced, so only this guest has it: `bellows fork` makes a copy",
                )))
            }
            _ => Ok(()),
        })
    }

    fn disk_failed(&self, action: &'static str, id: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| SnapshotError::File { action, path: self.drive(id).path_on_host, cause }.into()
    }

    /// Reads now what a freeze would otherwise have to, such as the rest of a first pass.
    pub(super) fn prepare_digests(&self) -> Result<(), Error> {
        self.images().iter().try_for_each(|(id, image)| image.catch_up().map_err(self.disk_failed("read the disk", id)))
    }

    /// The VM must be paused.
    pub(super) fn digest_disks(&self) -> Result<SavedDisks, Error> {
        *self.images.failed_flushes.lock() = self.devices.disks.values().map(|disk| disk.failed_flushes()).collect();
        let digest = |(id, image): (String, Arc<Image>)| {
            self.devices.disks[&id].check_nothing_lost().map_err(self.disk_failed("flush the disk", &id))?;
            let digest = image.digest().map_err(self.disk_failed("read the disk", &id))?;
            Ok((id, SavedDisk::Digest(digest)))
        };
        self.images().into_iter().map(digest).collect::<Result<_, Error>>().map(SavedDisks)
    }

    /// Makes durable what the guest had written at the latest freeze, whatever the cache type. After a failure the
    /// guest's next flush fails too.
    pub(crate) fn flush_disks(&self) -> Result<(), Error> {
        let at_the_freeze = self.images.failed_flushes.lock().clone();
        for ((id, disk), failed_before) in self.devices.disks.iter().zip(at_the_freeze) {
            let mut flushed = disk.flush_anyway();
            // The host has then reported the loss to the guest that ran on, and the saved one would not know of it.
            if flushed.is_ok() && disk.failed_flushes() != failed_before {
                flushed = Err(io::Error::other("a flush of the guest's has failed meanwhile"));
            }
            flushed.map_err(self.disk_failed("flush the disk", id))?;
        }
        self.images().values().for_each(|image| image.remember());
        Ok(())
    }

    /// For a guest that has ended: flushes the `Writeback` disks. A failure is logged.
    pub(super) fn finish_disks(&self) {
        for (id, disk) in &self.devices.disks {
            disk.flush().unwrap_or_else(|error| tracing::warn!("disk {id}: cannot flush its image: {error}"));
        }
        self.images().values().for_each(|image| image.remember_at_the_end());
    }
}
