//! Whole reads and writes, and folders.

use core::ffi::CStr;
use core::mem::MaybeUninit;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Access, CWD, Gid, Mode, OFlags, RawDir, Uid, fchown, mkdirat, openat};
use rustix::io::{Errno, retry_on_intr};

use super::{Result, milliseconds};

/// Of a file.
pub type Owner = (Uid, Gid);

pub const REPLACE: OFlags = OFlags::WRONLY.union(OFlags::CREATE).union(OFlags::TRUNC);

fn standard(number: i32) -> BorrowedFd<'static> {
    // SAFETY: the kernel opens the first three descriptors for process 1, and the agent never closes them.
    unsafe { BorrowedFd::borrow_raw(number) }
}

pub fn stdin() -> BorrowedFd<'static> {
    standard(0)
}

pub fn stdout() -> BorrowedFd<'static> {
    standard(1)
}

pub fn stderr() -> BorrowedFd<'static> {
    standard(2)
}

pub fn open(path: &CStr, flags: OFlags) -> Result<OwnedFd> {
    Ok(rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::from(0o644))?)
}

/// Reads until the buffer is full or the file ends.
pub fn fill(file: impl AsFd, buffer: &mut [u8]) -> Result<usize> {
    let mut len = 0;
    while len < buffer.len() {
        match retry_on_intr(|| rustix::io::read(&file, &mut buffer[len..]))? {
            0 => break,
            count => len += count,
        }
    }
    Ok(len)
}

pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> Result {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| rustix::io::write(&file, bytes))?..];
    }
    Ok(())
}

/// As much of a file as fits. Unlike `map_file`, it works in `/proc` and `/sys`.
pub fn read_file<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    fill(open(path, OFlags::RDONLY)?, buffer).map(|len| &buffer[..len])
}

/// Visits the names in an open folder, without `.` and `..`.
pub fn for_each_entry(folder: impl AsFd, mut visit: impl FnMut(&CStr)) {
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if ![c".", c".."].contains(&entry.file_name()) {
            visit(entry.file_name());
        }
    }
}

/// The same by its path. A folder that is missing has no names.
pub fn for_each_name(folder: &CStr, visit: impl FnMut(&CStr)) {
    if let Ok(folder) = open(folder, OFlags::RDONLY) {
        for_each_entry(folder, visit);
    }
}

pub fn exists(path: &CStr) -> bool {
    rustix::fs::access(path, Access::EXISTS).is_ok()
}

/// Whatever then needs the folder reports a failure.
pub fn make_folder(path: &CStr) {
    let _ = rustix::fs::mkdir(path, Mode::from(0o755));
}

/// Opens the folder at `path`, and makes it and those above it for `owner` where they are missing.
pub fn make_folders(path: &[u8], owner: Option<Owner>) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let start = openat(CWD, if path.starts_with(b"/") { c"/" } else { c"." }, flags, Mode::empty())?;
    path.split(|&byte| byte == b'/').filter(|part| !part.is_empty()).try_fold(start, |above, part| {
        let mut name = [0; 256];
        name[..255].get_mut(..part.len()).ok_or(Errno::NAMETOOLONG)?.copy_from_slice(part);
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
        match mkdirat(&above, name, Mode::from(0o755)) {
            Ok(()) => {
                let made = openat(&above, name, flags.difference(OFlags::PATH), Mode::empty())?;
                owner.map_or(Ok(()), |(user, group)| fchown(&made, Some(user), Some(group)))?;
                Ok(made)
            }
            Err(unmade) => Ok(openat(&above, name, flags, Mode::empty())
                .map_err(|it| if it == Errno::NOENT { unmade } else { it })?),
        }
    })
}

/// Waits until one of those that are there is ready, or for so many milliseconds, and says which are.
pub fn wait_for<const N: usize>(wanted: [(Option<BorrowedFd<'_>>, PollFlags); N], patience: Option<u64>) -> [bool; N] {
    let Some(first) = wanted.into_iter().find_map(|(it, events)| Some((it?, events))) else { return [false; N] };
    let or_first = |(it, events): (Option<_>, _)| it.map_or(first, |it| (it, events));
    let mut polls = wanted.map(or_first).map(|(it, events)| PollFd::from_borrowed_fd(it, events));
    let _ = poll(&mut polls, patience.map(milliseconds).as_ref());
    core::array::from_fn(|place| wanted[place].0.is_some() && !polls[place].revents().is_empty())
}
