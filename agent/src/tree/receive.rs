//! The side that writes. A file gets its name only once it is whole.

use core::ffi::CStr;

use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use rustix::fs::*;
use rustix::io::Errno;

use super::{Cause, DEEPEST, ENTRY, Transfer, cannot, lost, split};
use crate::frame::{self, Kind};
use crate::sys::{self, Owner};
use crate::text::{strings, text};

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Who takes a tree.
#[derive(Clone, Copy)]
pub enum Receiver {
    /// It follows its own links to folders. What is new belongs to that owner.
    Guest(Option<Owner>),
    /// Any link may be an earlier sender's. What is new lacks the bits of this mode.
    Host(u32),
}

impl Receiver {
    fn owner(self) -> Option<Owner> {
        if let Self::Guest(owner) = self { owner } else { None }
    }

    fn denied_mode(self) -> u32 {
        if let Self::Host(mode) = self { mode } else { 0 }
    }

    fn open_folder(self, folder: BorrowedFd<'_>, name: &CStr) -> rustix::io::Result<OwnedFd> {
        let follows = if let Self::Guest(_) = self { OFlags::empty() } else { OFlags::NOFOLLOW };
        openat(folder, name, FOLDER | follows, Mode::empty())
    }
}

fn kind_at(folder: BorrowedFd<'_>, name: &CStr) -> Option<FileType> {
    statat(folder, name, AtFlags::SYMLINK_NOFOLLOW).ok().map(|it| FileType::from_raw_mode(it.st_mode))
}

/// The head of a file, a folder or a link. A link's target stays in the transfer's room.
struct Entry {
    kind: Kind,
    mode: u32,
    time: Timespec,
    name: [u8; 256],
    target: core::ops::Range<usize>,
}

fn name_in(bytes: &[u8]) -> Option<[u8; 256]> {
    let mut name = [0; 256];
    name[..255].get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(name)
}

fn as_name(bytes: &[u8; 256]) -> &CStr {
    strings(bytes).next().unwrap_or_default()
}

impl Entry {
    fn parse(kind: Kind, payload: &[u8]) -> Option<Self> {
        let (mode, rest) = payload.split_first_chunk()?;
        let (seconds, rest) = rest.split_first_chunk()?;
        let (nanoseconds, rest) = rest.split_first_chunk()?;
        let nanoseconds = Some(u32::from_le_bytes(*nanoseconds)).filter(|&it| it < 1_000_000_000)?;
        let name = strings(rest).next()?.to_bytes();
        Some(Self {
            kind,
            mode: u32::from_le_bytes(*mode),
            time: Timespec { tv_sec: i64::from_le_bytes(*seconds), tv_nsec: nanoseconds.into() },
            name: name_in(name)?,
            target: ENTRY + name.len() + 1..payload.len(),
        })
    }

    /// The owner comes first, since a change of it clears the bits that grant a user's rights.
    fn finish(&self, file: &OwnedFd, receiver: Receiver) -> rustix::io::Result<()> {
        receiver.owner().map(|(user, group)| fchown(file, Some(user), Some(group))).transpose()?;
        fchmod(file, Mode::from_raw_mode(self.mode & 0o7777 & !receiver.denied_mode()))?;
        futimens(file, &Timestamps { last_access: self.time, last_modification: self.time })
    }
}

impl Transfer<'_> {
    /// Takes one tree. If `path` is a folder, the tree gets the `name` in there, or without one is merged into it. Otherwise it
    /// gets the `path`, with any folders above that.
    pub fn receive(&mut self, path: &CStr, name: &CStr, receiver: Receiver) -> Result<(), Cause> {
        self.within(path.to_bytes(), |this| {
            let entry = this.next_entry()?.filter(|it| it.kind != Kind::Link).ok_or(Cause::Malformed)?;
            if matches!((receiver, kind_at(CWD, path)), (Receiver::Host(_), Some(FileType::Symlink))) {
                return Err(Cause::Link);
            }
            let owner = receiver.owner();
            let is_to_be_a_folder = path.to_bytes().ends_with(b"/") && (entry.kind != Kind::Folder || !name.is_empty());
            let (above, last) = split(path.to_bytes());
            let (folder, last) = match receiver.open_folder(CWD, path) {
                Ok(folder) => (folder, None),
                Err(Errno::NOENT) if is_to_be_a_folder || last.is_empty() => {
                    (sys::make_folders(path.to_bytes(), owner).map_err(cannot("create"))?, None)
                }
                Err(Errno::NOENT | Errno::NOTDIR) if !is_to_be_a_folder => {
                    let last = name_in(last).ok_or(Errno::NAMETOOLONG).map_err(cannot("create"))?;
                    (sys::make_folders(above, owner).map_err(cannot("create"))?, Some(last))
                }
                Err(error) => return Err(cannot("open")(error)),
            };
            match last {
                Some(last) => this.place(&entry, folder.as_fd(), as_name(&last), receiver, 0),
                None if name.is_empty() => this.place(&entry, folder.as_fd(), c".", receiver, 0),
                None => this.within(name.to_bytes(), |this| this.place(&entry, folder.as_fd(), name, receiver, 0)),
            }
        })
    }

    fn next_frame(&mut self) -> Result<(Kind, usize), Cause> {
        match frame::receive(self.peer, self.room).map_err(lost)? {
            (Kind::Failed, why) => Err(Cause::Told(why.len())),
            (kind, payload) => Ok((kind, payload.len())),
        }
    }

    /// `None` at the end of a folder.
    fn next_entry(&mut self) -> Result<Option<Entry>, Cause> {
        loop {
            match self.next_frame()? {
                (Kind::End, _) => return Ok(None),
                (Kind::Skipped, _) => self.tally.skipped += 1,
                (kind @ (Kind::Folder | Kind::File | Kind::Link), len) => {
                    return Entry::parse(kind, &self.room[..len]).map(Some).ok_or(Cause::Malformed);
                }
                _ => return Err(Cause::Malformed),
            }
        }
    }

    fn place(
        &mut self,
        entry: &Entry,
        folder: BorrowedFd<'_>,
        name: &CStr,
        receiver: Receiver,
        depth: usize,
    ) -> Result<(), Cause> {
        let present = kind_at(folder, name);
        match (entry.kind, present) {
            (Kind::Folder, _) if depth == DEEPEST => Err(Cause::TooDeep),
            (Kind::Folder, Some(FileType::Symlink)) if receiver.open_folder(folder, name).is_err() => {
                Err(Cause::InTheWay)
            }
            (Kind::Folder, None | Some(FileType::Directory | FileType::Symlink)) => {
                present.map_or_else(|| mkdirat(folder, name, Mode::RWXU), |_| Ok(())).map_err(cannot("create"))?;
                let inner = receiver.open_folder(folder, name).map_err(cannot("open"))?;
                while let Some(next) = self.next_entry()? {
                    let name = as_name(&next.name);
                    if split(name.to_bytes()) != (b".", name.to_bytes()) || name.is_empty() {
                        return Err(Cause::Malformed);
                    }
                    self.within(name.to_bytes(), |this| this.place(&next, inner.as_fd(), name, receiver, depth + 1))?;
                }
                // One that was there stays as its owner has it.
                present.map_or_else(|| entry.finish(&inner, receiver), |_| Ok(())).map_err(cannot("finish"))
            }
            (Kind::File | Kind::Link, None | Some(FileType::RegularFile | FileType::Symlink)) => {
                self.replace(entry, folder, name, receiver)
            }
            _ => Err(Cause::InTheWay),
        }
    }

    #[inline(never)]
    fn replace(&mut self, entry: &Entry, folder: BorrowedFd<'_>, name: &CStr, receiver: Receiver) -> Result<(), Cause> {
        let draft = text!(".bellows-{}.partial", rustix::process::getpid().as_raw_nonzero());
        let remove = || _ = unlinkat(folder, &*draft, AtFlags::empty());
        remove();
        let made = if entry.kind == Kind::Link {
            let target = strings(&self.room[entry.target.clone()]).next().ok_or(Cause::Malformed)?;
            let give = |(user, group)| chownat(folder, &*draft, Some(user), Some(group), AtFlags::SYMLINK_NOFOLLOW);
            symlinkat(target, folder, &*draft)
                .and_then(|()| receiver.owner().map_or(Ok(()), give))
                .map_err(cannot("create"))
        } else {
            let create =
                |name, how| openat(folder, name, OFlags::WRONLY | OFlags::CLOEXEC | how, Mode::RUSR | Mode::WUSR);
            // One without a name goes with a receiver that is killed, as for want of memory. Not every file system has those.
            let unnamed = create(c".", OFlags::TMPFILE);
            let is_unnamed = unnamed.is_ok();
            let file = unnamed.or_else(|_| create(&draft, OFlags::CREATE | OFlags::EXCL)).map_err(cannot("create"))?;
            let own_name = text!("/proc/self/fd/{}", file.as_raw_fd());
            let link = || linkat(CWD, &*own_name, folder, &*draft, AtFlags::SYMLINK_FOLLOW);
            let finish = || is_unnamed.then(link).transpose().and_then(|_| entry.finish(&file, receiver));
            self.fill(&file).and_then(|()| finish().map_err(cannot("finish")))
        };
        made.and_then(|()| renameat(folder, &*draft, folder, name).map_err(cannot("write")))
            .inspect_err(|_| remove())?;
        self.tally.files += 1;
        Ok(())
    }

    /// Long runs of zeros become holes.
    fn fill(&mut self, file: &OwnedFd) -> Result<(), Cause> {
        let mut hole_ends = None;
        loop {
            match self.next_frame()? {
                (Kind::End, _) => return hole_ends.map_or(Ok(()), |end| ftruncate(file, end)).map_err(cannot("write")),
                (Kind::Data, len) => {
                    let is_hole =
                        self.room[..len].chunks(256).all(|part| part.iter().fold(0, |all, byte| all | byte) == 0);
                    hole_ends = is_hole
                        .then(|| seek(file, SeekFrom::Current(len as i64)))
                        .transpose()
                        .map_err(cannot("write"))?;
                    sys::write_all(file, &self.room[..if is_hole { 0 } else { len }]).map_err(cannot("write"))?;
                    self.tally.bytes += len as u64;
                }
                _ => return Err(Cause::Malformed),
            }
        }
    }
}
