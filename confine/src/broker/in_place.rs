//! Writing into a file that keeps its name and inode, so that doing it twice is as good as once.
//!
//! A memory file's draft becomes a *journal* for that: after its pages come the list of those that count, in
//! the encoding of a [`PageSet`], and then a footer of [`MAGIC`], the length of the pages and the target's stamp.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use guest_mm::{ByteSize, PageSet};
use rustix::fs::{AtFlags, CWD, FallocateFlags, StatxAttributes, StatxFlags, fallocate, statx};
use rustix::io::Errno;

use crate::content::Stamp;
use crate::files::FileSystem;

const MAGIC: [u8; 8] = *b"BELLJRN1";
const FOOTER: usize = 8 + 8 + 16;

/// A rename fails on a mount point. On FUSE the name may stand for more than the bytes.
pub(super) fn is_irreplaceable(path: &Path) -> bool {
    let about = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    about.is_ok_and(|about| about.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        || File::open(path).is_ok_and(|file| FileSystem::of(file) == FileSystem::Fuse)
}

pub(super) fn in_use() -> io::Error {
    io::Error::other("it must be written in place, and another process uses it")
}

/// Fails with `WouldBlock` while the file has readers. The try breaks their leases, and so asks them to leave.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Errno::AGAIN.into()),
        // A file system without locks is no reason to refuse.
        _ => Ok(file),
    }
}

/// Appends to a draft which of its pages are to be written. Its holes cannot tell that on every file system.
pub fn list_pages(draft: &File, pages: &PageSet) -> io::Result<()> {
    draft.write_all_at(&pages.to_bytes(), draft.metadata()?.len())
}

/// FUSE may know no truncation.
fn resize(file: &File, length: u64) -> io::Result<()> {
    if file.metadata()?.len() == length { Ok(()) } else { file.set_len(length) }
}

/// For a small file.
pub(super) fn overwrite(target: &File, draft: &File) -> io::Result<()> {
    let mut bytes = vec![0; draft.metadata()?.len() as usize];
    draft.read_exact_at(&mut bytes, 0)?;
    target.write_all_at(&bytes, 0)?;
    resize(target, bytes.len() as u64).and_then(|()| target.sync_all())
}

pub(super) struct Journal<'f> {
    file: &'f File,
    /// Of the memory file.
    length: u64,
    pages: PageSet,
    /// The stamp that the target had.
    before: Stamp,
}

impl<'f> Journal<'f> {
    /// Finishes a draft, flushes it, and has the target's file system set its room aside. If it `merges`, it has
    /// its list already. Otherwise all of it takes the place of all of the target.
    pub(super) fn seal(file: &'f File, target: &File, merges: bool) -> io::Result<Self> {
        let length = if merges { target } else { file }.metadata()?.len();
        if !merges {
            let mut pages = PageSet::stored_in(file)?;
            let earlier = PageSet::stored_in(target)?;
            let all =
                guest_mm::PageRange::new(guest_mm::Gpa::new(0), ByteSize::new(length)).map_err(io::Error::other)?;
            earlier.ranges().filter_map(|run| run.intersect(all)).for_each(|run| pages.insert(run));
            list_pages(file, &pages)?;
        }
        let footer = [&MAGIC[..], &length.to_le_bytes(), &Stamp::of(target).unwrap_or_default().0].concat();
        file.write_all_at(&footer, file.metadata()?.len()).and_then(|()| file.sync_all())?;
        let journal = Self::read(file)?;
        for run in journal.pages.ranges() {
            match fallocate(target, FallocateFlags::KEEP_SIZE, run.start().get(), run.size().bytes()) {
                Err(Errno::OPNOTSUPP | Errno::NOSYS) => break,
                other => other?,
            }
        }
        Ok(journal)
    }

    pub(super) fn read(file: &'f File) -> io::Result<Self> {
        let (invalid, mut footer) = (|| io::Error::other("its journal is damaged"), [0; FOOTER]);
        let end = file.metadata()?.len().checked_sub(FOOTER as u64).ok_or_else(invalid)?;
        file.read_exact_at(&mut footer, end)?;
        let length = u64::from_le_bytes(footer[8..16].try_into().expect("eight bytes"));
        // A list is far shorter than its pages.
        let listed = end.checked_sub(length).filter(|&listed| footer.starts_with(&MAGIC) && listed <= length / 1024);
        let mut list = vec![0; listed.ok_or_else(invalid)? as usize];
        file.read_exact_at(&mut list, length)?;
        let before = Stamp(footer[16..].try_into().expect("sixteen bytes"));
        Ok(Self { file, length, pages: PageSet::from_bytes(&list).ok_or_else(invalid)?, before })
    }

    /// Whether it leads to the snapshot that has `stamp`, from a file that has the stamp `found`.
    pub(super) fn fits(&self, stamp: Stamp, found: Stamp) -> bool {
        // Two saves of one pause have one stamp, which the second's diff then lacks.
        let after = Stamp::of(self.file).ok().filter(|&after| after != Stamp::default()).unwrap_or(self.before);
        after == stamp && [self.before, after].contains(&found)
    }

    /// Writes every page anew, so it also makes good a flush that has failed.
    pub(super) fn apply(&self, target: &File) -> io::Result<()> {
        let mut bytes = vec![0; ByteSize::BLOCK.bytes() as usize];
        for run in self.pages.ranges() {
            let (bytes, at) = (&mut bytes[..run.size().bytes() as usize], run.start().get());
            self.file.read_exact_at(bytes, at).and_then(|()| target.write_all_at(bytes, at))?;
        }
        resize(target, self.length).and_then(|()| target.sync_all())
    }
}
