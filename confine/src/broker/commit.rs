//! Putting several drafts in their places, so that a failure or a crash leaves all of the old files or all of the
//! new ones (I13).
//!
//! All but the first draft go from `NAME.partial` to `NAME.next`. One rename of the first then decides: to its
//! target, or to its own `NAME.next` if it is a journal. What remains can be done again and again, by [`settle`]
//! after a crash.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::io::Errno;

use super::drafts::{self, Draft, Open};
use super::in_place::{self, Journal};
use super::{checked, copies};
use crate::content::{ContentId, Stamp};
use crate::files::{FileTimes, Lease};

/// Makes a change of the name `path` durable.
pub(super) fn flush_folder(path: &Path) -> io::Result<()> {
    match File::open(crate::files::folder(path)) {
        // A folder that cannot be read still holds a whole file.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::ACCESS) => Ok(()),
        folder => bellows_layers::flush_folder(&folder?),
    }
}

/// Puts a draft that waits beside its target in the place of that, unless that has been done.
fn install(draft: &File, target: &Path, in_place: Option<&File>) -> io::Result<()> {
    let waiting = Draft::leftover(target);
    match in_place {
        _ if !drafts::has_name(draft, &waiting) => {}
        Some(file) => in_place::overwrite(file, draft).and_then(|()| fs::remove_file(&waiting))?,
        None => fs::rename(&waiting, target)?,
    }
    flush_folder(target)
}

/// A journal is removed only once the memory file is durable without it.
fn replay(journal: &Journal<'_>, home: &Path, target: &File) -> io::Result<()> {
    journal.apply(target)?;
    let name = Draft::leftover(home);
    if name.exists() { fs::remove_file(name) } else { Ok(()) }
}

pub(super) fn commit(paths: &[OsString], content: Option<ContentId>) -> io::Result<()> {
    let drafts = Vec::from_iter(paths.iter().filter_map(|path| drafts::forget(path)));
    let Some((first, others)) = drafts.split_first() else { return Ok(()) };
    // Only under a lease is it sure that nobody else writes there before the record is made.
    let result = first.in_place.as_ref().unwrap_or(&first.file);
    let _lease = content.and(first.in_place.as_ref()).map(Lease::take_for_writing);
    let journal = decide(first, others).inspect_err(|_| {
        let waiting = others.iter().map(|draft| (draft, Draft::leftover(&draft.home)));
        waiting.filter(|(draft, name)| drafts::has_name(&draft.file, name)).for_each(|it| _ = fs::remove_file(it.1));
        drafts.iter().for_each(Open::remove);
    })?;
    // The state that names them is no longer in doubt.
    if first.memory.is_some() {
        copies::decide(&copies::Decision::Keep);
    }
    let finish = || {
        flush_folder(&first.home)?;
        match (&journal, &first.in_place) {
            (Some(journal), Some(target)) => replay(journal, &first.home, target)?,
            (_, Some(target)) => install(&first.file, &first.target, Some(target))?,
            _ => {}
        }
        others.iter().try_for_each(|draft| install(&draft.file, &draft.target, draft.in_place.as_ref()))
    };
    finish().or_else(|_| finish()).map_err(|cause| {
        io::Error::other(format!("{cause}; keep the files that end in .next, with which a load finishes the save"))
    })?;
    if first.memory.is_some() && journal.is_none() {
        // That of a merge which was never finished fits no file any more.
        let _ = fs::remove_file(Draft::leftover(&first.home));
    }
    if let Some(content) = content.filter(|_| Lease::is_on(&first.file) && Lease::is_on(result)) {
        checked::watch_accesses(result);
        checked::Version::of(result).inspect(|version| version.remember_content(content));
    }
    Ok(())
}

/// After an error every target is as it was.
fn decide<'d>(first: &'d Open, others: &[Open]) -> io::Result<Option<Journal<'d>>> {
    let seal = |(target, memory): (&File, &drafts::MemoryDraft)| {
        if memory.merges_into.is_some_and(|checked| checked != FileTimes::of(target)) {
            return Err(io::Error::other("another process has changed the memory file during the save: save again"));
        }
        Journal::seal(&first.file, target, memory.merges_into.is_some())
    };
    let journal = first.in_place.as_ref().zip(first.memory.as_ref()).map(seal).transpose()?;
    for draft in others {
        draft.mark_wanted(false);
        fs::rename(draft.name()?, Draft::leftover(&draft.home)).and_then(|()| flush_folder(&draft.home))?;
    }
    first.mark_wanted(false);
    let next = if first.in_place.is_some() { Draft::leftover(&first.home) } else { first.target.clone() };
    fs::rename(first.name()?, next).map(|()| journal)
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Finishes a save of these two files that was cut short, or removes what it has left if it had not been decided.
/// `stamp` is that of the state that waits as `STATE.next`, if one does.
pub(super) fn settle(state: &Path, memory: &Path, stamp: Option<Stamp>) -> io::Result<()> {
    let (state, name) = (&drafts::resolve(state), Draft::leftover(state));
    // The lock is held while a broker is still at it.
    let waiting = open(&name).ok().inspect(|file| _ = file.lock()).filter(|file| drafts::has_name(file, &name));
    let homes = [drafts::resolve(memory), drafts::beside_state(state)];
    // Once the memory's draft is gone, nobody can decide for it.
    // The file in place may have the draft's stamp too, if it is a diff of the same pause.
    let give_up = |draft: &File| {
        if waiting.is_some() && Stamp::of(draft).is_ok_and(|found| Some(found) == stamp) {
            let _ = fs::remove_file(&name);
        }
    };
    let was_undecided = homes.iter().filter(|home| drafts::remove_stale(home, give_up)).count() > 0;
    drafts::remove_stale(state, |_| ());
    let Some((waiting, stamp)) = waiting.filter(|file| drafts::has_name(file, &name)).zip(stamp) else { return Ok(()) };

    let found = || open(memory).and_then(|file| Stamp::of(&file)).unwrap_or_default();
    let open_in_place = |path: &Path| {
        in_place::open(path)
            .map_err(|error| if error.kind() == io::ErrorKind::WouldBlock { in_place::in_use() } else { error })
    };
    for (home, file) in homes.iter().filter_map(|home| Some((home, open(&Draft::leftover(home)).ok()?))) {
        if let Some(journal) = Journal::read(&file).ok().filter(|journal| journal.fits(stamp, found())) {
            replay(&journal, home, &open_in_place(memory)?)?;
        }
    }
    if found() == stamp {
        let target = in_place::is_irreplaceable(state).then(|| open_in_place(state)).transpose()?;
        install(&waiting, state, target.as_ref())
    } else if was_undecided {
        fs::remove_file(name)
    } else {
        // It may belong to another memory file.
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use bellows_arch::layout::SNAPSHOT_STAMP;

    use super::*;

    #[test]
    fn i13_a_state_is_installed_only_if_its_own_memory_is_in_place() {
        // The memory file has the stamp of the state that waits. A draft is that state's own, or another save's.
        for (draft, state_afterwards) in [(None, "new"), (Some(1), "old"), (Some(2), "new")] {
            let folder = tempfile::tempdir().unwrap();
            let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
            let stamp = |path: &Path, byte| File::create(path)?.write_all_at(&[byte; 16], SNAPSHOT_STAMP.0);
            fs::write(&state, "old").and_then(|()| fs::write(Draft::leftover(&state), "new")).unwrap();
            stamp(&memory, 1).and(draft.map_or(Ok(()), |byte| stamp(&Draft::name(&memory), byte))).unwrap();
            settle(&state, &memory, Some(Stamp([1; 16]))).unwrap();
            assert_eq!(fs::read_to_string(&state).unwrap(), state_afterwards, "{draft:?}");
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        }
    }
}
