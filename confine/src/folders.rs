//! Where Bellows keeps its files.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::process;

pub const CACHE_VARIABLE: &str = "BELLOWS_CACHE_DIR";
pub const RUNTIME_VARIABLE: &str = "BELLOWS_RUNTIME_DIR";

/// The name by which a process in another folder finds it. An empty one stays, and is refused where it is used.
pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or(path.into())
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).and_then(|value| std::path::absolute(value).ok())
}

/// Holds the default guest and the emulated host. It may not exist yet.
pub fn cache() -> Result<PathBuf> {
    let by_default = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = variable(CACHE_VARIABLE).or_else(|| Some(by_default()?.join("bellows")));
    folder.with_context(|| format!("there is no home folder for the cache: set {CACHE_VARIABLE}"))
}

/// Holds the certificates of a migration, unless its user names another. It may not exist yet.
pub fn credentials() -> Result<PathBuf> {
    let folder = variable("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")));
    Ok(folder.context("there is no home folder for the certificates: name another with --tls")?.join("bellows/tls"))
}

/// Holds a socket for each VM of `bellows run`.
pub fn runtime() -> Result<PathBuf> {
    let (chosen, user) = (variable(RUNTIME_VARIABLE), rustix::process::geteuid().as_raw());
    let session = variable("XDG_RUNTIME_DIR").filter(|folder| folder.metadata().is_ok_and(|found| found.uid() == user));
    let by_default = || session.map_or_else(|| format!("/tmp/bellows-{user}").into(), |folder| folder.join("bellows"));
    let folder = chosen.clone().unwrap_or_else(by_default);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder).and_then(|()| folder.symlink_metadata());
    let found =
        made.with_context(|| format!("cannot create {folder:?} (set {RUNTIME_VARIABLE} to use another folder)"))?;
    ensure!(
        chosen.is_some() || (found.uid() == user && found.mode() & 0o077 == 0),
        "{folder:?} is not private to you: remove it, or set {RUNTIME_VARIABLE}"
    );
    Ok(folder)
}

/// Returns the cache's entry `name`, and has `build` make it first if it is missing. `build` gets an
/// empty folder to fill and one for scratch. The entry appears whole or not at all.
pub fn cached(name: &str, build: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let (entry, work) = (cache.join(name), cache.join("unfinished"));
    if entry.exists() {
        return Ok(entry);
    }
    let unwritable = || format!("cannot write to {cache:?} (set {CACHE_VARIABLE} to use another folder)");
    let lock = fs::create_dir_all(&cache).and_then(|()| File::create(cache.join("lock"))).with_context(unwritable)?;
    if lock.try_lock().is_err() {
        process::notice("waiting for another process that fills the cache");
        lock.lock().with_context(unwritable)?;
    }
    if !entry.exists() {
        // A process that was killed has left it.
        let _ = fs::remove_dir_all(&work);
        process::create_temporary_folder(work.clone()).with_context(unwritable)?;
        let (result, scratch) = (work.join("result"), work.join("scratch"));
        fs::create_dir(&result).and_then(|()| fs::create_dir(&scratch)).with_context(unwritable)?;
        let built = build(&result, &scratch).and_then(|()| {
            rustix::fs::syncfs(&lock)?;
            process::before_the_end(|| fs::rename(&result, &entry)).with_context(unwritable)
        });
        process::remove_temporary(&work);
        built?;
    }
    Ok(entry)
}

/// A file that needs no clearing up, and a name by which another process can open it.
pub fn unnamed(content: &[u8]) -> Result<(File, String)> {
    let mut file = File::from(memfd_create("bellows", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    let name = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    Ok((file, name))
}
