//! A folder of layers, as a confined monitor reaches it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use bellows_layers::{Folder, Local, Operation};
use parking_lot::Mutex;

use super::commit::flush_folder;
use super::{Action, Message, Request};
use crate::files::FileSystem;

pub struct DiskFolder(Mutex<PathBuf>);

impl DiskFolder {
    pub fn new(path: &Path) -> Self {
        Self(Mutex::new(path.into()))
    }

    /// One that a snapshot holds, and that must therefore be no link.
    pub fn held(path: &Path) -> io::Result<Self> {
        super::open::<File>(Request::HeldDisk(path.into())).map_err(|error| match error.raw_os_error() {
            Some(libc::ENOENT) => io::Error::other("it is missing: copy or move a snapshot's folder as a whole"),
            Some(libc::ELOOP | libc::ENOTDIR) => io::Error::other("it is a link or a file, and no folder"),
            _ => error,
        })?;
        Ok(Self::new(path))
    }

    /// Has it removed when the process ends, also by a kill.
    pub fn remove_at_the_end(&self) -> io::Result<()> {
        super::act(Action::RemoveDiskAtTheEnd(self.path().into()))
    }

    /// Takes the place of the layered disk at `path`, which is removed. After an error both are as they were.
    pub fn replace(&self, path: &Path) -> io::Result<()> {
        let mut own = self.0.lock();
        super::act(Action::ReplaceDisk { new: own.clone().into(), old: path.into() }).map(|()| *own = path.into())
    }
}

impl Folder for DiskFolder {
    fn path(&self) -> PathBuf {
        self.0.lock().clone()
    }

    fn perform(&self, operation: Operation) -> io::Result<Option<File>> {
        let Some(broker) = super::BROKER.get() else { return perform(&self.path(), &operation) };
        let (message, _turn) = (Message::InFolder(self.path().into(), operation), broker.turn.lock());
        Ok(super::exchange(&broker.channel, &message)?.map(File::from))
    }

    fn has_prompt_times(&self, file: &File) -> bool {
        FileSystem::of(file).has_prompt_times()
    }
}

/// A flush also covers the folder's own name, which may be new.
pub(super) fn perform(folder: &Path, operation: &Operation) -> io::Result<Option<File>> {
    let result = operation.perform(folder)?;
    if matches!(operation, Operation::Flush) { flush_folder(folder).map(|()| result) } else { Ok(result) }
}

/// A crash between the two renames leaves both disks, of which the old one ends in `.replaced`.
pub(super) fn replace(new: &Path, old: &Path) -> io::Result<()> {
    let aside = new.with_added_extension("replaced");
    fs::rename(old, &aside)?;
    fs::rename(new, old).inspect_err(|_| _ = fs::rename(&aside, old))?;
    // What stays only takes space.
    let _ = Local(aside).remove();
    Ok(())
}
