//! The process at the other end.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::{fmt, io};

use bellows_confine::broker::{self, Request};
use bellows_confine::process::notice;
use bellows_confine::socket;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::snapshot::HERE_IS_FILE;

pub(super) struct Monitor {
    socket: UnixStream,
    pid: Option<Pid>,
    pidfd: Option<OwnedFd>,
    /// It keeps the connection for as long as it needs pages, and notices when that ends.
    is_bellows: bool,
}

impl Monitor {
    pub(super) fn new(socket: UnixStream, pid: Option<Pid>, is_bellows: bool) -> Self {
        Self { socket, pid, pidfd: pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()), is_bellows }
    }

    /// Readable once it has ended. Another monitor than Bellows may close the socket and run on.
    pub(super) fn end(&self) -> BorrowedFd<'_> {
        self.pidfd.as_ref().filter(|_| !self.is_bellows).map_or(self.socket.as_fd(), AsFd::as_fd)
    }

    /// Lets Bellows check `file`. It gets a descriptor of its own, which can neither write nor end a lease.
    pub(super) fn show(&self, file: &File) -> io::Result<()> {
        if !self.is_bellows {
            return Ok(());
        }
        let theirs: File = broker::open(Request::Memory(format!("/proc/self/fd/{}", file.as_raw_fd()).into()))?;
        socket::send_with(&self.socket, HERE_IS_FILE, theirs.as_fd())
    }

    /// Kills it, since its next fault would wait for ever (I6). It may be stuck in one already, so it is not asked.
    pub(super) fn stop(&self, cause: impl fmt::Display) {
        notice(format_args!("stopping {self}: {cause}"));
        if self.is_bellows {
            // It fails its load, or stops its guest with the cause.
            let _ = self.socket.shutdown(Shutdown::Both);
            return;
        }
        let error = match self.pidfd.as_ref().map(|pidfd| pidfd_send_signal(pidfd, Signal::KILL)) {
            Some(Ok(()) | Err(Errno::SRCH)) => return,
            Some(Err(error)) => error.into(),
            None => io::Error::other("its process is not to be seen from here"),
        };
        notice(format_args!("cannot stop {self}: {error}; kill it, since its guest will hang"));
    }
}

impl fmt::Display for Monitor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some(pid) => write!(out, "monitor {}", pid.as_raw_nonzero()),
            None => out.write_str("a monitor"),
        }
    }
}
