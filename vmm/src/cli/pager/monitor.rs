//! The process at the other end.

use std::fmt;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::process::notice;

pub(super) struct Monitor {
    socket: UnixStream,
    pid: Option<Pid>,
    pidfd: Option<OwnedFd>,
}

impl Monitor {
    pub(super) fn new(socket: UnixStream, pid: Option<Pid>) -> Self {
        Self { socket, pid, pidfd: pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) }
    }

    /// Readable once it has ended. The socket is the second choice, since a monitor may close it and run on.
    pub(super) fn end(&self) -> BorrowedFd<'_> {
        self.pidfd.as_ref().map_or(self.socket.as_fd(), AsFd::as_fd)
    }

    /// Kills it, since its next fault would wait for ever (I6). It may be stuck in one already, so it is not asked.
    pub(super) fn stop(&self, cause: impl fmt::Display) {
        notice(format_args!("stopping {self}: {cause}"));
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
