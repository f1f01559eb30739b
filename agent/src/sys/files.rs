//! Whole reads and writes, and folders.

use core::ffi::CStr;
use core::mem::MaybeUninit;

use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Access, Mode, OFlags, RawDir};

use super::Result;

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
        match rustix::io::read(&file, &mut buffer[len..])? {
            0 => break,
            count => len += count,
        }
    }
    Ok(len)
}

pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> Result {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::write(&file, bytes)?..];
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
