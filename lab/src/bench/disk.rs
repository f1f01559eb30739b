//! Files on a disk, and getting them into and out of the page cache.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use guest_mm::ByteSize;
use rustix::fs::{Advice, fadvise, fstatfs};

use crate::bench::Settings;
use crate::vcpus::mapped::Mapped;

/// The magic numbers of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];
/// The host keeps a page that is still being read ahead, so an eviction may need several tries.
const TRIES: usize = 50;
const BETWEEN_TRIES: Duration = Duration::from_millis(20);

/// An empty file with no name, which is gone when it is closed.
pub(super) fn file(settings: &Settings) -> Result<File> {
    let folder = &settings.scratch;
    let file = tempfile::tempfile_in(folder)
        .with_context(|| format!("cannot create a file in {folder:?}: name another folder with --scratch"))?;
    ensure!(
        !IN_MEMORY.contains(&(fstatfs(&file)?.f_type as u32)),
        "{folder:?} lies in memory, and this row needs a disk: name another folder with --scratch"
    );
    Ok(file)
}

/// Takes all of a file, which nobody has mapped, out of the page cache.
pub(super) fn evict(file: &File) -> Result<()> {
    file.sync_all()?;
    for _ in 0..TRIES {
        fadvise(file, 0, None, Advice::DontNeed)?;
        if Mapped::new(file)?.cached()? == ByteSize::ZERO {
            return Ok(());
        }
        std::thread::sleep(BETWEEN_TRIES);
    }
    bail!("the file system keeps a file in the page cache: name a folder on another one with --scratch")
}

/// Brings all of it in.
pub(super) fn warm(file: &File) -> Result<()> {
    let (cached, size) = (Mapped::populated(file)?.cached()?, ByteSize::new(file.metadata()?.len()));
    ensure!(cached >= size, "only {cached} of a file of {size} stay in the page cache: free some memory");
    Ok(())
}

/// Has the page cache take so much free memory, and give it back. A hypervisor below takes free pages back every few seconds, and
/// their first touch is then ten times slower, which a host on hardware never sees.
pub(super) fn touch_free_pages(settings: &Settings, size: ByteSize) -> Result<()> {
    let (mut file, piece) = (file(settings)?, vec![0; 1 << 20]);
    Ok((0..size.mib()).try_for_each(|_| file.write_all(&piece))?)
}
