//! The client of a call: whether it still waits for its answer, and its own word for what it has named.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use anyhow::Context as _;
use bellows_confine::broker;
use bellows_confine::poll::is_ready;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionread};
use tokio::io::Interest;
use tokio::net::UnixStream;

#[derive(Default)]
struct Shared {
    /// Relaxed: it publishes nothing else.
    has_gone: AtomicBool,
    /// Its connection, while a request is left unread in that.
    connection: Mutex<Option<Result<Arc<OwnedFd>, Errno>>>,
}

#[derive(Clone, Default)]
pub(super) struct Caller(Arc<Shared>);

/// How many bytes wait behind the first `unread`. None mean the stream's end, and `WouldBlock` that more may come.
pub(super) fn count_news(stream: &UnixStream, unread: usize) -> io::Result<usize> {
    // In this order, no byte comes after an end that has been seen.
    let has_ended = is_ready(stream, PollFlags::RDHUP);
    match (ioctl_fionread(stream)? as usize).saturating_sub(unread) {
        0 if !has_ended => Err(io::ErrorKind::WouldBlock.into()),
        count => Ok(count),
    }
}

impl Caller {
    /// Closing only its own side counts too, since that is all that a relay passes on of a client's death.
    pub(super) fn has_gone(&self) -> bool {
        self.0.has_gone.load(Relaxed)
    }

    /// Looks for the stream's end behind its `unread` bytes, and has the task woken for it. A pipelined request hides it.
    pub(super) fn watch(&self, stream: &UnixStream, unread: usize, task: &mut Context<'_>) {
        while let Poll::Ready(ready) = stream.poll_read_ready(task) {
            match ready.and_then(|()| stream.try_io(Interest::READABLE, || count_news(stream, unread))) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                news => return self.0.has_gone.store(!matches!(news, Ok(1..)), Relaxed),
            }
        }
    }

    /// Says in which connection its request is left unread, if it is.
    pub(super) fn note_unread(&self, stream: Option<&UnixStream>) {
        *self.0.connection.lock() = stream.map(|it| rustix::io::fcntl_dupfd_cloexec(it, 0).map(Arc::new));
    }

    /// `None` if its request names nothing.
    pub(super) fn show_to_the_broker(&self) -> anyhow::Result<Option<broker::Call>> {
        let connection =
            self.0.connection.lock().clone().transpose().context("cannot show the request to the broker")?;
        Ok(connection.map(|connection| broker::Call::begin(connection.as_fd())))
    }
}
