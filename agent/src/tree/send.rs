//! The side that reads.

use core::ffi::CStr;
use core::mem::MaybeUninit;

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RawDir, Stat, openat, readlinkat_raw, statat};

use super::{Cause, DEEPEST, ENTRY, Transfer, cannot, lost};
use crate::frame::{self, HEADER, Kind};
use crate::sys;

impl Transfer<'_> {
    /// Sends what `path` leads to. Links below that stay links.
    pub fn send(&mut self, path: &CStr) -> Result<(), Cause> {
        self.within(path.to_bytes(), |this| this.send_entry(CWD, path, 0))
    }

    /// Its payload is in place.
    fn post(&mut self, kind: Kind, len: usize) -> Result<(), Cause> {
        self.room[..HEADER].copy_from_slice(&frame::header(kind, len));
        sys::write_all(self.peer, &self.room[..HEADER + len]).map_err(lost)
    }

    /// Puts an entry's payload in place, and returns its length.
    fn describe(&mut self, about: &Stat, name: &CStr) -> usize {
        let (mode, seconds) = (about.st_mode.to_le_bytes(), about.st_mtime.to_le_bytes());
        let fields = [&mode[..], &seconds, &(about.st_mtime_nsec as u32).to_le_bytes(), name.to_bytes_with_nul()];
        self.room[HEADER..].iter_mut().zip(fields.into_iter().flatten()).for_each(|(place, &byte)| *place = byte);
        ENTRY + name.count_bytes() + 1
    }

    fn send_entry(&mut self, folder: BorrowedFd<'_>, name: &CStr, depth: usize) -> Result<(), Cause> {
        let (at, follows) = if depth == 0 {
            (AtFlags::empty(), OFlags::empty())
        } else {
            (AtFlags::SYMLINK_NOFOLLOW, OFlags::NOFOLLOW)
        };
        let about = statat(folder, name, at).map_err(cannot("read"))?;
        let len = self.describe(&about, if depth == 0 { c"" } else { name });
        // It may have become a FIFO since.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | follows;
        let open = || openat(folder, name, flags, Mode::empty()).map_err(cannot("read"));
        match FileType::from_raw_mode(about.st_mode) {
            FileType::Directory if depth == DEEPEST => Err(Cause::TooDeep),
            FileType::Directory => {
                open().and_then(|it| self.post(Kind::Folder, len).and_then(|()| self.send_folder(&it, depth)))
            }
            FileType::RegularFile => {
                open().and_then(|it| self.post(Kind::File, len).and_then(|()| self.send_file(&it)))
            }
            FileType::Symlink => {
                let target = readlinkat_raw(folder, name, &mut self.room[HEADER + len..]).map_err(cannot("read"))?;
                self.room[HEADER + len + target] = 0;
                self.tally.files += 1;
                self.post(Kind::Link, len + target + 1)
            }
            _ if depth == 0 => Err(cannot("copy the device, socket or FIFO")(rustix::io::Errno::INVAL)),
            _ => {
                self.tally.skipped += 1;
                self.post(Kind::Skipped, 0)
            }
        }
    }

    fn send_folder(&mut self, folder: &OwnedFd, depth: usize) -> Result<(), Cause> {
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut entries = RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next().transpose().map_err(cannot("list"))? {
            let name = entry.file_name();
            if ![c".", c".."].contains(&name) {
                self.within(name.to_bytes(), |this| this.send_entry(folder.as_fd(), name, depth + 1))?;
            }
        }
        self.post(Kind::End, 0)
    }

    /// To its end, since a file of `/proc` has no size.
    fn send_file(&mut self, file: &OwnedFd) -> Result<(), Cause> {
        while let count @ 1.. = sys::fill(file, &mut self.room[HEADER..]).map_err(cannot("read"))? {
            self.post(Kind::Data, count)?;
            self.tally.bytes += count as u64;
        }
        self.tally.files += 1;
        self.post(Kind::End, 0)
    }
}
