//! Makes the file that a VM's evicted pages go to. Only its owner can read it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use guest_mm::COLD_STORE_MAGIC;
use linux_raw_sys::general::{RAMFS_MAGIC, TMPFS_MAGIC};
use rustix::fs::statfs;

use crate::{files, folders, process, relay};

const IN_MEMORY: [u32; 2] = [TMPFS_MAGIC, RAMFS_MAGIC];

/// The file has the name `path`, until the monitor ends. It has none if that is a folder or absent, or if
/// it is to lie `beside` the file of that name.
pub(super) fn create(path: Option<&Path>, beside: bool) -> io::Result<File> {
    let Some(path) = path.map(std::path::absolute).transpose()? else { return on_some_disk() };
    if let Some(folder) = if path.is_dir() { Some(&*path) } else { path.parent().filter(|_| beside) } {
        return tempfile::tempfile_in(folder);
    }
    let _turn = files::take_turn(&path);
    let _stale = remove_stale(&path)?;
    let file = process::create_scratch_file(path.clone(), || {
        File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)
    })?;
    // A file system without locks is no reason to refuse.
    let _ = file.try_lock();
    Ok(file)
}

fn on_some_disk() -> io::Result<File> {
    let is_on_disk = |folder: &PathBuf| statfs(folder).is_ok_and(|it| !IN_MEMORY.contains(&(it.f_type as u32)));
    let folders = [Some(PathBuf::from("/var/tmp")), folders::cache().ok(), Some(".".into())];
    let found = folders.into_iter().flatten().filter(is_on_disk).find_map(|folder| tempfile::tempfile_in(folder).ok());
    found.ok_or_else(|| io::Error::other("neither /var/tmp, the cache nor the current folder is on a writable disk"))
}

pub(super) fn is_a_store(file: &File) -> bool {
    let mut start = [0; COLD_STORE_MAGIC.len()];
    file.read_exact_at(&mut start, 0).is_ok() && start == COLD_STORE_MAGIC
}

/// Removes the store of a monitor that was killed with its broker, and no other file. Returns its lock.
fn remove_stale(path: &Path) -> io::Result<Option<File>> {
    let about = match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        about => about?,
    };
    match about.is_file().then(|| File::open(path)).transpose()?.filter(is_a_store) {
        None => Err(io::Error::other("another file has that name")),
        Some(file) if relay::hides_locks(&file) || file.try_lock().is_err() => {
            Err(io::Error::other("another VM may be using it"))
        }
        file => fs::remove_file(path).map(|()| file),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn only_a_store_that_nobody_uses_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (path, refusal) =
            (folder.path().join("cold"), |path: &Path| create(Some(path), false).unwrap_err().to_string());
        let first = create(Some(&path), false).unwrap();
        first.write_all_at(COLD_STORE_MAGIC, 0).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert!(refusal(&path).contains("another VM"));
        for unnamed in [create(Some(&path), true), create(Some(folder.path()), false)] {
            assert_eq!(unnamed.unwrap().metadata().unwrap().nlink(), 0);
        }
        first.unlock().unwrap();
        assert_eq!(create(Some(&path), false).unwrap().metadata().unwrap().len(), 0);

        let (data, link) = (folder.path().join("data"), folder.path().join("link"));
        fs::write(&data, "somebody's data, and longer than the mark").unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!([&data, &link].iter().all(|path| refusal(path).contains("another file") && path.exists()));
    }
}
