//! The finished roots, and the names that lead to them.
//!
//! One folder holds `ID.erofs` for each image, a record `KEY.json` for each name, and `KEY.*.part` for work in
//! progress, which its maker keeps locked. Readers take no lock and write nothing. Every change is a rename or an
//! unlink under the folder's lock, and an image appears before its record. So a kill leaves at most an unlocked part
//! or an image without a name, and the next change sweeps those away.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bellows_confine::{folders, process};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::{Process, Root, stamp};

/// Its number changes whenever the same source would give another image.
const FOLDER: &str = "roots-1";

#[derive(Debug, Serialize)]
pub struct Cached {
    pub id: String,
    pub names: Vec<String>,
    pub bytes: u64,
    pub path: PathBuf,
    /// In Unix seconds.
    pub made: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// A whole reference, or an absolute path.
    pub name: String,
    /// Changes when what the name stands for does.
    pub stamp: String,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub source: Source,
    id: String,
    process: Process,
    made: u64,
    /// Of the image. Any other time shows that somebody has written to it.
    modified: std::time::SystemTime,
}

/// An image in the making. Nobody else works on its name meanwhile.
pub struct Work {
    part: NamedTempFile,
    _leftover: Leftover,
}

/// Has the part removed also when a signal ends the process, which drops nothing.
struct Leftover(PathBuf);

impl Drop for Leftover {
    fn drop(&mut self) {
        process::remove_temporary(&self.0);
    }
}

impl Work {
    fn new(part: NamedTempFile) -> Self {
        process::expect_temporary(part.path().into());
        Self { _leftover: Leftover(part.path().into()), part }
    }

    pub fn file(&self) -> &File {
        self.part.as_file()
    }
}

pub struct Cache {
    folder: PathBuf,
}

/// The right to change the cache.
struct Locked<'c> {
    cache: &'c Cache,
    _lock: File,
}

fn key(name: &str) -> String {
    hex::encode(digest(&SHA256, name.as_bytes()))
}

impl Cache {
    pub fn of_user() -> Result<Self> {
        Ok(Self { folder: folders::cache()?.join(FOLDER) })
    }

    /// What a root must not contain: this folder, and all of Bellows' cache around it.
    pub fn own_folders(&self) -> Vec<PathBuf> {
        self.folder.ancestors().take(2).filter_map(|folder| folder.canonicalize().ok()).collect()
    }

    fn image_path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.erofs"))
    }

    fn record_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{}.json", key(name)))
    }

    fn files(&self, extension: &str) -> io::Result<Vec<PathBuf>> {
        let mut paths = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?,
        };
        paths.retain(|path| path.extension().is_some_and(|found| found == extension));
        Ok(paths)
    }

    fn usable_record(&self, path: &Path) -> Option<Record> {
        let record: Record = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        (self.image_path(&record.id).metadata().ok()?.modified().ok()? == record.modified).then_some(record)
    }

    pub fn records(&self) -> Result<Vec<Record>> {
        let paths = self.files("json").with_context(|| format!("cannot read {:?}", self.folder))?;
        Ok(paths.iter().filter_map(|path| self.usable_record(path)).collect())
    }

    pub fn named(&self, name: &str) -> Option<Record> {
        self.usable_record(&self.record_path(name))
    }

    pub fn root(&self, record: Record) -> Root {
        Root { path: self.image_path(&record.id), id: record.id, process: record.process }
    }

    pub fn list(&self) -> Result<Vec<Cached>> {
        let mut images = BTreeMap::new();
        for Record { source, id, made, .. } in self.records()? {
            let path = self.image_path(&id);
            let Ok(about) = path.metadata() else { continue };
            let image = Cached { id: id.clone(), names: Vec::new(), bytes: about.len(), path, made };
            images.entry(id).or_insert(image).names.push(source.name);
        }
        let mut images = Vec::from_iter(images.into_values());
        images.iter_mut().for_each(|image| image.names.sort());
        images.sort_by_key(|image| std::cmp::Reverse(image.made));
        Ok(images)
    }

    /// Removes the image that has one of `names`, or else the one whose ID starts with what was `typed`.
    pub fn remove(&self, names: &[String], typed: &str) -> Result<Cached> {
        let locked = self.lock().with_context(|| self.unwritable())?;
        locked.sweep().with_context(|| self.unwritable())?;
        let mut images = self.list()?;
        let prefix = typed.strip_prefix("sha256:").unwrap_or(typed);
        match names.iter().find(|name| images.iter().any(|image| image.names.contains(name))) {
            Some(name) => images.retain(|image| image.names.contains(name)),
            None => images.retain(|image| !prefix.is_empty() && image.id.starts_with(prefix)),
        }
        let image = match images.len() {
            0 => bail!("the cache has no image {typed:?}; `bellows images` lists those that it has"),
            1 => images.remove(0),
            count => bail!("the IDs of {count} images start with {typed:?}"),
        };
        let removed = image.names.iter().try_for_each(|name| fs::remove_file(self.record_path(name)));
        removed.and_then(|()| locked.sweep()).with_context(|| self.unwritable())?;
        Ok(image)
    }

    /// Waits for whoever else works on `name`, so look for their result afterwards.
    pub fn begin(&self, name: &str) -> Result<Work> {
        let key = key(name);
        let attempt = || loop {
            let locked = self.lock()?;
            locked.sweep()?;
            let is_rival = |path: &PathBuf| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(&key));
            let Some(rival) = self.files("part")?.into_iter().filter(is_rival).find_map(|it| open_part(&it).ok())
            else {
                return locked.new_part(&key).map(Work::new);
            };
            drop(locked);
            process::notice(format_args!("waiting for another process that works on {name:?}"));
            rival.lock()?;
        };
        attempt().with_context(|| self.unwritable())
    }

    /// If the image `id` is here, makes `source` lead to it.
    pub fn share(&self, source: &Source, id: &str) -> Result<Option<Root>> {
        if let Some(record) = self.named(&source.name).filter(|record| record.id == id && record.source == *source) {
            return Ok(Some(self.root(record)));
        }
        let locked = self.lock().with_context(|| self.unwritable())?;
        let Some(other) = self.records()?.into_iter().find(|record| record.id == id) else { return Ok(None) };
        let record = Record { source: source.clone(), ..other };
        locked.put(&record).with_context(|| self.unwritable())?;
        Ok(Some(self.root(record)))
    }

    pub fn publish(&self, work: Work, source: Source, id: &str, process: Process) -> Result<Root> {
        let attempt = || {
            work.file().sync_all()?;
            let locked = self.lock()?;
            let path = self.image_path(id);
            // One that came under another name meanwhile may be in use, and its guests share its pages.
            if !self.records().is_ok_and(|records| records.iter().any(|it| it.id == id)) {
                work.file().set_permissions(Permissions::from_mode(0o444))?;
                work.part.persist(&path)?;
            }
            let modified = path.metadata()?.modified()?;
            let record = Record { source, id: id.into(), process, made: stamp::now(), modified };
            locked.put(&record).map(|()| self.root(record))
        };
        attempt().with_context(|| self.unwritable())
    }

    /// Has no name, and so needs no sweeping.
    pub fn scratch_file(&self) -> Result<File> {
        self.lock().and_then(|_locked| tempfile::tempfile_in(&self.folder)).with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        format!("cannot write to {:?} (set {} to use another folder)", self.folder, folders::CACHE_VARIABLE)
    }

    fn lock(&self) -> io::Result<Locked<'_>> {
        fs::create_dir_all(self.folder.parent().expect("it lies in the cache"))?;
        // An image is readable by all, and may hold what its source kept private.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::create(self.folder.join("lock"))?;
        lock.lock()?;
        Ok(Locked { cache: self, _lock: lock })
    }
}

/// NFS locks only files that are open for writing.
fn open_part(path: &Path) -> io::Result<File> {
    File::options().write(true).open(path)
}

impl Locked<'_> {
    fn new_part(&self, key: &str) -> io::Result<NamedTempFile> {
        let part =
            tempfile::Builder::new().prefix(&format!("{key}.")).suffix(".part").tempfile_in(&self.cache.folder)?;
        part.as_file().lock()?;
        Ok(part)
    }

    fn put(&self, record: &Record) -> io::Result<()> {
        let mut part = self.new_part("record")?;
        part.write_all(&serde_json::to_vec(record)?)?;
        part.as_file().sync_all()?;
        part.persist(self.cache.record_path(&record.source.name))?;
        self.sweep()
    }

    fn sweep(&self) -> io::Result<()> {
        let mut useless = self.cache.files("part")?;
        useless.retain(|path| !open_part(path).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock))));
        let mut images = BTreeSet::from_iter(self.cache.files("erofs")?);
        let present = images.clone();
        for path in self.cache.files("json")? {
            let record = serde_json::from_slice(&fs::read(&path)?).ok();
            match record.map(|it: Record| self.cache.image_path(&it.id)).filter(|image| present.contains(image)) {
                Some(image) => _ = images.remove(&image),
                None => useless.push(path),
            }
        }
        useless.into_iter().chain(images).try_for_each(|path| match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }
}
