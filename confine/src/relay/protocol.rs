//! What a process on the emulated host asks of the relay. Both are the same binary, so nothing here has a version.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::socket::Purpose;

/// Set on the emulated host, to the socket on which the relay takes requests.
pub const RELAY_VARIABLE: &str = "BELLOWS_EMULATED";

/// Set there for a command that the user started outside, as if it were to run there.
pub const MOVED_VARIABLE: &str = "BELLOWS_MOVED";
/// Beside the relay's socket: a file on which each clone holds a shared lock.
pub const CLONES: &str = "clones";

/// Answered with a [`Reply`], and lasts until its stream ends.
#[derive(Deserialize, Serialize)]
pub enum RelayRequest {
    /// Listen at `path` outside, and connect whoever comes to `inner`.
    Listen { path: OsString, inner: OsString, purpose: Purpose },
    /// Join the rest of the stream to this socket outside.
    Connect(OsString),
    /// Copy the rest of the stream into this FIFO outside.
    Sink(OsString),
    /// Lock this file outside, alone if it is to be written, and answer questions about its content.
    Lock { path: OsString, writable: bool },
}

pub type Reply = Result<(), Refusal>;

#[derive(Deserialize, Serialize)]
pub enum Refusal {
    /// Another process listens at the path, or has the lock.
    InUse,
    Other(String),
}

pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    to.write_all(&[&(json.len() as u32).to_le_bytes()[..], &json].concat())
}

pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let (mut length, mut json) = ([0; 4], Vec::new());
    from.read_exact(&mut length)?;
    from.take(u32::from_le_bytes(length).into()).read_to_end(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}
