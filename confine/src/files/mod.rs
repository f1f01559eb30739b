//! What can be known of a file: which it is, where it lies, and whether it changes.

mod derived;
mod lease;
mod system;
mod times;

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use derived::derived_name;
pub use lease::{Lease, Watch};
pub use system::FileSystem;
pub use times::FileTimes;

/// Which file or block device it is, by whatever name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct FileId(u64, u64);

impl From<&Metadata> for FileId {
    fn from(about: &Metadata) -> Self {
        if about.file_type().is_block_device() { Self(about.rdev(), 0) } else { Self(about.dev(), about.ino()) }
    }
}

pub fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Processes that want the same path take turns, or one could remove the other's new socket.
pub fn take_turn(path: &Path) -> Option<File> {
    File::open(folder(path)).ok().inspect(|folder| _ = folder.lock())
}
