//! What a monitor in another process says: its guest's console, and apart from that its log, which may
//! speak in the middle of any word.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
enum Stream {
    Console,
    Log,
}

pub(super) struct ConsoleReader {
    chunks: Receiver<(Stream, Vec<u8>)>,
    /// Of the console.
    unread: String,
    /// Both streams, as they came.
    all: String,
}

fn forward(stream: Stream, mut from: impl Read + Send + 'static, to: Sender<(Stream, Vec<u8>)>) -> io::Result<()> {
    let body = move || {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut chunk) {
            let _ = to.send((stream, chunk[..count].to_vec()));
        }
    };
    std::thread::Builder::new().spawn(body).map(drop)
}

impl ConsoleReader {
    pub(super) fn new(console: impl Read + Send + 'static, log: impl Read + Send + 'static) -> io::Result<Self> {
        let (sender, chunks) = mpsc::channel();
        forward(Stream::Console, console, sender.clone())?;
        forward(Stream::Log, log, sender)?;
        Ok(Self { chunks, unread: String::new(), all: String::new() })
    }

    /// Takes in what comes first within `time`, and says whether more can come.
    pub(super) fn listen(&mut self, time: Duration) -> bool {
        let heard = self.chunks.recv_timeout(time);
        if let Ok((stream, chunk)) = &heard {
            let text = String::from_utf8_lossy(chunk);
            self.all += &text;
            if *stream == Stream::Console {
                self.unread += &text;
            }
        }
        !matches!(heard, Err(RecvTimeoutError::Disconnected))
    }

    /// If the console has said `text`, returns what came before it.
    pub(super) fn take_until(&mut self, text: &str) -> Option<String> {
        let (before, after) = self.unread.split_once(text).map(|(before, after)| (before.into(), after.into()))?;
        self.unread = after;
        Some(before)
    }

    pub(super) fn last_words(&self) -> Vec<&str> {
        let mut lines = Vec::from_iter(self.all.lines().map(str::trim).filter(|line| !line.is_empty()));
        lines.split_off(lines.len().saturating_sub(3))
    }
}
