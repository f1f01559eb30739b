//! A client's connection, which may idle between requests, but not in the middle of one.

use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bellows_confine::broker::{MOST_UNREAD, is_worth_showing};
use rustix::net::{RecvFlags, recv};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;
use tokio::time::{Instant, Sleep, sleep};

use super::caller::count_news;
use super::clients::{MOST_CONNECTIONS, Phase, Progress};

pub(super) struct Connection {
    stream: UnixStream,
    progress: Arc<Progress>,
    /// The last read from its last letter on. hyper gets that only when it asks for more, and so after it has
    /// answered any request that ended earlier. Otherwise half of a pipelined request would lie in its buffer unseen.
    held_back: Vec<u8>,
    /// So many of the bytes that have been taken are still in the socket, where the broker can see that they are the client's.
    unread: usize,
    timeout: Duration,
    silence: Pin<Box<Sleep>>,
    is_dismissed: bool,
}

impl Connection {
    pub(super) fn new(stream: UnixStream, progress: Arc<Progress>, timeout: Duration) -> Self {
        let silence = Box::pin(sleep(timeout));
        Self { stream, progress, held_back: Vec::new(), unread: 0, timeout, silence, is_dismissed: false }
    }

    /// For another reader, unless the client has sent more than its request.
    pub(super) fn socket(&self) -> Option<std::os::unix::net::UnixStream> {
        self.stream.as_fd().try_clone_to_owned().ok().filter(|_| self.held_back.is_empty()).map(Into::into)
    }

    /// Takes what has been left unread out of the socket.
    fn consume(&mut self) {
        if self.unread > 0 {
            // They are there, and nobody else reads.
            let _ = recv(&self.stream, &mut vec![0; std::mem::take(&mut self.unread)][..], RecvFlags::DONTWAIT);
            self.progress.caller().note_unread(None);
        }
    }

    /// Reads, and leaves a request in the socket that may name something of the host's.
    fn poll_take(&mut self, task: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if matches!(self.progress.phase(), Phase::New | Phase::Idle) {
            self.consume();
        } else if self.unread == 0 {
            return Pin::new(&mut self.stream).poll_read(task, into);
        }
        let news = loop {
            ready!(self.stream.poll_read_ready(task))?;
            match self.stream.try_io(Interest::READABLE, || count_news(&self.stream, self.unread)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                news => break news?.min(into.remaining()).min(MOST_UNREAD),
            }
        };
        if news > 0 {
            let mut bytes = vec![0; self.unread + news];
            let (count, _) = recv(&self.stream, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
            into.put_slice(bytes.get(self.unread..count).ok_or(io::ErrorKind::UnexpectedEof)?);
            let (was_kept, is_kept) =
                (std::mem::replace(&mut self.unread, count) > 0, is_worth_showing(&bytes[..count]));
            match (was_kept, is_kept) {
                (_, false) => self.consume(),
                (false, true) => self.progress.caller().note_unread(Some(&self.stream)),
                (true, true) => {}
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Answers by itself, since hyper has no answer for half of a request's head.
    fn dismiss(&mut self, status: &str, message: &str) {
        if !std::mem::replace(&mut self.is_dismissed, true) {
            tracing::info!("closed an API connection, since {message}");
            let body = json!({ "fault_message": message }).to_string();
            let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Type: application/json");
            let reply = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
            let _ = rustix::io::write(&self.stream, reply.as_bytes());
        }
    }

    /// Notes that hyper gets `bytes`.
    fn deliver(&mut self, bytes: &[u8]) {
        // HTTP allows empty lines between requests.
        if !bytes.trim_ascii().is_empty() && matches!(self.progress.phase(), Phase::New | Phase::Idle) {
            self.progress.enter(Phase::Midway);
        }
        self.silence.as_mut().reset(Instant::now() + self.timeout);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Otherwise the client would see a reset, and no end.
        self.consume();
        if self.progress.is_evicted() && matches!(self.progress.phase(), Phase::New | Phase::Midway) {
            let message = format!("the API has {MOST_CONNECTIONS} connections, which is the most: close some");
            self.dismiss("503 Service Unavailable", &message);
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let before = into.filled().len();
        if this.progress.phase() == Phase::Answering {
            // The flush that ends this phase wakes the task.
            return Poll::Pending;
        }
        if !this.held_back.is_empty() {
            let count = this.held_back.len().min(into.remaining());
            into.put_slice(this.held_back.drain(..count).as_slice());
        } else if this.poll_take(task, into)?.is_ready() {
            if let Some(last @ 1..) = into.filled()[before..].iter().rposition(|byte| !byte.is_ascii_whitespace()) {
                this.held_back.extend(&into.filled()[before + last..]);
                into.set_filled(before + last);
            }
        } else if this.progress.phase() == Phase::Midway && this.silence.as_mut().poll(task).is_ready() {
            let message = format!("the rest of the request did not come within {:?}: send it whole", this.timeout);
            this.dismiss("408 Request Timeout", &message);
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
        } else {
            return Poll::Pending;
        }
        this.deliver(&into.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_dismissed {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        // The process may end right after this answer. With more held back, a later request is among those bytes.
        if self.progress.phase() == Phase::Answering && self.held_back.is_empty() {
            self.consume();
        }
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    /// hyper calls this once it has written all that it had.
    fn poll_flush(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.progress.phase() == Phase::Answering {
            self.progress.enter(Phase::Idle);
            task.waker().wake_by_ref();
        } else if self.progress.phase() == Phase::Working {
            // It reads nothing while a request is served.
            self.progress.caller().watch(&self.stream, self.unread, task);
        }
        Poll::Ready(Ok(()))
    }

    /// A client that is refused early may still be writing, and a closed socket would fail that before it has read
    /// the answer. So what it sends is dropped until it ends, or the time is up (RFC 9112, section 9.6).
    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.progress.phase() != Phase::Closing {
            self.progress.enter(Phase::Closing);
        }
        self.consume();
        ready!(Pin::new(&mut self.stream).poll_shutdown(task))?;
        let mut room = [0; 4096];
        while self.silence.as_mut().poll(task).is_pending() {
            let mut dropped = ReadBuf::new(&mut room);
            ready!(Pin::new(&mut self.stream).poll_read(task, &mut dropped))?;
            if dropped.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}
