//! The ioctls of block devices and their file systems.

use linux_raw_sys::ioctl::{BLKROGET, BLKROSET, FIFREEZE};
use rustix::fd::AsFd;
use rustix::ioctl::{Getter, NoArg, Setter, ioctl};

use super::Result;

/// Writes the file system out, and blocks all further writes to it.
pub fn freeze(folder: impl AsFd) -> Result {
    // SAFETY: the kernel ignores the argument.
    Ok(unsafe { ioctl(folder, NoArg::<FIFREEZE>::new()) }?)
}

pub fn is_write_protected(disk: impl AsFd) -> bool {
    // SAFETY: it writes one `int`.
    unsafe { ioctl(disk, Getter::<BLKROGET, i32>::new()) }.is_ok_and(|protected| protected != 0)
}

/// A disk that is read-only by itself stays so.
pub fn protect_from_writes(disk: impl AsFd, protected: bool) -> Result {
    // SAFETY: it reads one `int`.
    Ok(unsafe { ioctl(disk, Setter::<BLKROSET, i32>::new(protected.into())) }?)
}
