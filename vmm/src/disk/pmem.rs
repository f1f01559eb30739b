//! The image behind a pmem device, which the guest maps.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use bellows_confine::broker::checked::Version;
use bellows_confine::broker::held_image::PREFIX;

use super::digest::{self, Digest, PIECE};
use super::lock::Lock;
use crate::Error;
use crate::config::{DriveConfig, MAX_MIB, PmemConfig};

/// Its number changes with the digest.
const TOPIC: &str = "pmem digest 1";

pub(crate) struct PmemImage {
    pub(crate) file: Arc<File>,
    /// When it was opened.
    pub(crate) bytes: u64,
    /// The same.
    modified: SystemTime,
    /// A clone shares its parent's.
    _lock: Option<Lock>,
}

impl PmemConfig {
    /// It is opened and locked as a disk is.
    pub(crate) fn as_drive(&self) -> DriveConfig {
        DriveConfig { is_read_only: self.read_only, ..DriveConfig::new(&self.id, &self.path_on_host) }
    }

    pub(crate) fn open_file(&self) -> Result<File, Error> {
        let drive = self.as_drive();
        let file = drive.open_file()?;
        let about = file.metadata().map_err(drive.refusal())?;
        if !about.is_file() || !(1..=MAX_MIB << 20).contains(&about.len()) {
            return Err(drive.refusal()(io::Error::other("pmem needs a regular file of 1 byte to 4 TiB")).into());
        }
        Ok(file)
    }
}

impl Digest {
    /// Where a snapshot whose state file is `state` holds a pmem image with this digest, if it does.
    pub(crate) fn held_beside(self, state: &Path) -> PathBuf {
        state.with_file_name(format!("{PREFIX}{}", hex::encode(self.sum)))
    }
}

impl PmemImage {
    pub(crate) fn open(section: &PmemConfig) -> Result<Self, Error> {
        let (file, drive) = (section.open_file()?, section.as_drive());
        let lock = Lock::take(&drive, &file)?;
        Ok(Self { _lock: Some(lock), ..Self::inherited(file).map_err(drive.refusal())? })
    }

    pub(crate) fn inherited(file: File) -> io::Result<Self> {
        let about = file.metadata()?;
        Ok(Self { bytes: about.len(), modified: about.modified()?, file: file.into(), _lock: None })
    }

    /// For one that the guest cannot write to.
    pub(crate) fn check_unchanged(&self) -> io::Result<()> {
        let about = self.file.metadata()?;
        let is_unchanged = (about.len(), about.modified()?) == (self.bytes, self.modified);
        is_unchanged.then_some(()).ok_or_else(|| io::Error::other("another process has changed it under the guest"))
    }

    /// Each snapshot that links an image of the cache moves its time of change.
    fn version(&self) -> Option<Version> {
        let is_sealed = self.file.metadata().ok()?.permissions().readonly();
        if is_sealed { Version::of_layer(&self.file) } else { Version::of(&self.file) }
    }

    /// Reads all of it.
    pub(crate) fn read_digest(&self) -> io::Result<Digest> {
        self.read(|_, _| Ok(()))
    }

    /// The same, and `visit` gets each piece with its offset.
    pub(crate) fn read(&self, visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<Digest> {
        let sum = digest::read(&self.file, 0..self.bytes, &mut [0; PIECE], visit)?;
        Ok(Digest { bytes: self.bytes, sum: sum.to_be_bytes() })
    }

    /// The same, unless the file is known as it is. No guest may write to it.
    pub(crate) fn digest(&self) -> io::Result<Digest> {
        self.check_unchanged()?;
        let version = self.version();
        if let Some(sum) = version.and_then(|it| it.recall(TOPIC)?.try_into().ok()) {
            return Ok(Digest { bytes: self.bytes, sum });
        }
        let digest = self.read_digest()?;
        version.filter(|&it| self.version() == Some(it)).inspect(|it| it.remember(TOPIC, &digest.sum));
        Ok(digest)
    }
}
