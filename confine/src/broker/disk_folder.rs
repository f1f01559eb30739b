//! A folder of layers, as a confined monitor reaches it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_layers::{Folder, Local, Operation};
use parking_lot::Mutex;

use super::commit::flush_folder;
use super::{Action, Message, Request};
use crate::files::{FileId, FileSystem};

pub struct DiskFolder {
    path: Mutex<PathBuf>,
    /// With this, a flush needs no broker, which may be busy or dead.
    handle: Option<Arc<File>>,
}

impl DiskFolder {
    pub fn new(path: &Path) -> Self {
        Self { path: Mutex::new(path.into()), handle: None }
    }

    /// One that is open as `handle`.
    pub fn opened(path: &Path, handle: Arc<File>) -> Self {
        Self { handle: Some(handle), ..Self::new(path) }
    }

    /// One that a snapshot holds, and that must therefore be no link.
    pub fn held(path: &Path) -> io::Result<Self> {
        super::open::<File>(Request::HeldDisk(path.into())).map(|_| Self::new(path)).map_err(Self::explain)
    }

    /// Why a part of a snapshot cannot be opened.
    pub fn explain(error: io::Error) -> io::Error {
        match error.raw_os_error() {
            Some(libc::ENOENT) => io::Error::other("it is missing: copy or move a snapshot's folder as a whole"),
            Some(libc::ELOOP | libc::ENOTDIR) => io::Error::other("it is a link or a file, and no folder"),
            _ => error,
        }
    }

    /// Has it removed when the process ends, also by a kill.
    pub fn remove_at_the_end(&self) -> io::Result<()> {
        super::act(Action::RemoveDiskAtTheEnd(self.path().into()))
    }

    /// Takes the place of the layered disk `old` at `path`, which is removed. After an error both are as they were.
    pub fn replace(&self, path: &Path, old: FileId) -> io::Result<()> {
        let mut own = self.path.lock();
        super::act(Action::ReplaceDisk { new: own.clone().into(), path: path.into(), old }).map(|()| *own = path.into())
    }
}

impl Folder for DiskFolder {
    fn path(&self) -> PathBuf {
        self.path.lock().clone()
    }

    fn perform(&self, operation: Operation) -> io::Result<Option<File>> {
        if let (Operation::Flush, Some(handle)) = (&operation, &self.handle) {
            return bellows_layers::flush_folder(handle).map(|()| None);
        }
        let Some(broker) = super::BROKER.get() else { return operation.perform(&self.path()) };
        let (message, _turn) = (Message::InFolder(self.path().into(), operation), broker.turn.lock());
        Ok(super::exchange(&broker.channel, &message)?.map(File::from))
    }

    fn has_prompt_times(&self, file: &File) -> bool {
        FileSystem::of(file).has_prompt_times()
    }
}

/// A crash between the two renames leaves both disks, of which the old one ends in `.replaced`.
pub(super) fn replace(new: &Path, path: &Path, old: FileId) -> io::Result<()> {
    if FileId::from(&path.symlink_metadata()?) != old {
        return Err(io::Error::other("another disk has taken the place of the guest's"));
    }
    let aside = new.with_added_extension("replaced");
    fs::rename(path, &aside)?;
    fs::rename(new, path).inspect_err(|_| _ = fs::rename(&aside, path))?;
    // The old one goes only once no crash can bring its name back. If it stays, it only takes space.
    let _ = flush_folder(path).and_then(|()| Local(aside).remove());
    Ok(())
}
