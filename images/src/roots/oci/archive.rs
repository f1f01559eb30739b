//! The files in the tar archive of a whole image, read where they lie.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take, Write};

use anyhow::{Context, Result, bail};
use bellows_confine::process::Progress;
use tar::EntryType;

use crate::roots::cache::Cache;
use crate::roots::layers::{Compression, decompress, headers};
use crate::roots::limits::{self, Budget};

pub struct Archive {
    file: File,
    members: HashMap<String, Member>,
}

enum Member {
    File {
        offset: u64,
        bytes: u64,
    },
    /// `docker save` keeps a layer only once.
    Link(String),
}

/// The same path from the top of the layout, without `.` and `..`.
pub fn inside(path: &str) -> Result<String> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => _ = names.pop().context("it leads outside the image")?,
            _ => names.push(name),
        }
    }
    Ok(names.join("/"))
}

impl Archive {
    pub fn new(mut file: File, cache: &Cache) -> Result<Self> {
        // The index may come last and the layers in any order, so a stream will not do.
        if Compression::of(&mut file)?.0 != Compression::None {
            file = decompressed(&file, cache.scratch_file()?)?;
        }
        Ok(Self { members: list_members(&file)?, file })
    }

    pub fn has(&self, path: &str) -> bool {
        self.members.contains_key(path)
    }

    /// All files share one position, so read one at a time.
    pub fn open<'a>(&'a self, mut path: &'a str) -> Result<Take<File>> {
        for _ in 0..=limits::SYMLINKS {
            match self.members.get(&inside(path)?).context("the archive lacks it")? {
                Member::Link(target) => path = target,
                &Member::File { offset, bytes } => {
                    let mut file = self.file.try_clone()?;
                    file.seek(SeekFrom::Start(offset))?;
                    return Ok(file.take(bytes));
                }
            }
        }
        bail!("its path passes the limit on symbolic links")
    }
}

fn list_members(mut file: &File) -> Result<HashMap<String, Member>> {
    let (mut members, mut budget) = (HashMap::new(), Budget::default());
    file.rewind()?;
    while let Some(entry) = headers::next(&mut file, &mut budget)? {
        budget.add_metadata(2 * entry.path.len() + entry.target.len())?;
        let offset = file.stream_position()?;
        file.seek(SeekFrom::Start(offset + entry.bytes + entry.padding()))?;
        let [path, target] = [&entry.path, &entry.target].map(|bytes| String::from_utf8_lossy(bytes));
        let path = inside(&path).with_context(|| format!("entry {:?}", headers::shown(&entry.path)))?;
        let member = match entry.kind {
            EntryType::Regular => Member::File { offset, bytes: entry.bytes },
            EntryType::Link => Member::Link(target.into()),
            EntryType::Symlink => Member::Link(format!("{path}/../{target}")),
            _ => continue,
        };
        members.insert(path, member);
    }
    Ok(members)
}

/// Goes entry by entry, so that the limits hold before the disk fills.
fn decompressed(mut packed: &File, plain: File) -> Result<File> {
    let (progress, total) = (Progress::new("decompressing the archive"), packed.metadata()?.len());
    let mut budget = Budget::default();
    packed.rewind()?;
    let mut archive = Copying { reader: decompress(packed)?, copy: plain };
    while let Some(entry) = headers::next(&mut archive, &mut budget)? {
        io::copy(&mut archive.by_ref().take(entry.bytes + entry.padding()), &mut io::sink())?;
        progress.set(packed.stream_position()? as f64 / total as f64);
    }
    Ok(archive.copy)
}

struct Copying<R> {
    reader: R,
    copy: File,
}

impl<R: Read> Read for Copying<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(into)?;
        self.copy.write_all(&into[..length]).map(|()| length)
    }
}
