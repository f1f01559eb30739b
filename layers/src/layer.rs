//! One sealed layer.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::fs::{SeekFrom, fstat, seek};
use rustix::io::Errno;

use crate::extents::{Content, Extents};
use crate::qcow::{self, Description};
use crate::{Folder, Name, check_size, invalid, offset_of, pages_covering};

/// What tells of another process's write to a file. A new link changes none of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    identity: (u64, u64),
    bytes: i64,
    modified: (i64, u64),
}

impl Stamp {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let about = fstat(file)?;
        let modified = (about.st_mtime, about.st_mtime_nsec);
        Ok(Self { identity: (about.st_dev, about.st_ino), bytes: about.st_size, modified })
    }

    pub(crate) fn check(self, file: &File, name: Name) -> io::Result<()> {
        if Self::of(file)? == self {
            Ok(())
        } else {
            Err(invalid(format!("another process has changed its layer {name}")))
        }
    }
}

pub(crate) fn is_same_file(one: &File, other: &File) -> io::Result<bool> {
    Ok(Stamp::of(one)?.identity == Stamp::of(other)?.identity)
}

/// Says which layer an error is about.
pub(crate) fn about(name: Name) -> impl Fn(io::Error) -> io::Error {
    move |error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::new(error.kind(), format!("its layer {name} is missing")),
        io::ErrorKind::UnexpectedEof => invalid(format!("its layer {name} is truncated or damaged")),
        kind => io::Error::new(kind, format!("its layer {name}: {error}")),
    }
}

/// A file that nobody writes to any more.
#[derive(Clone, Debug)]
pub struct Layer {
    pub(crate) name: Name,
    pub(crate) file: Arc<File>,
    stamp: Option<Stamp>,
    pub(crate) data_bytes: u64,
}

fn describe_raw(file: &File) -> io::Result<Description> {
    let (bytes, mut extents, mut at) = (fstat(file)?.st_size as u64, Extents::new(), 0);
    check_size(bytes)?;
    while at < bytes {
        let data = match seek(file, SeekFrom::Data(at)) {
            Ok(start) => start..seek(file, SeekFrom::Hole(start))?.max(start + 1),
            Err(Errno::NXIO) => break,
            // The file system tells of no holes.
            Err(Errno::INVAL | Errno::OPNOTSUPP) => at..bytes,
            Err(error) => return Err(error.into()),
        };
        extents.insert(pages_covering(&data), Content::Data { shift: 0 });
        at = data.end;
    }
    Ok(Description { bytes, below: None, extents })
}

fn describe(name: Name, file: &Arc<File>) -> io::Result<Description> {
    if matches!(name, Name::Raw(_)) { describe_raw(file) } else { qcow::describe(file.clone()) }
}

pub(crate) fn data_bytes(extents: &Extents) -> u64 {
    let data = extents.iter().filter(|(_, content)| **content != Content::Zeros);
    data.map(|(pages, _)| offset_of(pages.end - pages.start)).sum()
}

impl Layer {
    pub(crate) fn new(folder: &dyn Folder, name: Name, file: Arc<File>, extents: &Extents) -> io::Result<Self> {
        let stamp = folder.has_prompt_times(&file).then(|| Stamp::of(&file)).transpose()?;
        Ok(Self { name, file, stamp, data_bytes: data_bytes(extents) })
    }

    pub(crate) fn read(folder: &dyn Folder, name: Name, file: Arc<File>) -> io::Result<(Self, Description)> {
        let description = describe(name, &file).map_err(about(name))?;
        Ok((Self::new(folder, name, file, &description.extents)?, description))
    }

    pub(crate) fn renamed(&self, name: Name) -> Self {
        Self { name, ..self.clone() }
    }

    /// They are read anew, since only a view's sum of them is kept.
    pub(crate) fn extents(&self) -> io::Result<Extents> {
        let described = describe(self.name, &self.file).map_err(about(self.name));
        self.check().and(described).map(|description| description.extents)
    }

    /// Fails if what has been read of it so far may not be what was sealed (I12).
    pub(crate) fn check(&self) -> io::Result<()> {
        self.stamp.map_or(Ok(()), |stamp| stamp.check(&self.file, self.name))
    }

    /// Its file's.
    pub fn name(&self) -> Name {
        self.name
    }

    /// Nobody may write to it.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// As it was when it was opened or sealed. `None` where times prove nothing.
    pub fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    /// The size of the pages that it stores.
    pub fn data_bytes(&self) -> u64 {
        self.data_bytes
    }
}
