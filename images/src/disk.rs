//! Disks with a minimal Debian, copied from a master in the cache.
//!
//! The master holds only the image's chunks that are not all zeros, each after its offset. A sparse
//! file would not do, because the emulated host cannot see its holes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_confine::{files, folders, process};
use rustix::fs::{AtFlags, CWD, Mode, OFlags};

use crate::Images;
use crate::debian::{Apt, Tree};

/// The cache's entry. Its number changes with its contents.
const ENTRY: &str = "debian-3";
const MASTER: &str = "chunks";
const DISK_BYTES: u64 = 1 << 30;
const CHUNK: usize = 64 << 10;

impl Images {
    /// Writes a new, sparse ext4 image, which appears whole or not at all. The first call downloads Debian.
    pub fn debian_disk(path: &Path) -> Result<()> {
        ensure!(path.symlink_metadata().is_err(), "{path:?} exists: delete it, or choose another name");
        let folder = files::folder(path);
        ensure!(folder.is_dir(), "cannot write {path:?}: there is no folder {folder:?}");
        let entry = folders::cached(ENTRY, download).context("cannot prepare Debian's disk")?;
        let master = File::open(entry.join(MASTER)).ok().filter(is_whole);
        let master = master.with_context(|| format!("{entry:?} is damaged (delete it)"))?;
        create(folder, path, |disk| expand(&master, disk)).with_context(|| format!("cannot write {path:?}"))
    }
}

fn download(folder: &Path, scratch: &Path) -> Result<()> {
    let apt = Apt::new(scratch).context("it is made with Debian's apt")?;
    process::notice("preparing Debian's disk, which is done once");
    let image = scratch.join("image");
    Tree::download(&apt, scratch.join("tree"))?.write_ext4(&image, DISK_BYTES)?;
    Ok(condense(&File::open(image)?, &File::create(folder.join(MASTER))?)?)
}

/// The last chunk is always kept, and marks the master's end.
fn condense(image: &File, mut master: &File) -> io::Result<()> {
    let (mut chunk, zeros) = (vec![0; CHUNK], vec![0; CHUNK]);
    for offset in (0..DISK_BYTES).step_by(CHUNK) {
        image.read_exact_at(&mut chunk, offset)?;
        if chunk != zeros || offset == DISK_BYTES - CHUNK as u64 {
            master.write_all(&offset.to_le_bytes())?;
            master.write_all(&chunk)?;
        }
    }
    Ok(())
}

fn is_whole(master: &File) -> bool {
    let mut offset = [0; 8];
    let last = master.metadata().ok().and_then(|about| about.len().checked_sub(8 + CHUNK as u64));
    last.is_some_and(|at| master.read_exact_at(&mut offset, at).is_ok())
        && u64::from_le_bytes(offset) == DISK_BYTES - CHUNK as u64
}

fn expand(mut master: &File, disk: &File) -> io::Result<()> {
    let mut record = vec![0; 8 + CHUNK];
    for _ in 0..master.metadata()?.len() / record.len() as u64 {
        master.read_exact(&mut record)?;
        let (offset, chunk) = record.split_first_chunk().expect("a record begins with its offset");
        disk.write_all_at(chunk, u64::from_le_bytes(*offset))?;
    }
    disk.sync_all()
}

/// Gives the file its name once it is filled, unless that name has been taken meanwhile.
fn create(folder: &Path, path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    // A file without a name leaves nothing behind even if the process is killed.
    if let Ok(file) = rustix::fs::open(folder, OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::from(0o666)) {
        let file = File::from(file);
        fill(&file)?;
        let name = format!("/proc/self/fd/{}", file.as_raw_fd());
        return Ok(rustix::fs::linkat(CWD, name, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
    }
    let disk = process::Replacement::new(path, 0o666)?;
    fill(&disk.file).and_then(|()| disk.commit_as_new())
}
