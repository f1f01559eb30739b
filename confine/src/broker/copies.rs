//! The copies of disks that a fork makes. They stay only if the fork succeeds as a whole.
//!
//! A clone opens its copy by name, and may fail afterwards. So unlike a draft, a copy can be removed after it has got
//! its name, and it never replaces a file. There is one fork at a time.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags, linkat, renameat_with};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::commit::flush_folder;
use super::{Action, Draft, Request};
use crate::files::{FileId, folder};

const DESCRIPTORS: &str = "/proc/self/fd";

/// The copies of the fork that is under way. They are removed when this is dropped, and when the monitor ends in any
/// way that its broker outlives.
#[derive(Default)]
pub struct Copies {
    has_any: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Decision {
    Name,
    Keep,
    Remove,
}

impl Copies {
    /// An empty file that is to become `path`.
    pub fn add(&mut self, path: &Path, mode: u32) -> io::Result<File> {
        self.has_any = true;
        super::open(Request::DiskCopy { path: path.into(), mode })
    }

    fn decide(&self, decision: Decision) -> io::Result<()> {
        if self.has_any { super::act(Action::Copies(decision)) } else { Ok(()) }
    }

    /// They must have been flushed.
    pub fn name(&self) -> io::Result<()> {
        self.decide(Decision::Name)
    }

    pub fn keep(&self) -> io::Result<()> {
        self.decide(Decision::Keep)
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let _ = self.decide(Decision::Remove);
    }
}

/// A copy, as whichever process opens files knows it.
struct Open {
    file: File,
    target: PathBuf,
    /// What it is called just now.
    name: Option<PathBuf>,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());

fn check_free(target: &Path) -> io::Result<()> {
    if target.symlink_metadata().is_ok() { Err(Errno::EXIST.into()) } else { Ok(()) }
}

impl Open {
    /// A file without a name leaves nothing behind, even if the broker is killed too.
    fn unnamed(target: &Path, mode: u32) -> Option<Self> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder(target), flags, Mode::from(mode)).ok()?.into();
        Path::new(DESCRIPTORS).exists().then(|| Self { file, target: target.into(), name: None })
    }

    /// Its lock tells it from one that a crash has left, which it replaces.
    fn named(target: &Path, mode: u32) -> io::Result<Self> {
        let name = Draft::name(target);
        if let Ok(earlier) = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&name) {
            if matches!(earlier.try_lock(), Err(TryLockError::WouldBlock)) {
                return Err(io::Error::other("it is being written already"));
            }
            fs::remove_file(&name)?;
        }
        let file = File::options().read(true).write(true).create_new(true).mode(mode).open(&name)?;
        let _ = file.try_lock();
        Ok(Self { file, target: target.into(), name: Some(name) })
    }

    fn give_name(&mut self) -> io::Result<()> {
        match &self.name {
            None => {
                let itself = format!("{DESCRIPTORS}/{}", self.file.as_raw_fd());
                linkat(CWD, itself, CWD, &self.target, AtFlags::SYMLINK_FOLLOW)?
            }
            Some(name) => match renameat_with(CWD, name, CWD, &self.target, RenameFlags::NOREPLACE) {
                Err(Errno::INVAL) => check_free(&self.target).and_then(|()| fs::rename(name, &self.target))?,
                renamed => renamed?,
            },
        }
        self.name = Some(self.target.clone());
        let _ = self.file.unlock();
        flush_folder(&self.target)
    }

    fn remove(self) {
        let id = |about: io::Result<fs::Metadata>| about.ok().as_ref().map(FileId::from);
        if let Some(name) = self.name.filter(|name| id(name.symlink_metadata()) == id(self.file.metadata())) {
            let _ = fs::remove_file(name);
        }
    }
}

pub(super) fn open(path: &OsStr, mode: u32) -> io::Result<OwnedFd> {
    let (target, mode) = (Path::new(path), mode & 0o666);
    check_free(target)?;
    let copy = Open::unnamed(target, mode).map_or_else(|| Open::named(target, mode), Ok)?;
    let file = copy.file.try_clone();
    OPEN.lock().push(copy);
    file.map(OwnedFd::from)
}

pub(super) fn decide(decision: &Decision) -> io::Result<()> {
    let mut open = OPEN.lock();
    match decision {
        Decision::Name => return open.iter_mut().try_for_each(Open::give_name),
        Decision::Keep => open.clear(),
        Decision::Remove => open.drain(..).for_each(Open::remove),
    }
    Ok(())
}
