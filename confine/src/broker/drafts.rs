//! Files that take their name only once they are whole.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bellows_layers::Name;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Action, Request, in_place};
use crate::content::ContentId;
use crate::files::{FileId, FileTimes, Lease};
use crate::relay;

const UNFINISHED: &str = "partial";
const FOLLOWING: &str = "next";
/// The mode bit of a draft that is in use although it has no lock that every process can see.
const WANTED: u32 = libc::S_ISVTX;
/// Such a draft counts as left behind when it has not been written for so long.
const WANTED_FOR: Duration = Duration::from_secs(3600);
/// How long a file's readers get to move to a copy. Linux gives them 45 s.
const READERS_TIMEOUT: Duration = Duration::from_secs(60);

/// What a draft of a memory file needs beside its name.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MemoryDraft {
    /// The snapshot's state file.
    pub state: OsString,
    /// If the draft is a diff that goes into the file of its name, the times of that at its check.
    /// See [`in_place::list_pages`].
    pub merges_into: Option<FileTimes>,
}

/// A draft, as whichever process opens files knows it.
pub(super) struct Open {
    /// What it was asked for by.
    path: OsString,
    /// Where that leads.
    pub(super) target: PathBuf,
    /// Until it is there, it has this name with an ending.
    pub(super) home: PathBuf,
    /// It holds the lock by which others know that the draft is in use.
    pub(super) file: File,
    pub(super) memory: Option<MemoryDraft>,
    /// The target, open and locked, if that is written in place.
    pub(super) in_place: Option<File>,
    /// Keeps other writers off a memory file's draft, so that its content is known without a pass.
    _lease: Option<Lease>,
}

static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());

pub(super) fn has_name(file: &File, name: &Path) -> bool {
    let [ours, named] = [file.metadata(), name.symlink_metadata()].map(|about| about.ok().as_ref().map(FileId::from));
    ours.is_some() && ours == named
}

impl Open {
    /// Its name is fixed, so another save may have that by now.
    pub(super) fn name(&self) -> io::Result<PathBuf> {
        let name = Draft::name(&self.home);
        if has_name(&self.file, &name) {
            Ok(name)
        } else {
            Err(io::Error::other("its unfinished file has been removed"))
        }
    }

    pub(super) fn remove(&self) {
        let _ = self.name().and_then(fs::remove_file);
    }

    /// Some file systems keep no modes.
    pub(super) fn mark_wanted(&self, is_wanted: bool) {
        let mark =
            |about: Metadata| Permissions::from_mode(about.mode() & !WANTED | if is_wanted { WANTED } else { 0 });
        let _ = self.file.metadata().and_then(|about| self.file.set_permissions(mark(about)));
    }
}

/// Removed when it is dropped, and when the monitor ends in any way that its broker outlives.
pub struct Draft {
    pub file: File,
    path: Option<OsString>,
}

impl Draft {
    /// An empty file that is to become `path`, unless that is one of the files to `spare`.
    pub fn new(path: &Path, spare: &[FileId]) -> io::Result<Self> {
        Self::open(path, spare, None)
    }

    /// The same for a memory file, which must be the first of its commit.
    pub fn of_memory(path: &Path, spare: &[FileId], memory: MemoryDraft) -> io::Result<Self> {
        Self::open(path, spare, Some(memory))
    }

    /// The broker must not wait for the readers of a file that is written in place, since they may wait for it.
    fn open(path: &Path, spare: &[FileId], memory: Option<MemoryDraft>) -> io::Result<Self> {
        let start = Instant::now();
        loop {
            match super::open(Request::Draft { path: path.into(), spare: spare.into(), memory: memory.clone() }) {
                Ok(file) => return Ok(Self { file, path: Some(path.into()) }),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    // The broker has made it, and there was no room here for its descriptor.
                    if error.raw_os_error() == Some(libc::EMFILE) {
                        let _ = super::act(Action::Abandon(path.into()));
                    }
                    return Err(error);
                }
                Err(_) if start.elapsed() > READERS_TIMEOUT => return Err(in_place::in_use()),
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    /// Where it lies meanwhile. The name is fixed, so one that a crash has left is used again.
    pub fn name(path: &Path) -> PathBuf {
        resolve(path).with_added_extension(UNFINISHED)
    }

    /// Where it waits during a commit, and after one that was cut short. No draft replaces it.
    pub fn leftover(path: &Path) -> PathBuf {
        resolve(path).with_added_extension(FOLLOWING)
    }

    /// Gives them their names, in this order. They must have been flushed.
    pub fn commit(drafts: Vec<Self>) -> io::Result<()> {
        Self::commit_as(drafts, None)
    }

    /// The same, and the first is then known to have this `content`.
    pub fn commit_as(mut drafts: Vec<Self>, content: Option<ContentId>) -> io::Result<()> {
        super::act(Action::Commit(drafts.iter_mut().filter_map(|draft| draft.path.take()).collect(), content))
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        self.path.take().into_iter().for_each(|path| _ = super::act(Action::Abandon(path)));
    }
}

/// A link stays, and what it leads to is replaced.
pub(super) fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or(path.into())
}

/// The home of a memory file's draft where that file cannot be replaced, and its folder may take no other.
pub(super) fn beside_state(state: &Path) -> PathBuf {
    resolve(state).with_added_extension("memory")
}

fn check_target(target: &Path, earlier: Option<&Metadata>, spare: &[FileId]) -> io::Result<()> {
    let flaw = if target.file_name().is_none() || earlier.is_some_and(|earlier| !earlier.is_file()) {
        "it is not a regular file"
    } else if earlier.is_some_and(|earlier| spare.contains(&earlier.into())) {
        "it is one of the VM's disks, or the snapshot's other file"
    } else if File::open(target).is_ok_and(|earlier| super::cold_store::is_a_store(&earlier)) {
        // Its monitor removes that name when it ends.
        "it is a VM's cold store"
    } else if target.file_name().and_then(OsStr::to_str).is_some_and(|name| name.parse::<Name>().is_ok()) {
        "that name is kept for the layers of disks"
    } else if target.extension().is_some_and(|ending| ending == UNFINISHED || ending == FOLLOWING) {
        "names that end in .partial or .next are kept for unfinished saves"
    } else {
        return Ok(());
    };
    Err(io::Error::other(flaw))
}

pub(super) fn open(path: &OsStr, spare: &[FileId], memory: Option<MemoryDraft>) -> io::Result<OwnedFd> {
    let target = resolve(path.as_ref());
    let earlier = target.metadata().ok();
    check_target(&target, earlier.as_ref(), spare)?;
    let is_fixed = in_place::is_irreplaceable(&target);
    let merges = memory.as_ref().is_some_and(|memory| memory.merges_into.is_some());
    let in_place = (is_fixed || merges).then(|| in_place::open(&target)).transpose()?;
    let home = memory.as_ref().filter(|_| is_fixed).map_or(target.clone(), |it| beside_state(it.state.as_ref()));

    let (mut options, flags) = (File::options(), libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options.read(true).write(true).create(true).mode(0o600 | WANTED).custom_flags(flags);
    let in_use = || io::Error::other("it is being written already");
    let is_leased = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
    let file = options.open(Draft::name(&home)).map_err(|error| if is_leased(&error) { in_use() } else { error })?;
    // Between the opening and the lock, another save may have given this very file its final name.
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !has_name(&file, &Draft::name(&home)) {
        return Err(in_use());
    }
    let _lease = memory.as_ref().and_then(|_| Lease::take_for_writing(&file).ok());
    let draft = Open { path: path.into(), file, target, home, memory, in_place, _lease };
    let prepare = || {
        earlier.map(|earlier| draft.file.set_permissions(earlier.permissions())).transpose()?;
        draft.mark_wanted(relay::hides_locks(&draft.file));
        draft.file.set_len(0).and_then(|()| draft.file.try_clone())
    };
    let file = prepare().inspect_err(|_| draft.remove())?;
    OPEN.lock().push(draft);
    Ok(file.into())
}

pub(super) fn forget(path: &OsStr) -> Option<Open> {
    OPEN.lock().extract_if(.., |draft| draft.path == path).next()
}

pub(super) fn abandon(path: &OsStr) {
    forget(path).inspect(Open::remove);
}

pub(super) fn abandon_all() {
    OPEN.lock().drain(..).for_each(|draft| draft.remove());
}

/// Removes the draft at `home` if a crash has left it, and says whether it did. `last_look` sees such a draft before it goes.
pub(super) fn remove_stale(home: &Path, last_look: impl FnOnce(&File)) -> bool {
    let name = Draft::name(home);
    let is_wanted = |about: Metadata| {
        about.mode() & WANTED != 0
            && !about.modified().is_ok_and(|then| then.elapsed().is_ok_and(|age| age > WANTED_FOR))
    };
    let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&name);
    opened.is_ok_and(|file| {
        let is_stale = !file.metadata().is_ok_and(is_wanted) && file.try_lock().is_ok() && has_name(&file, &name);
        is_stale.then(|| last_look(&file)).is_some() && fs::remove_file(&name).is_ok()
    })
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

    #[test]
    fn only_a_draft_that_nobody_wants_is_stale() {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["written", "wanted", "forgotten", "left"].map(|name| folder.path().join(name));
        let _written = Draft::new(&paths[0], &[]).unwrap();
        let want = |path| File::options().write(true).create_new(true).mode(0o600 | WANTED).open(Draft::name(path));
        paths[1..3].iter().for_each(|path| drop(want(path).unwrap()));
        File::open(Draft::name(&paths[2])).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::write(Draft::name(&paths[3]), "half").unwrap();
        assert_eq!(paths.each_ref().map(|path| remove_stale(path, |_| ())), [false, false, true, true]);
    }
}
