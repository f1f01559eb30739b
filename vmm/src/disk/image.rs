//! An image that a VM has open, of either kind.

use std::fs::File;
use std::io;
use std::sync::Arc;

use bellows_confine::files::FileId;
use bellows_devices::block::Disk;

use super::{Digest, LayeredImage, RawImage};
use crate::Error;
use crate::config::DriveConfig;

/// The kind goes by the path alone. A guest can write any header into its raw image, so none is looked for there.
#[derive(Clone)]
pub(crate) enum Image {
    /// A file or a block device.
    Raw(Arc<RawImage>),
    /// A folder.
    Layered(Arc<LayeredImage>),
}

impl Image {
    pub(crate) fn open(drive: &DriveConfig) -> Result<Self, Error> {
        Self::start(drive, drive.open_file()?)
    }

    fn start(drive: &DriveConfig, file: File) -> Result<Self, Error> {
        if file.metadata().is_ok_and(|about| about.is_dir()) {
            LayeredImage::start(drive, file).map(Self::Layered)
        } else {
            RawImage::start(drive, file).map(Self::Raw)
        }
    }

    /// The image that takes this one's place when its drive is patched. The same file keeps its lock, and a raw one is read
    /// anew, since a patch is how a client says that it has changed the file.
    pub(crate) fn successor(&self, drive: &DriveConfig) -> Result<Self, Error> {
        let file = drive.open_file()?;
        let id = |file: &File| file.metadata().ok().map(|about| FileId::from(&about));
        if id(&file).is_none() || id(&file) != id(self.file()) {
            return Self::start(drive, file);
        }
        self.raw().inspect(|raw| raw.tracker.restart());
        Ok(self.clone())
    }

    pub(crate) fn raw(&self) -> Option<&Arc<RawImage>> {
        if let Self::Raw(raw) = self { Some(raw) } else { None }
    }

    pub(crate) fn layered(&self) -> Option<&Arc<LayeredImage>> {
        if let Self::Layered(layered) = self { Some(layered) } else { None }
    }

    /// What its drive's path names.
    pub(crate) fn file(&self) -> &File {
        match self {
            Self::Raw(raw) => raw.file(),
            Self::Layered(layered) => &layered.handle,
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        match self {
            Self::Raw(raw) => raw.bytes(),
            Self::Layered(layered) => layered.sealed().bytes(),
        }
    }

    /// For the device, which must write the image through nothing else.
    pub(crate) fn disk(&self, drive: &DriveConfig) -> Result<Disk, Error> {
        let disk = match self {
            Self::Raw(raw) => Disk::watched(raw.tracker.file.clone(), raw.clone()),
            Self::Layered(layered) => Disk::on(layered.medium(), layered.handle.clone()),
        };
        Ok(disk.map_err(drive.refusal())?)
    }

    /// Of an image that no guest has written to since it was opened.
    pub(super) fn first_digest(&self) -> io::Result<Digest> {
        match self {
            Self::Raw(raw) => raw.digest().inspect(|_| raw.remember()),
            Self::Layered(layered) => layered.digest(&layered.sealed()),
        }
    }
}
