//! What a client and the agent say on a connection: frames of a kind, four bytes of length, and a payload.
//!
//! `docs/api.md` describes them for clients, so the numbers stay.

use core::ffi::CStr;

use rustix::fd::AsFd;
use rustix::io::Errno;

use crate::sys::{self, Result};
use crate::text::{shown, strings};

/// The bytes before a payload.
pub const HEADER: usize = 5;
/// Of a request's settings.
pub const LONGEST_REQUEST: usize = 1 << 20;
/// Of any other payload but a file's [`Kind::Data`].
pub const LONGEST: usize = 64 << 10;
/// The status of a command whose time was up, as that of `timeout`.
pub const TIMED_OUT: u8 = 124;

macro_rules! kinds {
    ($($(#[$about:meta])* $kind:ident = $number:literal,)*) => {
        /// What a frame is.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind { $($(#[$about])* $kind = $number,)* }

        impl Kind {
            fn of(number: u8) -> Option<Self> {
                match number { $($number => Some(Self::$kind),)* _ => None }
            }
        }
    };
}

kinds! {
    /// The request to run a command. Like the next five it comes first, and holds the settings.
    Exec = 1,
    /// To take a tree to `path`, or to `name` in there if that is a folder.
    Put = 2,
    /// To send the tree at `path`.
    Get = 3,
    /// To send `count` bytes of the file at `path` from `offset` on, as output.
    Read = 4,
    /// To write the input to the file at `path`.
    Write = 5,
    /// To answer once the guest's own command runs. With `early`, that starts when the input ends.
    Start = 6,
    /// Input, or with no payload its end.
    Stdin = 7,
    /// A signal's number, for the command's process group.
    Signal = 8,
    /// The terminal's rows and columns, in two bytes each.
    Window = 9,
    /// Standard output, or all that a terminal shows.
    Stdout = 16,
    /// Standard error.
    Stderr = 17,
    /// The client may send one more frame of input.
    WantsInput = 18,
    /// The last one: the status, and 1 if the command's time was up.
    Exit = 19,
    /// The last one: why the request has failed.
    Failed = 20,
    /// Opens a folder of a tree. Like the next two it holds a mode, a time and a name.
    Folder = 32,
    /// Opens a file.
    File = 33,
    /// A symbolic link, with its target after the name.
    Link = 34,
    /// Part of a file.
    Data = 35,
    /// Closes a file or a folder.
    End = 36,
    /// Stands for a device, a socket or a FIFO.
    Skipped = 37,
}

/// The start of a frame.
pub fn header(kind: Kind, len: usize) -> [u8; HEADER] {
    let [a, b, c, d] = (len as u32).to_le_bytes();
    [kind as u8, a, b, c, d]
}

/// One whole frame.
pub fn send(to: impl AsFd, kind: Kind, payload: &[u8]) -> Result {
    let mut short = [0; 512];
    short[..HEADER].copy_from_slice(&header(kind, payload.len()));
    let (first, rest) = payload.split_at(payload.len().min(short.len() - HEADER));
    short[HEADER..][..first.len()].copy_from_slice(first);
    sys::write_all(&to, &short[..HEADER + first.len()]).and_then(|()| sys::write_all(&to, rest))
}

/// Fills `bytes`. The connection's end is an error.
pub fn read_exactly(from: impl AsFd, bytes: &mut [u8]) -> Result {
    if sys::fill(from, bytes)? == bytes.len() { Ok(()) } else { Err(Errno::CONNRESET.into()) }
}

/// The next frame's kind, and the length of its payload.
pub fn read_header(from: impl AsFd) -> Result<(Kind, usize)> {
    let mut bytes = [0; HEADER];
    read_exactly(from, &mut bytes)?;
    Ok(parse_header(&bytes).ok_or(Errno::PROTO)?)
}

/// The same from its bytes.
pub fn parse_header(&[kind, ref len @ ..]: &[u8; HEADER]) -> Option<(Kind, usize)> {
    Some((Kind::of(kind)?, u32::from_le_bytes(*len) as usize))
}

/// The next frame, which must fit into `room`.
pub fn receive(from: impl AsFd, room: &mut [u8]) -> Result<(Kind, &[u8])> {
    let (kind, len) = read_header(&from)?;
    let payload = room.get_mut(..len).ok_or(Errno::PROTO)?;
    read_exactly(from, payload).map(|()| (kind, &*payload))
}

/// Strings of the form `name=value`, each of which ends in a zero byte. A name may repeat.
#[derive(Clone, Copy, Default)]
pub(crate) struct Settings(pub(crate) &'static [u8]);

impl Settings {
    pub(crate) fn all(self, name: &'static str) -> impl Iterator<Item = &'static CStr> {
        let has_it =
            move |it: &&CStr| it.to_bytes().strip_prefix(name.as_bytes()).is_some_and(|it| it.starts_with(b"="));
        strings(self.0).filter(has_it).map(move |setting| &setting[name.len() + 1..])
    }

    pub(crate) fn get(self, name: &'static str) -> Option<&'static CStr> {
        self.all(name).last()
    }

    pub(crate) fn has(self, name: &'static str) -> bool {
        self.get(name).is_some()
    }

    pub(crate) fn number<T: core::str::FromStr>(self, name: &'static str) -> Option<T> {
        shown(self.get(name)?).parse().ok()
    }
}
