//! Files that are removed when the process ends.

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;
use std::{fs, io};

use bellows_layers::Local;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use crate::files::{self, FileId};

/// Also held for good by whichever thread ends the process, so that only one does.
static LEFTOVERS: Mutex<Vec<Leftover>> = Mutex::new(Vec::new());

/// Has another process remove them.
static HAND_OVER: OnceLock<fn()> = OnceLock::new();

const REMOVALS: usize = 100;

struct Leftover {
    path: PathBuf,
    made: Identity,
    /// Of a file that goes even if the monitor is killed. While it is open, no successor's file gets its inode.
    pin: Option<OwnedFd>,
}

#[derive(PartialEq)]
enum Identity {
    File(FileId),
    Folder,
    /// The folder of a layered one.
    Disk(FileId),
    /// With its time, since a successor's socket may get the same inode.
    Socket(FileId, SystemTime),
    /// What another process makes.
    Other,
}

impl Identity {
    fn at(path: &Path) -> Self {
        match path.symlink_metadata().and_then(|about| Ok((about.modified()?, about))) {
            Ok((_, about)) if about.is_file() => Self::File(FileId::from(&about)),
            Ok((_, about)) if about.is_dir() => Self::Disk(FileId::from(&about)),
            Ok((time, about)) if about.file_type().is_socket() => Self::Socket(FileId::from(&about), time),
            _ => Self::Other,
        }
    }
}

impl Leftover {
    fn remove(&self) {
        match &self.made {
            // Somebody may have moved a file of their own there since.
            Identity::File(made) if matches!(Identity::at(&self.path), Identity::File(found) if found != *made) => {}
            Identity::Disk(_) if Identity::at(&self.path) != self.made => {}
            Identity::Disk(_) => _ = Local(self.path.clone()).remove(),
            // A child may still be writing there, until it misses the folder.
            Identity::Folder => {
                _ = (0..REMOVALS).any(|_| fs::remove_dir_all(&self.path).is_ok() || !self.path.exists())
            }
            _ => _ = fs::remove_file(&self.path),
        }
    }
}

/// Creates a file such as a socket, and has it removed when the process ends.
pub fn create_temporary<T, E>(path: PathBuf, create: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let mut leftovers = LEFTOVERS.lock();
    create().inspect(|_| leftovers.push(Leftover { made: Identity::at(&path), path, pin: None }))
}

/// The same for a file that is worth nothing without its monitor, and so also goes if that is killed. The caller has
/// the [turn](files::take_turn).
pub fn create_scratch_file<T>(path: PathBuf, create: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let mut leftovers = LEFTOVERS.lock();
    let file = create()?;
    let pin = rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    leftovers.push(Leftover { made: Identity::at(&path), path, pin });
    Ok(file)
}

/// The same for a layered disk that exists already.
pub(crate) fn expect_scratch_disk(path: PathBuf) -> io::Result<()> {
    let pin =
        rustix::fs::open(&path, OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    LEFTOVERS.lock().push(Leftover { made: Identity::at(&path), path, pin: Some(pin) });
    Ok(())
}

/// The same for a new folder, with all that it comes to hold.
pub fn create_temporary_folder(path: PathBuf) -> io::Result<()> {
    let mut leftovers = LEFTOVERS.lock();
    fs::create_dir(&path).inspect(|()| leftovers.push(Leftover { path, made: Identity::Folder, pin: None }))
}

/// Does `work` before the process begins to remove these files, or never.
pub fn before_the_end<T>(work: impl FnOnce() -> T) -> T {
    let _leftovers = LEFTOVERS.lock();
    work()
}

/// The same for one that another process is about to create.
pub fn expect_temporary(path: PathBuf) {
    LEFTOVERS.lock().push(Leftover { path, made: Identity::Other, pin: None });
}

/// Removes such a file early.
pub fn remove_temporary(path: &Path) {
    LEFTOVERS.lock().extract_if(.., |leftover| leftover.path == path).for_each(|leftover| leftover.remove());
}

/// For a process that has forked one with the same list, and is about to lose the right to remove anything.
pub(crate) fn hand_over_temporary(finish: fn()) {
    HAND_OVER.get_or_init(|| finish);
}

/// Removes all of them, and lets no further one be made.
pub fn remove_all_temporary() {
    let leftovers = LEFTOVERS.lock();
    match HAND_OVER.get() {
        Some(finish) => finish(),
        None => leftovers.iter().for_each(Leftover::remove),
    }
    std::mem::forget(leftovers);
}

/// For the broker of a monitor that has been killed. A successor may be taking their paths at this very moment.
pub(super) fn remove_orphans() {
    let is_useless = |it: &&Leftover| it.pin.is_some() || matches!(it.made, Identity::Socket(..));
    for leftover in LEFTOVERS.lock().iter().filter(is_useless) {
        let _turn = files::take_turn(&leftover.path);
        if Identity::at(&leftover.path) == leftover.made {
            leftover.remove();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_has_taken_the_place_of_ours_stays() {
        let folder = tempfile::tempdir().unwrap();
        let [kept, replaced, theirs] = ["kept", "replaced", "theirs"].map(|name| folder.path().join(name));
        let _open = [&kept, &replaced].map(|path| create_temporary(path.clone(), || fs::File::create(path)).unwrap());
        fs::write(&theirs, "data").and_then(|()| fs::rename(&theirs, &replaced)).unwrap();
        [&kept, &replaced].into_iter().for_each(|path| remove_temporary(path));
        assert!(!kept.exists() && fs::read(&replaced).unwrap() == b"data");
    }
}
