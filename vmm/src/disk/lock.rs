//! Keeps a second guest off an image that one writes to.

use std::fs::{File, TryLockError};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use crate::Error;
use crate::config::DriveConfig;

/// A monitor that has been stopped may still be ending, and udev locks a block device while it looks at it.
const PATIENCE: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(5);

/// The lock lasts for as long as the file is open.
pub(crate) fn open_locked(drive: &DriveConfig) -> Result<File, Error> {
    lock(drive, drive.open_file()?)
}

pub(super) fn lock(drive: &DriveConfig, file: File) -> Result<File, Error> {
    // Any number of drives have /dev/null until they are patched.
    if file.metadata().is_ok_and(|about| about.file_type().is_char_device()) {
        return Ok(file);
    }
    let start = Instant::now();
    // A file system without locks is no reason to refuse.
    while let Err(TryLockError::WouldBlock) = if drive.is_read_only { file.try_lock_shared() } else { file.try_lock() }
    {
        if start.elapsed() > PATIENCE {
            return Err(Error::DiskInUse(drive.path_on_host.clone()));
        }
        std::thread::sleep(POLL);
    }
    Ok(file)
}
