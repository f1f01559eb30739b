//! What the file system of an open file lets this kernel know.

use std::os::fd::AsFd;

use linux_raw_sys::general::{
    BCACHEFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, FUSE_SUPER_MAGIC,
    OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, XFS_SUPER_MAGIC,
};
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, fcntl_get_seals, statx};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// One on a local disk, which keeps each file's time of change.
    Disk,
    Tmpfs,
    /// Its files lie on others, and it does not say which.
    Overlay,
    Fuse,
    /// Another machine's [`Self::Disk`], over 9p. Its times tell as they do there, but its writers pass this kernel by.
    SharedDisk,
    /// Its files may change without this kernel's part, as over a network.
    Other,
}

impl FileSystem {
    pub fn of(file: impl AsFd) -> Self {
        // 9p claims its server's kind. Unlike all of those, it cannot say whether a file is immutable, or sealed.
        let known = || statx(&file, c"", AtFlags::EMPTY_PATH, StatxFlags::empty()).map(|it| it.stx_attributes_mask);
        let is_served = || {
            !known().is_ok_and(|known| known.contains(StatxAttributes::IMMUTABLE)) && fcntl_get_seals(&file).is_err()
        };
        match Self::claimed_by(&file) {
            Self::Disk if is_served() => Self::SharedDisk,
            Self::Tmpfs | Self::Overlay if is_served() => Self::Other,
            kind => kind,
        }
    }

    fn claimed_by(file: impl AsFd) -> Self {
        // Linux's headers lack it.
        const ZFS_SUPER_MAGIC: u32 = 0x2fc1_2fc1;
        match rustix::fs::fstatfs(file).map(|about| about.f_type as u32) {
            Ok(EXT4_SUPER_MAGIC | XFS_SUPER_MAGIC | BTRFS_SUPER_MAGIC | F2FS_SUPER_MAGIC) => Self::Disk,
            Ok(BCACHEFS_SUPER_MAGIC | ZFS_SUPER_MAGIC) => Self::Disk,
            Ok(TMPFS_MAGIC) => Self::Tmpfs,
            Ok(OVERLAYFS_SUPER_MAGIC) => Self::Overlay,
            Ok(FUSE_SUPER_MAGIC) => Self::Fuse,
            _ => Self::Other,
        }
    }

    /// Whether every writer of a file opens it through this kernel.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Disk | Self::Tmpfs | Self::Overlay)
    }

    /// Whether a file's times are final when a write returns, and cheap to ask for. NFS would flush the file for them.
    pub fn has_prompt_times(self) -> bool {
        self.is_local() || self == Self::SharedDisk
    }
}
