//! What tells of a change to a regular file.

use std::fs::File;

use rustix::fs::{FileType, fstat};
use serde::{Deserialize, Serialize};

/// The kernel moves the time of change with every write, and no program can set it. Any other kind of file has the
/// default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct FileTimes {
    bytes: i64,
    modified: (i64, u64),
    changed: (i64, u64),
    mode: u32,
    /// The links and the owners, which move the time of change too.
    attributes: (u64, u32, u32),
}

impl FileTimes {
    /// By a call that takes no path, which a confined thread may make.
    pub fn of(file: &File) -> Self {
        let about = fstat(file).ok().filter(|about| FileType::from_raw_mode(about.st_mode).is_file());
        about.map_or_else(Self::default, |about| Self {
            bytes: about.st_size,
            modified: (about.st_mtime, about.st_mtime_nsec),
            changed: (about.st_ctime, about.st_ctime_nsec),
            mode: about.st_mode,
            attributes: (about.st_nlink, about.st_uid, about.st_gid),
        })
    }

    /// Whether a new link or owner explains all that differs from `earlier`.
    pub fn differs_only_in_attributes(self, earlier: Self) -> bool {
        (self.bytes, self.modified, self.mode) == (earlier.bytes, earlier.modified, earlier.mode)
            && self.attributes != earlier.attributes
    }
}
