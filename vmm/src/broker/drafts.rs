//! Files that take their name only once they are whole.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{Deed, Request};

/// In whichever process opens files: the name that each draft was asked for by, and where that leads.
static OPEN: Mutex<Vec<(OsString, PathBuf)>> = Mutex::new(Vec::new());

/// Removed when it is dropped, and when the monitor ends in any way that its broker outlives.
pub(crate) struct Draft {
    pub(crate) file: File,
    path: Option<OsString>,
}

impl Draft {
    /// An empty file that is to become `path`.
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        Ok(Self { file: super::open(Request::Draft(path.into()))?, path: Some(path.into()) })
    }

    /// Where it lies meanwhile. The name is fixed, so one that a crash has left is used again.
    pub(crate) fn name(path: &Path) -> PathBuf {
        path.with_added_extension("partial")
    }

    /// Gives them their names, in this order. They must have been flushed.
    pub(crate) fn commit(mut drafts: Vec<Self>) -> io::Result<()> {
        super::act(Deed::Commit(drafts.iter_mut().filter_map(|draft| draft.path.take()).collect()))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.path.take().into_iter().for_each(|path| _ = super::act(Deed::Abandon(path)));
    }
}

/// Whether somebody who may create files has made the draft already.
pub(super) fn is_invited(path: &OsStr) -> bool {
    Draft::name(&resolve(path)).symlink_metadata().is_ok_and(|found| found.is_file())
}

/// A link stays, and what it leads to is replaced.
pub(crate) fn resolve(path: impl AsRef<Path>) -> PathBuf {
    fs::canonicalize(&path).unwrap_or(path.as_ref().into())
}

pub(super) fn open(path: &OsStr) -> io::Result<OwnedFd> {
    let target = resolve(path);
    let (name, earlier) = (Draft::name(&target), target.metadata().ok());
    if target.file_name().is_none() || earlier.as_ref().is_some_and(|earlier| !earlier.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).write(true).create(true).mode(0o600).custom_flags(flags).open(&name)?;
    // Between the opening and the lock, another save may have given this very file its final name.
    let has_moved = || Ok::<_, io::Error>(name.symlink_metadata()?.ino() != file.metadata()?.ino());
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || has_moved().unwrap_or(true) {
        return Err(io::Error::other("it is being written already"));
    }
    OPEN.lock().push((path.into(), target));
    let prepared =
        file.set_len(0).and_then(|()| earlier.map_or(Ok(()), |earlier| file.set_permissions(earlier.permissions())));
    prepared.inspect_err(|_| abandon(path)).map(|()| file.into())
}

fn forget(path: &OsStr) -> Option<PathBuf> {
    OPEN.lock().extract_if(.., |(name, _)| name == path).next().map(|(_, target)| target)
}

pub(super) fn abandon(path: &OsStr) {
    forget(path).inspect(|target| _ = fs::remove_file(Draft::name(target)));
}

pub(super) fn abandon_all() {
    OPEN.lock().drain(..).for_each(|(_, target)| _ = fs::remove_file(Draft::name(&target)));
}

/// If the first cannot be renamed, none is left. After that the others stay, since they belong to it.
pub(super) fn commit(paths: &[OsString]) -> io::Result<()> {
    let targets = Vec::from_iter(paths.iter().filter_map(|path| forget(path)));
    let give_up = |_: &io::Error| targets.iter().for_each(|target| _ = fs::remove_file(Draft::name(target)));
    targets.iter().try_for_each(|target| Draft::name(target).metadata().map(drop)).inspect_err(give_up)?;
    for (place, target) in targets.iter().enumerate() {
        fs::rename(Draft::name(target), target).inspect_err(|error| {
            if place == 0 {
                give_up(error)
            }
        })?;
        // Not every file system flushes a folder, and one that is not flushed still holds a whole file.
        let _ = File::open(crate::socket::folder(target)).and_then(|folder| folder.sync_all());
    }
    Ok(())
}
