//! A client's connection, which may idle for ever between requests, but not in the middle of one.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::time::{Instant, Sleep, sleep};

/// Whether a part of a request has come, and the rest has not. Relaxed, since one thread serves all connections.
#[derive(Clone, Default)]
pub(super) struct Midway(Arc<AtomicBool>);

impl Midway {
    pub(super) fn end(&self) {
        self.0.store(false, Relaxed);
    }
}

pub(super) struct Connection {
    stream: UnixStream,
    midway: Midway,
    patience: Duration,
    silence: Pin<Box<Sleep>>,
    is_dismissed: bool,
}

impl Connection {
    pub(super) fn new(stream: UnixStream, midway: Midway, patience: Duration) -> Self {
        Self { stream, midway, patience, silence: Box::pin(sleep(patience)), is_dismissed: false }
    }

    /// Answers by itself, since hyper has no answer for half of a request's head.
    fn dismiss(&mut self) -> io::Error {
        let message = format!("the rest of the request did not come within {:?}: send it whole", self.patience);
        if !std::mem::replace(&mut self.is_dismissed, true) {
            tracing::warn!("closed an API connection, since {message}");
            let body = json!({ "fault_message": message }).to_string();
            let head = "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Type: application/json";
            let _ = self.stream.try_write(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes());
        }
        io::Error::new(io::ErrorKind::TimedOut, message)
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let (before, read) = (into.filled().len(), Pin::new(&mut this.stream).poll_read(task, into));
        if read.is_ready() {
            // HTTP allows empty lines between requests.
            this.midway.0.fetch_or(!into.filled()[before..].trim_ascii().is_empty(), Relaxed);
            this.silence.as_mut().reset(Instant::now() + this.patience);
        } else if this.midway.0.load(Relaxed) && this.silence.as_mut().poll(task).is_ready() {
            return Poll::Ready(Err(this.dismiss()));
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.is_dismissed {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        Pin::new(&mut self.stream).poll_write(task, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    /// A client that is refused early may still be writing, and a closed socket would fail that before it has read
    /// the answer. So what it sends is dropped until it ends, or patience does (RFC 9112, section 9.6).
    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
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
