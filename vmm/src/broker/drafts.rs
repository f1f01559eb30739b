//! Files that take their name only once they are whole.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Deed, Request};

const UNFINISHED: &str = "partial";
const FOLLOWING: &str = "next";

/// Which file or block device it is, by whatever name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(crate) struct FileId(u64, u64);

impl From<&Metadata> for FileId {
    fn from(about: &Metadata) -> Self {
        if about.file_type().is_block_device() { Self(about.rdev(), 0) } else { Self(about.dev(), about.ino()) }
    }
}

/// A draft, as whichever process opens files knows it.
struct Open {
    /// What it was asked for by.
    path: OsString,
    /// Where that leads.
    target: PathBuf,
    id: FileId,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());

impl Open {
    /// Its name is fixed, so another save may have that by now.
    fn name(&self) -> io::Result<PathBuf> {
        let name = Draft::name(&self.target);
        let is_ours = name.symlink_metadata().is_ok_and(|found| FileId::from(&found) == self.id);
        if is_ours { Ok(name) } else { Err(io::Error::other("its unfinished file has been removed")) }
    }

    fn remove(&self) {
        let _ = self.name().and_then(fs::remove_file);
    }
}

/// Removed when it is dropped, and when the monitor ends in any way that its broker outlives.
pub(crate) struct Draft {
    pub(crate) file: File,
    path: Option<OsString>,
}

impl Draft {
    /// An empty file that is to become `path`, unless that is one of the files to `spare`.
    pub(crate) fn new(path: &Path, spare: &[FileId]) -> io::Result<Self> {
        let file = super::open(Request::Draft { path: path.into(), spare: spare.into() }).inspect_err(|error| {
            // The broker has made it, and there was no room here for its descriptor.
            if error.raw_os_error() == Some(libc::EMFILE) {
                let _ = super::act(Deed::Abandon(path.into()));
            }
        })?;
        Ok(Self { file, path: Some(path.into()) })
    }

    /// Where it lies meanwhile. The name is fixed, so one that a crash has left is used again.
    pub(crate) fn name(path: &Path) -> PathBuf {
        resolve(path).with_added_extension(UNFINISHED)
    }

    /// Where a commit that was cut short has left a file that belongs to its first. No draft replaces it.
    pub(crate) fn leftover(path: &Path) -> PathBuf {
        resolve(path).with_added_extension(FOLLOWING)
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
    Draft::name(path.as_ref()).symlink_metadata().is_ok_and(|found| found.is_file())
}

/// A link stays, and what it leads to is replaced.
fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or(path.into())
}

pub(super) fn open(path: &OsStr, spare: &[FileId]) -> io::Result<OwnedFd> {
    let (target, refuse) = (resolve(path.as_ref()), |flaw| Err(io::Error::other(flaw)));
    let earlier = target.metadata().ok();
    if target.file_name().is_none() || earlier.as_ref().is_some_and(|earlier| !earlier.is_file()) {
        return refuse("it is not a regular file");
    }
    if earlier.as_ref().is_some_and(|earlier| spare.contains(&earlier.into())) {
        return refuse("it is one of the VM's disks, or the snapshot's other file");
    }
    // Its monitor removes that name when it ends.
    if File::open(&target).is_ok_and(|earlier| super::cold_store::is_a_store(&earlier)) {
        return refuse("it is a VM's cold store");
    }
    if target.extension().is_some_and(|ending| ending == UNFINISHED || ending == FOLLOWING) {
        return refuse("names that end in .partial or .next are kept for unfinished saves");
    }
    let (mut options, flags) = (File::options(), libc::O_NOFOLLOW | libc::O_NONBLOCK);
    let file =
        options.read(true).write(true).create(true).mode(0o600).custom_flags(flags).open(Draft::name(&target))?;
    let draft = Open { path: path.into(), target, id: FileId::from(&file.metadata()?) };
    // Between the opening and the lock, another save may have given this very file its final name.
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || draft.name().is_err() {
        return refuse("it is being written already");
    }
    let permit = || earlier.map_or(Ok(()), |earlier| file.set_permissions(earlier.permissions()));
    file.set_len(0).and_then(|()| permit()).inspect_err(|_| draft.remove())?;
    OPEN.lock().push(draft);
    Ok(file.into())
}

fn forget(path: &OsStr) -> Option<Open> {
    OPEN.lock().extract_if(.., |draft| draft.path == path).next()
}

pub(super) fn abandon(path: &OsStr) {
    forget(path).inspect(Open::remove);
}

pub(super) fn abandon_all() {
    OPEN.lock().drain(..).for_each(|draft| draft.remove());
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    // Not every file system flushes a folder, and one that is not flushed still holds a whole file.
    fs::rename(from, to).map(|()| _ = File::open(crate::socket::folder(to)).and_then(|folder| folder.sync_all()))
}

/// The first one's rename decides. By then the others wait as leftovers, and stay if their own fails.
pub(super) fn commit(paths: &[OsString]) -> io::Result<()> {
    let drafts = Vec::from_iter(paths.iter().filter_map(|path| forget(path)));
    let Some((first, others)) = drafts.split_first() else { return Ok(()) };
    let leftover = |draft: &Open| Draft::leftover(&draft.target);
    let decide = || {
        let name = first.name()?;
        others.iter().try_for_each(|draft| rename(&draft.name()?, &leftover(draft)))?;
        rename(&name, &first.target)
            .inspect_err(|_| others.iter().for_each(|draft| _ = fs::remove_file(leftover(draft))))
    };
    decide().inspect_err(|_| drafts.iter().for_each(Open::remove))?;
    others.iter().try_for_each(|draft| rename(&leftover(draft), &draft.target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_very_file_that_was_written_replaces_another() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["memory", "state"].map(|name| folder.path().join(name));
        let contents = || paths.each_ref().map(|path| fs::read_to_string(path).unwrap());
        let drafts = || Vec::from(paths.each_ref().map(|path| Draft::new(path, &[]).unwrap()));
        paths.iter().for_each(|path| fs::write(path, "old").unwrap());
        for taken in paths.each_ref().map(|path| Draft::name(path)) {
            let drafts = drafts();
            fs::remove_file(&taken).and(fs::write(&taken, "another's")).unwrap();
            assert!(Draft::commit(drafts).is_err());
            assert_eq!((contents(), fs::read_dir(&folder).unwrap().count()), (["old"; 2].map(String::from), 3));
            fs::remove_file(taken).unwrap();
        }
        let (held, spare) = (drafts(), FileId::from(&paths[0].metadata().unwrap()));
        for (name, cause) in [("./memory", "other file"), ("./state", "already"), ("x.partial", "kept for")] {
            assert!(Draft::new(&folder.path().join(name), &[spare]).err().unwrap().to_string().contains(cause));
        }
        Draft::commit(held).unwrap();
        assert_eq!((contents(), fs::read_dir(&folder).unwrap().count()), ([""; 2].map(String::from), 2));
    }
}
