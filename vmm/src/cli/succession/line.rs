//! What passes between a keeper and its present successor. Each message arrives whole, so the line can change hands.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use bellows_confine::broker::Channel;
use bellows_confine::process::output_failed;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::cli::console_socket::Stream;
use crate::vm::job::Pipes;

/// What one message holds.
const PIECE: usize = 8 << 10;

#[derive(Deserialize, Serialize)]
enum Message {
    /// None mean its end.
    Input(#[serde(with = "hex")] Vec<u8>),
    Stdout(#[serde(with = "hex")] Vec<u8>),
    Stderr(#[serde(with = "hex")] Vec<u8>),
    /// The exit status, or the cause of a failure.
    Ended(Result<u8, String>),
}

/// One end.
pub(in crate::cli) struct Line(pub(super) Channel);

pub(super) struct Writer(Arc<Line>, Stream);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        let message =
            if self.1 == Stream::Stdout { Message::Stdout(piece.into()) } else { Message::Stderr(piece.into()) };
        self.0.0.send(&message).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// For the keeper.
impl Line {
    /// Says whether there was room within `patience`. A line that is closed drops the input.
    pub(in crate::cli) fn offer_input(&self, bytes: &[u8], patience: Duration) -> bool {
        let has_room = self.wait(PollFlags::OUT, Timespec::try_from(patience).ok().as_ref());
        let pieces = bytes.chunks(PIECE).chain(bytes.is_empty().then_some(bytes));
        pieces.filter(|_| has_room).for_each(|piece| _ = self.0.send(&Message::Input(piece.into())));
        has_room
    }

    /// Passes the guest's output on until it ends, and returns its exit status.
    pub(in crate::cli) fn relay(&self, [mut stdout, mut stderr]: Pipes) -> Result<u8> {
        loop {
            let (to, bytes) = match self.0.receive() {
                Ok((Message::Stdout(bytes), _)) => (&mut stdout, bytes),
                Ok((Message::Stderr(bytes), _)) => (&mut stderr, bytes),
                Ok((Message::Ended(ending), _)) => return ending.map_err(|cause| anyhow!(cause)),
                // Linux says so once, and before the last words, of a process that has left input unread.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                _ => bail!("the monitor that has run the guest since its rollback or upgrade has been killed"),
            };
            to.write_all(&bytes).and_then(|()| to.flush()).unwrap_or_else(output_failed);
        }
    }
}

/// For a successor.
impl Line {
    fn wait(&self, events: PollFlags, timeout: Option<&Timespec>) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, events)], timeout)) == Ok(1)
    }

    pub(super) fn writer(self: &Arc<Self>, stream: Stream) -> Writer {
        Writer(self.clone(), stream)
    }

    pub(super) fn await_input(&self) {
        self.wait(PollFlags::IN, None);
    }

    /// `None` if the keeper has gone.
    pub(super) fn take_input(&self) -> Option<Vec<u8>> {
        if let Ok((Message::Input(bytes), _)) = self.0.receive() { Some(bytes) } else { None }
    }

    pub(super) fn await_keepers_end(&self) {
        // With no events asked for, only its end counts.
        self.wait(PollFlags::empty(), None);
    }

    pub(super) fn finish(&self, ending: Result<u8, String>) {
        let _ = self.0.send(&Message::Ended(ending));
    }
}
