//! Moves a file or a folder over a connection. The host and the guest both run this.
//!
//! Guarantee: whatever the sender says, the receiver writes only at the place that its own caller has named. A name on the
//! connection is one component, each is opened relative to its folder, and the host follows no link from its destination on.

mod receive;
mod send;
#[cfg(test)]
mod tests;

use core::fmt;

use rustix::fd::BorrowedFd;

use crate::sys::Error;
use crate::text::{Text, text};

pub use receive::Receiver;

/// What a transfer needs as a buffer.
pub const ROOM: usize = 256 << 10;
/// Of folders within folders.
const DEEPEST: usize = 256;
/// An entry's mode, and its time in seconds and nanoseconds, before its name.
const ENTRY: usize = 4 + 8 + 4;

/// What has been moved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Files and links.
    pub files: u64,
    /// Of the files.
    pub bytes: u64,
    /// Devices, sockets and FIFOs, which are left out.
    pub skipped: u64,
}

/// Why a transfer has ended early. It shows the details itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This side could not do that to a file.
    File(&'static str, Error),
    /// The connection has ended.
    Lost,
    /// The other side has given up, and said why in so many bytes.
    Told(usize),
    /// It has sent what no sender does.
    Malformed,
    /// There are too many folders within each other.
    TooDeep,
    /// Something of another kind has the name.
    InTheWay,
    /// The destination is a symbolic link.
    Link,
}

/// One side of a copy.
pub struct Transfer<'a> {
    peer: BorrowedFd<'a>,
    room: &'a mut [u8],
    /// The path of the present entry, for messages.
    trail: Text,
    cause: Option<Cause>,
    /// So far.
    pub tally: Tally,
}

fn cannot<E: Into<Error>>(verb: &'static str) -> impl Fn(E) -> Cause {
    move |error| Cause::File(verb, error.into())
}

fn lost(error: Error) -> Cause {
    if error.0 == rustix::io::Errno::PROTO { Cause::Malformed } else { Cause::Lost }
}

/// A path's folder and its last name. That is empty where the path ends in `.` or `..`, or is the root.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let trimmed = &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)];
    match trimmed.split_at(trimmed.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1)) {
        (_, b"" | b"." | b"..") => (path, b""),
        (b"", name) => (b".", name),
        both => both,
    }
}

impl<'a> Transfer<'a> {
    /// `room` has [`ROOM`] bytes.
    pub fn new(peer: BorrowedFd<'a>, room: &'a mut [u8]) -> Self {
        Self { peer, room, trail: text!(""), cause: None, tally: Tally::default() }
    }

    /// Does `work` on the entry `name`. After an error the trail still leads there.
    fn within(&mut self, name: &[u8], work: impl FnOnce(&mut Self) -> Result<(), Cause>) -> Result<(), Cause> {
        let before = self.trail.count_bytes();
        if before > 0 && !self.trail.to_bytes().ends_with(b"/") {
            self.trail.append(b"/");
        }
        self.trail.append(name);
        work(self).inspect(|()| self.trail.truncate(before)).inspect_err(|&cause| self.cause = Some(cause))
    }
}

impl fmt::Display for Transfer<'_> {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = &*self.trail;
        match self.cause {
            None => Ok(()),
            Some(Cause::File(verb, error)) => write!(to, "cannot {verb} {path:?}: {error}"),
            Some(Cause::Lost) => write!(to, "the connection has ended at {path:?}"),
            Some(Cause::Told(len)) => self.room[..len].utf8_chunks().try_for_each(|part| to.write_str(part.valid())),
            Some(Cause::Malformed) => write!(to, "what has come for {path:?} is no file or folder"),
            Some(Cause::TooDeep) => write!(to, "a folder lies more than {DEEPEST} levels deep, in {path:?}"),
            Some(Cause::Link) => {
                write!(to, "{path:?} is a symbolic link, which a guest may have made: name what it leads to")
            }
            Some(Cause::InTheWay) => write!(to, "cannot write {path:?}: something of another kind has that name"),
        }
    }
}
