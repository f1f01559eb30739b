//! All that is ever done to a disk's folder.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::{Name, invalid};

/// One step in a folder.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Operation {
    /// Gives a file, for reading.
    Open(Name),
    /// Gives a new file, in the place of whatever has the name.
    Create(Name),
    /// Gives a file of another folder the same name in this one.
    Link {
        /// That folder.
        from: OsString,
        /// The file.
        name: Name,
    },
    /// From the first name to the second. A file that gets a sealed layer's becomes read-only.
    Rename(Name, Name),
    /// Makes the private layer read-only, for a disk that a snapshot holds. No [`Stack`](crate::Stack) opens it then.
    Protect,
    /// Removes a file.
    Remove(Name),
    /// Removes each file that has a [`Name`], but for these.
    KeepOnly(Vec<Name>),
    /// Makes the earlier steps durable.
    Flush,
}

/// A link could lead out of the folder, and a FIFO would never answer.
fn open(path: &Path) -> io::Result<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
    match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::LOOP) => Err(invalid("it is a symbolic link")),
        Ok(file) if !file.metadata()?.is_file() => Err(invalid("it is not a regular file")),
        opened => opened,
    }
}

fn protect(path: &Path) -> io::Result<()> {
    // Some file systems keep no modes.
    open(path).map(|file| _ = file.set_permissions(Permissions::from_mode(0o400)))
}

/// Does an [`Operation::Flush`] of a folder that is open.
pub fn flush_folder(folder: &File) -> io::Result<()> {
    match folder.sync_all() {
        // Not every file system can flush a folder.
        Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::INVAL | Errno::OPNOTSUPP)) => Ok(()),
        flushed => flushed,
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<Name>> {
    let parse = |name: &OsStr| name.to_str()?.parse().ok();
    fs::read_dir(folder)?.filter_map(|entry| entry.map(|entry| parse(&entry.file_name())).transpose()).collect()
}

impl Operation {
    /// Does it in this process.
    pub fn perform(&self, folder: &Path) -> io::Result<Option<File>> {
        let path = |name: &Name| folder.join(name.to_string());
        match self {
            Self::Open(name) => return open(&path(name)).map(Some),
            Self::Create(name) => {
                let _ = fs::remove_file(path(name));
                return File::options().read(true).write(true).create_new(true).mode(0o600).open(path(name)).map(Some);
            }
            Self::Link { from, name } => fs::hard_link(Path::new(from).join(name.to_string()), path(name))?,
            Self::Rename(from, to) => {
                if to.is_sealed() {
                    protect(&path(from))?;
                }
                fs::rename(path(from), path(to))?;
            }
            Self::Protect => protect(&path(&Name::Top))?,
            Self::Remove(name) => fs::remove_file(path(name))?,
            Self::KeepOnly(kept) => {
                let spare = names_in(folder)?.into_iter().filter(|name| !kept.contains(name));
                spare.map(|name| path(&name)).try_for_each(fs::remove_file)?
            }
            Self::Flush => flush_folder(&File::open(folder)?)?,
        }
        Ok(None)
    }
}

/// A disk's folder.
pub trait Folder: Send + Sync {
    /// Where it is.
    fn path(&self) -> PathBuf;

    /// Has [`Operation::perform`] called.
    fn perform(&self, operation: Operation) -> io::Result<Option<File>>;

    /// Whether the time of change of this one of its files is final when a write returns.
    fn has_prompt_times(&self, file: &File) -> bool;

    /// For an operation that gives a file.
    fn get(&self, operation: Operation) -> io::Result<File> {
        self.perform(operation)?.ok_or(Errno::MFILE.into())
    }

    /// For any other.
    fn apply(&self, operation: Operation) -> io::Result<()> {
        self.perform(operation).map(drop)
    }
}

/// One on a local disk, for a process that may open files.
pub struct Local(pub PathBuf);

impl Local {
    /// Removes a disk and its folder. A file that is no layer stays, and the folder with it.
    pub fn remove(&self) -> io::Result<()> {
        self.apply(Operation::KeepOnly(Vec::new())).and_then(|()| fs::remove_dir(&self.0))
    }
}

impl Folder for Local {
    fn path(&self) -> PathBuf {
        self.0.clone()
    }

    fn perform(&self, operation: Operation) -> io::Result<Option<File>> {
        operation.perform(&self.0)
    }

    fn has_prompt_times(&self, _: &File) -> bool {
        true
    }
}
