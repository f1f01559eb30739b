//! Folders, mounts and block devices.

use core::ffi::CStr;

use super::{CLOSE_ON_EXEC, Fd, READ_ONLY, Result};

pub const MOUNT_READ_ONLY: usize = 1;
pub const MOUNT_AGAIN: usize = 1 << 5;
pub const MOUNT_MOVE: usize = 1 << 13;
/// The kernel logs nothing if the disk holds another kind of file system.
pub const MOUNT_SILENT: usize = 1 << 15;

impl Fd {
    /// Opens a folder in this one, but no link to a folder.
    pub fn folder(self, name: &CStr) -> Result<Self> {
        call!(257, self.0, name.as_ptr(), 0o600_000 | CLOSE_ON_EXEC).map(|fd| Self(fd as i32))
    }

    /// Visits the names in this folder, without `.` and `..`.
    pub fn for_each_name(self, mut visit: impl FnMut(&CStr)) {
        let mut buffer = [0u8; 1024];
        while let Ok(len @ 1..) = call!(217, self.0, buffer.as_mut_ptr(), buffer.len()) {
            let mut records = &buffer[..len];
            while !records.is_empty() {
                let name = CStr::from_bytes_until_nul(&records[19..]).unwrap_or_default();
                if name != c"." && name != c".." {
                    visit(name);
                }
                records = &records[u16::from_le_bytes([records[16], records[17]]).into()..];
            }
        }
    }

    /// Removes a file or an empty folder from this folder.
    pub fn remove(self, name: &CStr) {
        let _ = call!(263, self.0, name.as_ptr(), 0).or_else(|_| call!(263, self.0, name.as_ptr(), 0x200));
    }

    /// The device number of the file system that holds this file.
    pub fn file_system(self) -> Result<u64> {
        let mut status = [0u64; 18];
        call!(5, self.0, status.as_mut_ptr()).map(|_| status[0])
    }

    /// Whether the file system is a ramfs or a tmpfs.
    pub fn is_in_memory(self) -> bool {
        let mut status = [0u64; 15];
        call!(138, self.0, status.as_mut_ptr()).is_ok() && matches!(status[0], 0x8584_58f6 | 0x0102_1994)
    }

    pub fn make_executable(self) -> Result {
        call!(91, self.0, 0o755).map(drop)
    }

    /// Writes the file system out, and blocks all further writes to it.
    pub fn freeze(self) -> Result {
        call!(16, self.0, 0xc004_5877u32, 0).map(drop)
    }

    pub fn sector_size(self) -> Result<usize> {
        let mut size = 0u32;
        call!(16, self.0, 0x1268, &raw mut size).map(|_| size as usize)
    }

    pub fn is_write_protected(self) -> bool {
        let mut protected = 0i32;
        call!(16, self.0, 0x125e, &raw mut protected).is_ok() && protected != 0
    }

    /// A disk that is read-only by itself stays so.
    pub fn protect_from_writes(self, protected: bool) -> Result {
        let protected = i32::from(protected);
        call!(16, self.0, 0x125d, &raw const protected).map(drop)
    }
}

/// Lends out a descriptor that is open for reading.
pub fn with_file<T>(path: &CStr, work: impl FnOnce(Fd) -> Result<T>) -> Result<T> {
    let file = Fd::open(path, READ_ONLY)?;
    (work(file), file.close()).0
}

/// As much of a file as fits. Unlike `map_file`, it works in `/proc` and `/sys`.
pub fn read_file<'a>(path: &CStr, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
    with_file(path, |file| file.fill(buffer)).map(|len| &buffer[..len])
}

/// A folder that is missing has no names.
pub fn for_each_name(folder: &CStr, visit: impl FnMut(&CStr)) {
    if let Ok(folder) = Fd::open(folder, READ_ONLY) {
        folder.for_each_name(visit);
        folder.close();
    }
}

pub fn exists(path: &CStr) -> bool {
    call!(21, path.as_ptr(), 0).is_ok()
}

pub fn make_folder(path: &CStr) {
    let _ = call!(83, path.as_ptr(), 0o755);
}

pub fn make_link(path: &CStr, target: &CStr) -> Result {
    call!(88, target.as_ptr(), path.as_ptr()).map(drop)
}

pub fn change_folder(path: &CStr) -> Result {
    call!(80, path.as_ptr()).map(drop)
}

/// The working folder stays where it is, even outside the new root.
pub fn change_root(path: &CStr) -> Result {
    call!(161, path.as_ptr()).map(drop)
}

pub fn mount(source: &CStr, path: &CStr, kind: &CStr, flags: usize, options: &CStr) -> Result {
    call!(165, source.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, options.as_ptr()).map(drop)
}

pub fn unmount(path: &CStr) -> Result {
    call!(166, path.as_ptr(), 0).map(drop)
}

/// Unmounts it and everything below it, as soon as they are out of use.
pub fn detach(path: &CStr) {
    let _ = call!(166, path.as_ptr(), 2);
}
