//! Whether the client of a call still waits for its answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::UnixStream;

/// Relaxed: the flag publishes nothing else.
#[derive(Clone, Default)]
pub(super) struct Caller(Arc<AtomicBool>);

impl Caller {
    /// Closing only its own side counts too, since that is all that a relay passes on of a client's death.
    pub(super) fn has_gone(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Looks for the stream's end without reading, and has the task woken for it. A pipelined request hides it.
    pub(super) fn watch(&self, stream: &UnixStream, task: &mut Context<'_>) {
        let peek = || Ok(recv(stream, &mut [0u8], RecvFlags::PEEK | RecvFlags::DONTWAIT)?.1);
        while let Poll::Ready(ready) = stream.poll_read_ready(task) {
            match ready.and_then(|()| stream.try_io(Interest::READABLE, peek)) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                peeked => return self.0.store(!matches!(peeked, Ok(1..)), Relaxed),
            }
        }
    }
}
