//! The kernel's errors in words, which only a C library would otherwise have.

use core::fmt;

use rustix::io::Errno;

/// One of the kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Error(pub Errno);
pub type Result<T = ()> = core::result::Result<T, Error>;

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self(errno)
    }
}

impl core::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self.0 {
            Errno::PERM => "operation not permitted",
            Errno::NOENT => "no such file or directory",
            Errno::IO => "input/output error",
            Errno::NOEXEC => "exec format error",
            Errno::NOMEM => "out of memory",
            Errno::ACCESS => "permission denied",
            Errno::NOTBLK => "not a block device",
            Errno::BUSY => "device or resource busy",
            Errno::NODEV => "no such device",
            Errno::NOTDIR => "not a directory",
            Errno::ISDIR => "is a directory",
            Errno::INVAL => "invalid argument",
            Errno::NOSPC => "no space left on device",
            Errno::ROFS => "read-only file system",
            Errno::DQUOT => "disk quota exceeded",
            Errno::FBIG => "file too large",
            Errno::EXIST => "file exists",
            Errno::LOOP => "too many levels of symbolic links",
            Errno::NAMETOOLONG => "file name too long",
            Errno::TOOBIG => "argument list too long",
            Errno::AGAIN => "resource temporarily unavailable",
            Errno::MFILE => "too many open files",
            Errno::PROTO => "protocol error",
            Errno::PIPE => "broken pipe",
            Errno::BADMSG | Errno::UCLEAN => "the file system is damaged",
            Errno::AFNOSUPPORT => "address family not supported",
            Errno::ADDRINUSE => "address already in use",
            Errno::ADDRNOTAVAIL => "address not available",
            Errno::NETUNREACH => "network is unreachable",
            Errno::CONNRESET => "connection reset by peer",
            Errno::NOTCONN => "not connected",
            Errno::TIMEDOUT => "timed out",
            Errno::CONNREFUSED => "connection refused",
            Errno::HOSTUNREACH => "no route to host",
            other => return write!(formatter, "error {}", other.raw_os_error()),
        })
    }
}
