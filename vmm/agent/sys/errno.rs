//! The kernel's error numbers, and their names.

use core::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub usize);
pub type Result<T = ()> = core::result::Result<T, Errno>;

pub const NO_SUCH_FILE: Errno = Errno(2);
pub const EXISTS: Errno = Errno(17);
pub const NO_SUCH_DEVICE: Errno = Errno(19);
pub const INVALID: Errno = Errno(22);
pub const NOT_WRITABLE: Errno = Errno(30);
pub const TIMED_OUT: Errno = Errno(110);

impl fmt::Display for Errno {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            1 => "operation not permitted",
            2 => "no such file or directory",
            5 => "input/output error",
            8 => "exec format error",
            12 => "out of memory",
            13 => "permission denied",
            15 => "not a block device",
            16 => "device or resource busy",
            19 => "no such device",
            20 => "not a directory",
            21 => "is a directory",
            22 => "invalid argument",
            28 => "no space left on device",
            30 => "read-only file system",
            32 => "broken pipe",
            74 | 117 => "the file system is damaged",
            97 => "address family not supported",
            98 => "address already in use",
            99 => "address not available",
            101 => "network is unreachable",
            104 => "connection reset by peer",
            107 => "not connected",
            110 => "timed out",
            111 => "connection refused",
            113 => "no route to host",
            number => return write!(formatter, "error {number}"),
        })
    }
}
