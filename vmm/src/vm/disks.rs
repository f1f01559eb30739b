//! A running VM's disks: patching one, and what a save needs of them.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_confine::files::FileId;
use bellows_devices::block::{Block, Disk, VhostBlock};
use bellows_layers::{Folder, NextTop, View};
use parking_lot::Mutex;

use super::Vm;
use super::io::unknown;
use super::virtio::Section;
use crate::config::{CacheType, ConfigError, DriveConfig, DriveCopy, DriveUpdate, RateLimiter};
use crate::disk::{self, Image, LayeredImage, SavedDisk, SavedDisks};
use crate::error::{file_call, host_call};
use crate::{Error, SnapshotError};

const SEAL: &str = "seal the layer of the disk";

/// The layered disks at one moment, by the drive's id.
pub(crate) type SealedDisks = BTreeMap<String, Arc<View>>;

pub(super) struct PreparedDisk<'i> {
    id: &'i String,
    image: &'i Image,
    next_top: Option<NextTop<'i>>,
}

pub(super) struct Images {
    /// By the drive's id. Locked after the configuration, and only for a moment.
    pub(super) open: Mutex<BTreeMap<String, Image>>,
    /// How many of the guest's flushes each drive had failed at the latest freeze.
    failed_flushes: Mutex<Vec<u64>>,
    /// Those that are removed when the process ends.
    scratch: Mutex<Vec<PathBuf>>,
}

impl Images {
    /// Also returns what the devices of `drives` are built on.
    pub(super) fn new(drives: &[DriveConfig], images: Vec<Image>) -> Result<(Self, Vec<Disk>), Error> {
        let disks = drives.iter().zip(&images).map(|(drive, image)| image.disk(drive)).collect::<Result<_, _>>()?;
        let open = Mutex::new(drives.iter().map(|drive| drive.drive_id.clone()).zip(images).collect());
        Ok((Self { open, failed_flushes: Mutex::default(), scratch: Mutex::default() }, disks))
    }
}

impl Vm {
    /// Gives a disk another image, or other limits. The guest should not be using an image that is
    /// replaced by a different one.
    pub fn update_drive(&self, update: &DriveUpdate) -> Result<(), Error> {
        let (id, drives) = (&update.drive_id, self.devices.virtio.of_section(Section::Block));
        let absent = || unknown("drive", id, drives.keys());
        let attached = drives.get(id).ok_or_else(absent)?;
        let has_news = update.path_on_host.is_some() || update.rate_limiter.is_some();
        let refuse = |flaw: &str| Err(ConfigError::Value(flaw.into()).into());
        let block = match (attached.as_a::<Block>(), attached.as_a::<VhostBlock>()) {
            (Some(block), _) if has_news => block,
            (_, Some(served)) if !has_news => return served.refresh().map_err(host_call("ask for the disk's size")),
            (Some(_), _) => return refuse("the body names nothing to change: set path_on_host or rate_limiter"),
            _ => {
                return refuse(
                    "the image and the limits of a vhost-user drive are its back end's: send drive_id alone",
                );
            }
        };
        let (mut drive, image) = self.drive(id).zip(self.images().remove(id)).ok_or_else(absent)?;
        let mut next = None;
        if let Some(path) = &update.path_on_host {
            drive.path_on_host = path.clone();
            let image = self.resources.replace_disk(&image, &drive)?;
            next = Some((image.disk(&drive)?, image));
        }

        let mut config = self.config.lock();
        // The drive may have been removed meanwhile, and another added.
        let is_still_there = self.blocks().get(id).is_some_and(|now| Arc::ptr_eq(now, &block));
        let section = config.drives.iter_mut().find(|it| it.drive_id == *id && is_still_there).ok_or_else(absent)?;
        let earlier = next.map(|(disk, image)| {
            section.path_on_host = drive.path_on_host.clone();
            self.images.open.lock().insert(id.clone(), image);
            block.replace(disk)
        });
        RateLimiter::patch(&mut section.rate_limiter, update.rate_limiter);
        block.limit(RateLimiter::limits(update.rate_limiter));
        drop(config);
        earlier.iter().for_each(|_| self.resources.note_drive(id, Some(&drive)));
        // The guest's next flush no longer reaches it, and fails if this does.
        let earlier = earlier.filter(|_| drive.cache_type == CacheType::Writeback);
        if let Some(Err(error)) = earlier.map(|disk| block.flush_image(&disk)) {
            tracing::warn!("disk {id}: cannot flush the image that was replaced: {error}");
        }
        Ok(())
    }

    fn drive(&self, id: &str) -> Option<DriveConfig> {
        self.config.lock().drives.iter().find(|drive| drive.drive_id == id).cloned()
    }

    fn path_of(&self, id: &str) -> PathBuf {
        self.drive(id).map(|drive| drive.path_on_host).unwrap_or_default()
    }

    /// The devices of the drives that have an image, by the drive's id.
    fn blocks(&self) -> BTreeMap<String, Arc<Block>> {
        self.devices.virtio.of_type()
    }

    /// By the drive's id.
    pub(crate) fn images(&self) -> BTreeMap<String, Image> {
        self.images.open.lock().clone()
    }

    /// Each disk's image, by the drive's id.
    pub(crate) fn disk_files(&self) -> BTreeMap<String, FileId> {
        self.blocks().into_iter().filter_map(|(id, disk)| Some((id, FileId::from(&disk.metadata().ok()?)))).collect()
    }

    /// Those, and the pmem devices'.
    pub(crate) fn image_files(&self) -> impl Iterator<Item = FileId> {
        let pmem =
            self.pmem_files().into_iter().filter_map(|it| it.image.file.metadata().ok().as_ref().map(FileId::from));
        self.disk_files().into_values().chain(pmem)
    }

    /// An image that has been removed or replaced ends with the VM, and no snapshot would load without it, or a copy.
    pub(crate) fn check_disks_have_names(&self, copies: &[DriveCopy]) -> Result<(), Error> {
        let is_lost = |(id, image): &(String, Image)| {
            copies.iter().all(|copy| copy.drive_id != *id)
                && image.file().metadata().is_ok_and(|about| about.nlink() == 0)
        };
        let Some((id, _)) = self.images().into_iter().find(is_lost) else { return Ok(()) };
        let flaw = "its image has been removed or replaced, so only this guest has it: let the snapshot hold the disk";
        Err(self.disk_failed("stop the guest of the disk", &id)(io::Error::other(flaw)))
    }

    fn disk_failed(&self, action: &'static str, id: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| SnapshotError::File { action, path: self.path_of(id), cause }.into()
    }

    /// Does now what a freeze would otherwise have to, such as the rest of a first pass. `images` are its own.
    pub(super) fn prepare_disks<'i>(
        &self,
        images: &'i BTreeMap<String, Image>,
    ) -> Result<Vec<PreparedDisk<'i>>, Error> {
        let prepare = |(id, image): (&'i String, &'i Image)| {
            let next_top = match image {
                Image::Raw(raw) => raw.catch_up().map(|()| None).map_err(self.disk_failed("read the disk", id)),
                Image::Layered(layered) => layered.prepare_seal().map_err(self.disk_failed(SEAL, id)),
            };
            Ok(PreparedDisk { id, image, next_top: next_top? })
        };
        images.iter().map(prepare).collect()
    }

    /// Takes the digests of the raw images, and seals the layered ones. The VM must be paused.
    pub(super) fn fix_disks(&self, disks: Vec<PreparedDisk<'_>>) -> Result<(SavedDisks, SealedDisks), Error> {
        let blocks = self.blocks();
        *self.images.failed_flushes.lock() = blocks.values().map(|disk| disk.failed_flushes()).collect();
        let (mut saved, mut sealed) = (SavedDisks::default(), SealedDisks::new());
        for PreparedDisk { id, image, next_top } in disks {
            blocks[id].check_nothing_lost().map_err(self.disk_failed("flush the disk", id))?;
            match image {
                Image::Raw(raw) => {
                    let digest = raw.digest().map_err(self.disk_failed("read the disk", id))?;
                    saved.0.insert(id.clone(), SavedDisk::Digest(digest));
                }
                Image::Layered(layered) => {
                    let view = next_top.map_or_else(|| Ok(layered.sealed()), NextTop::seal);
                    sealed.insert(id.clone(), view.map_err(self.disk_failed(SEAL, id))?);
                }
            }
        }
        Ok((saved, sealed))
    }

    /// Adds the digests of the disks that a freeze has `sealed`, for which the guest need not be paused.
    pub(crate) fn digest_sealed(&self, sealed: &SealedDisks, saved: &mut SavedDisks) -> Result<(), Error> {
        let images = self.images();
        for (id, view) in sealed {
            // The drive may have been patched since.
            let digest = images[id].layered().map_or_else(|| disk::read_all(view), |layered| layered.digest(view));
            saved.0.insert(id.clone(), SavedDisk::Digest(digest.map_err(self.disk_failed("read the disk", id))?));
        }
        Ok(())
    }

    fn layered_images(&self) -> impl Iterator<Item = (String, Arc<LayeredImage>)> {
        self.images().into_iter().filter_map(|(id, image)| Some((id, image.layered()?.clone())))
    }

    /// Has each layered disk merged in the background that has more layers than `depth`.
    pub(crate) fn merge_disks_deeper_than(&self, depth: usize) {
        self.layered_images().for_each(|(id, image)| image.merge_if_deeper_than(depth, &self.path_of(&id)));
    }

    pub(crate) fn cancel_merges(&self) {
        self.layered_images().for_each(|(_, image)| image.cancel_merge());
    }

    /// For a VM that has ended, and whose images another monitor writes to now.
    pub(crate) fn disown_disks(&self) {
        self.images.open.lock().clear();
    }

    pub(crate) fn keep_new_disks(&self) -> Result<(), Error> {
        self.new_disks.keep().map_err(host_call("keep the new disks"))
    }

    /// Has one of its layered disks removed when the process ends.
    pub(crate) fn remove_at_the_end(&self, path: PathBuf) -> Result<(), Error> {
        for (_, image) in self.layered_images().filter(|(_, image)| image.folder.path() == path) {
            image.folder.remove_at_the_end().map_err(file_call("arrange to remove", &path))?;
        }
        self.images.scratch.lock().push(path);
        Ok(())
    }

    /// The paths of those.
    pub(crate) fn scratch_disks(&self) -> Vec<PathBuf> {
        self.images.scratch.lock().clone()
    }

    /// Has a drive's layered disk take the place of the `old` one at `path`.
    pub(crate) fn replace_folder(&self, id: &str, path: &Path, old: FileId) -> Result<(), Error> {
        let image = self.images()[id].layered().cloned().expect("the VM has made it");
        image.folder.replace(path, old).map_err(self.disk_failed("rename the disk", id))?;
        self.config
            .lock()
            .drives
            .iter_mut()
            .filter(|it| it.drive_id == id)
            .for_each(|it| it.path_on_host = path.into());
        Ok(())
    }

    /// Makes durable what the guest had written at the latest freeze, whatever the cache type. After a failure the
    /// guest's next flush fails too.
    pub(crate) fn flush_disks(&self) -> Result<(), Error> {
        let at_the_freeze = self.images.failed_flushes.lock().clone();
        for ((id, disk), failed_before) in self.blocks().iter().zip(at_the_freeze) {
            let mut flushed = disk.flush_anyway();
            // The host has then reported the loss to the guest that ran on, and the saved one would not know of it.
            if flushed.is_ok() && disk.failed_flushes() != failed_before {
                flushed = Err(io::Error::other("a flush of the guest's has failed meanwhile"));
            }
            flushed.map_err(self.disk_failed("flush the disk", id))?;
        }
        self.images().values().filter_map(Image::raw).for_each(|image| image.remember());
        Ok(())
    }

    /// For a guest that has ended: flushes the `Writeback` disks. A failure is logged.
    pub(super) fn finish_disks(&self) {
        let report = |id: &str, action, done: io::Result<()>| match done {
            // FUSE says so of a disk that a rollback has removed.
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!("disk {id}: cannot {action}: {error}")
            }
            _ => {}
        };
        self.layered_images().for_each(|(id, image)| report(&id, "write its layer's tables", image.finish()));
        self.blocks().iter().for_each(|(id, disk)| report(id, "flush its image", disk.flush()));
        self.images().values().filter_map(Image::raw).for_each(|image| image.remember_at_the_end());
    }
}
