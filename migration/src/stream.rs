//! Frames on a connection. All that is read is untrusted.
//!
//! A frame has three little-endian words of 32 bits: the length of its message, the length of its payload, and the CRC-32 of
//! those two words and all that follows. The message is JSON: `{"Ok": ...}`, or `{"Err": "cause"}` from a side that gives up.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use crc32fast::Hasher;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::courtesy::Courtesy;
use crate::{Connection, Halt};

const HEADER: usize = 12;
const LONGEST_MESSAGE: usize = 64 << 10;
/// A block of memory, or a piece of a disk.
pub(crate) const BULK: usize = 2 << 20;
/// The state of the largest machine.
pub(crate) const STATE: usize = 1 << 30;
/// What is read or written at a time. A shorter payload goes out together with its message.
const STRIDE: usize = 64 << 10;
const LONGEST_CAUSE: usize = 2000;
/// For the last frame on a stream that has failed.
const BRIEF: Duration = Duration::from_secs(1);

/// Why the other side has given up.
#[derive(Debug)]
pub(crate) struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, to: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // It may reach a terminal.
        let words = self.0.chars().take(LONGEST_CAUSE).map(|letter| if letter.is_control() { ' ' } else { letter });
        write!(to, "the other side says: {}", String::from_iter(words))
    }
}

impl std::error::Error for Refusal {}

#[derive(Debug, thiserror::Error)]
#[error("the connection has been closed")]
pub(crate) struct Closed;

pub(crate) fn broken(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Closed.into(),
        _ => error.into(),
    }
}

/// One connection of a migration.
pub struct Stream {
    connection: Connection,
    buffer: Vec<u8>,
    pub(crate) longest_payload: usize,
    /// With it, it gives way after each stride.
    pub(crate) courtesy: Option<Courtesy>,
    /// A frame has been written in part.
    is_torn: bool,
}

impl Stream {
    pub(crate) fn new(connection: Connection, longest_payload: usize) -> Self {
        Self { connection, buffer: Vec::new(), longest_payload, courtesy: None, is_torn: false }
    }

    pub(crate) fn wait_for(&mut self, silence: Duration) {
        self.connection.patience().silence = silence;
    }

    pub(crate) fn wait_until(&mut self, halt: Halt) {
        self.connection.patience().halt = halt;
    }

    /// A payload has up to 2 MiB.
    pub fn send(&mut self, message: &impl Serialize, payload: &[u8]) -> Result<()> {
        ensure!(!(self.connection.patience().halt)(), "the migration has been given up");
        self.write(&Ok(message), payload)
    }

    fn write<T: Serialize>(&mut self, message: &Result<T, &str>, payload: &[u8]) -> Result<()> {
        ensure!(!self.is_torn, "the connection has failed");
        ensure!(payload.len() <= self.longest_payload, "{} bytes are too many for one frame", payload.len());
        let mut head = vec![0; HEADER];
        serde_json::to_writer(&mut head, message)?;
        let lengths = [head.len() - HEADER, payload.len()].map(|length| (length as u32).to_le_bytes());
        let mut sum = Hasher::new();
        for part in [lengths.as_flattened(), &head[HEADER..]].into_iter().chain(payload.chunks(4 * STRIDE)) {
            sum.update(part);
            (part.len() >= STRIDE).then(|| self.give_way());
        }
        head[..HEADER].copy_from_slice([lengths[0], lengths[1], sum.finalize().to_le_bytes()].as_flattened());
        let (first, rest) = payload.split_at(if payload.len() < STRIDE { payload.len() } else { 0 });
        head.extend(first);
        self.is_torn = true;
        for part in [&head[..]].into_iter().chain(rest.chunks(STRIDE)) {
            self.connection.write_all(part).and_then(|()| self.connection.flush()).map_err(broken)?;
            self.give_way();
        }
        self.is_torn = false;
        Ok(())
    }

    fn give_way(&mut self) {
        self.courtesy.iter_mut().for_each(Courtesy::give_way);
    }

    /// The next message, and its payload. It fails with the other side's cause if that has given up.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<(T, &[u8])> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let received = self.receive_into(&mut buffer).map(|(message, payload)| (message, payload.len()));
        self.buffer = buffer;
        received.map(|(message, length)| (message, &self.buffer[..length]))
    }

    /// The same, with the payload at the start of a `buffer` that can outlast the stream's next use.
    pub(crate) fn receive_into<'b, T: DeserializeOwned>(&mut self, buffer: &'b mut Vec<u8>) -> Result<(T, &'b [u8])> {
        let mut header = [[0; 4]; 3];
        let (first, rest) = header.as_flattened_mut().split_at_mut(3);
        self.connection.read_exact(first).map_err(broken)?;
        // So starts a record of TLS. As a length it would be too long.
        ensure!(!matches!(first, [20..=23, 3, 1..=3]), "the other side uses TLS, and this one does not");
        self.connection.read_exact(rest).map_err(broken)?;
        let [message, payload, _] = header.map(|word| u32::from_le_bytes(word) as usize);
        ensure!(
            message <= LONGEST_MESSAGE && payload <= self.longest_payload,
            "the other side is no Bellows, or has sent a frame that is too long"
        );
        let (mut text, mut sum) = (vec![0; message], Hasher::new());
        self.connection.read_exact(&mut text).map_err(broken)?;
        [header[..2].as_flattened(), &text].iter().for_each(|part| sum.update(part));
        // The buffer grows only as the bytes come.
        for start in (0..payload).step_by(STRIDE) {
            let end = payload.min(start + STRIDE);
            buffer.resize(end.max(buffer.len()), 0);
            self.connection.read_exact(&mut buffer[start..end]).map_err(broken)?;
            sum.update(&buffer[start..end]);
            self.give_way();
        }
        ensure!(sum.finalize().to_le_bytes() == header[2], "a frame has been damaged on its way");
        let message: Result<T, String> = serde_json::from_slice(&text).context("the other side breaks the protocol")?;
        Ok((message.map_err(Refusal)?, &buffer[..payload]))
    }

    /// Tells the other side why this one gives up, if that takes no time.
    pub(crate) fn refuse(&mut self, cause: &str) {
        self.be_brief();
        let _ = self.write::<()>(&Err(&String::from_iter(cause.chars().take(LONGEST_CAUSE))), &[]);
    }

    /// Why the other side has given up, if it has just said so. What it has said before that is skipped.
    pub(crate) fn last_words(&mut self) -> Option<Error> {
        self.be_brief();
        let start = Instant::now();
        let error = std::iter::from_fn(|| (start.elapsed() < 2 * BRIEF).then(|| self.receive::<IgnoredAny>().err()));
        error.flatten().next().filter(|error| error.is::<Refusal>())
    }

    fn be_brief(&mut self) {
        self.wait_until(std::sync::Arc::new(|| false));
        self.wait_for(BRIEF);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;
    use std::sync::Arc;

    use super::*;
    use crate::Security;

    #[test]
    fn last_words_are_heard_behind_what_was_on_its_way() {
        let [mut ours, mut theirs] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
            Stream::new(Connection::new(socket.into(), &Security::Plain, Arc::new(|| false), BRIEF).unwrap(), BULK)
        });
        theirs.send(&"Disks", &[]).and_then(|()| theirs.send(&1, &[7; 100])).unwrap();
        theirs.refuse("no more");
        assert_eq!(ours.last_words().unwrap().to_string(), "the other side says: no more");
    }
}
