//! A file that appears whole or not at all.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

/// A new file beside its final place. It is removed when this is dropped, and when the process ends.
pub struct Replacement {
    pub file: File,
    temporary: PathBuf,
    path: PathBuf,
}

impl Replacement {
    pub fn new(path: &Path, mode: u32) -> io::Result<Self> {
        let temporary = path.with_file_name(format!("bellows-{:016x}.part", fastrand::u64(..)));
        let create = || File::options().write(true).create_new(true).mode(mode).open(&temporary);
        Ok(Self { file: super::create_temporary(temporary.clone(), create)?, temporary, path: path.into() })
    }

    /// Takes the place of whatever is there.
    pub fn commit(&self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.path)
    }

    /// Fails if the place has been taken.
    pub fn commit_as_new(&self) -> io::Result<()> {
        match renameat_with(CWD, &self.temporary, CWD, &self.path, RenameFlags::NOREPLACE) {
            // Some file systems cannot do that.
            Err(Errno::INVAL) => fs::hard_link(&self.temporary, &self.path),
            other => Ok(other?),
        }
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        super::remove_temporary(&self.temporary);
    }
}
