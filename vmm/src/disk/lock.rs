//! Keeps a second guest off an image that one writes to.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use bellows_confine::broker::{self, Request};
use bellows_confine::relay;

use crate::Error;
use crate::config::DriveConfig;

/// A monitor that has been stopped may still be ending, and udev locks a block device while it looks at it.
const TIMEOUT: Duration = Duration::from_millis(250);
/// The end of a monitor on the emulated host takes longer to be known outside.
const EMULATED_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// It lasts for as long as both this and the image are open.
pub(super) struct Lock {
    /// The stream that keeps it, if the image is outside the emulated host.
    pub(super) outside: Option<File>,
}

impl Lock {
    /// `None` if it is taken. A file system without locks is no reason to refuse.
    fn try_take(drive: &DriveConfig, file: &File, is_outside: bool) -> Option<Self> {
        let writable = !drive.is_read_only;
        if is_outside {
            return match broker::open(Request::DiskLock { path: drive.path_on_host.clone().into(), writable }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => None,
                held => Some(Self { outside: held.ok() }),
            };
        }
        match if writable { file.try_lock() } else { file.try_lock_shared() } {
            Err(TryLockError::WouldBlock) => None,
            _ => Some(Self { outside: None }),
        }
    }

    /// `file` is the drive's image.
    pub(super) fn take(drive: &DriveConfig, file: &File) -> Result<Self, Error> {
        // Any number of drives have /dev/null until they are patched.
        if file.metadata().is_ok_and(|about| about.file_type().is_char_device()) {
            return Ok(Self { outside: None });
        }
        let is_outside = relay::hides_locks(file);
        let deadline = Instant::now() + if is_outside { EMULATED_TIMEOUT } else { TIMEOUT };
        loop {
            match Self::try_take(drive, file, is_outside) {
                Some(lock) => return Ok(lock),
                None if Instant::now() > deadline => return Err(Error::DiskInUse(drive.path_on_host.clone())),
                None => std::thread::sleep(POLL),
            }
        }
    }
}

/// Whether a VM could lock all of them just now.
pub(crate) fn check_free(drives: &[DriveConfig]) -> Result<(), Error> {
    let mut held = Vec::new();
    for drive in drives {
        let file = drive.open_file()?;
        held.push((Lock::take(drive, &file)?, file));
    }
    Ok(())
}
