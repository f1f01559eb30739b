//! What the file system of an open file lets this kernel know.

use std::os::fd::AsFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileSystem {
    /// One on a local disk, which keeps each file's time of change.
    Disk,
    Tmpfs,
    /// Its files lie on others, and it does not say which.
    Overlay,
    Fuse,
    /// Its files may change without this kernel's part, as over a network.
    Other,
}

impl FileSystem {
    pub(crate) fn of(file: impl AsFd) -> Self {
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        const F2FS: u32 = 0xf2f5_2010;
        const BCACHEFS: u32 = 0xca45_1a4e;
        const ZFS: u32 = 0x2fc1_2fc1;
        const TMPFS: u32 = 0x0102_1994;
        const OVERLAY: u32 = 0x794c_7630;
        const FUSE: u32 = 0x6573_5546;
        match rustix::fs::fstatfs(file).map(|about| about.f_type as u32) {
            Ok(EXT4 | XFS | BTRFS | F2FS | BCACHEFS | ZFS) => Self::Disk,
            Ok(TMPFS) => Self::Tmpfs,
            Ok(OVERLAY) => Self::Overlay,
            Ok(FUSE) => Self::Fuse,
            _ => Self::Other,
        }
    }

    /// Whether every writer of a file opens it through this kernel.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Disk | Self::Tmpfs | Self::Overlay)
    }
}
