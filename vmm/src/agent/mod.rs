//! The host's side of a request to the guest's agent. All that comes back is the guest's word, and may be anything.

mod command;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bellows_agent::frame::{self, Kind, LONGEST, LONGEST_REQUEST};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

pub(crate) use command::{Command, Outcome, check_variable};

/// How often a wait looks whether anybody is left to wait for.
const GLANCE: Duration = Duration::from_millis(200);
/// Of each output that is kept in memory.
pub(crate) const MOST_KEPT: usize = 16 << 20;

/// A request's settings, or a job's.
#[derive(Clone, Default)]
pub(crate) struct Settings(Vec<u8>);

impl Settings {
    pub(crate) fn add(&mut self, name: &str, value: impl AsRef<OsStr>) -> Result<&mut Self> {
        let value = value.as_ref();
        ensure!(!value.as_bytes().contains(&0), "{value:?} has a zero byte, which no program can be given");
        self.0.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
        ensure!(
            self.0.len() <= LONGEST_REQUEST,
            "a command and its environment can have {LONGEST_REQUEST} bytes at most"
        );
        Ok(self)
    }

    pub(crate) fn add_if(&mut self, is_so: bool, name: &str) -> Result<&mut Self> {
        if is_so { self.add(name, "1") } else { Ok(self) }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// How a request has ended.
#[derive(Clone, Copy)]
pub(crate) struct End {
    pub(crate) status: u8,
    pub(crate) has_timed_out: bool,
}

pub(crate) enum Event<'a> {
    /// 0 for standard output and 1 for standard error, with some bytes of that.
    Output(usize, &'a [u8]),
    WantsInput,
    End(End),
}

/// A connection to the agent, for one request.
pub(crate) struct Session {
    pub(crate) socket: UnixStream,
    room: Vec<u8>,
}

/// A message of the guest's, fit for a terminal.
pub(crate) fn quoted(message: &str) -> anyhow::Error {
    anyhow!("in the guest: {}", message.replace(char::is_control, "?"))
}

fn lost(error: bellows_agent::Error) -> anyhow::Error {
    match error.0 {
        Errno::PROTO => anyhow!("the guest's answer is none that its agent gives"),
        _ => anyhow!("the guest has ended, or has been rolled back, before it was done"),
    }
}

impl Session {
    pub(crate) fn begin(socket: UnixStream, kind: Kind, settings: &Settings) -> Self {
        let session = Self { socket, room: vec![0; LONGEST] };
        session.send(kind, &settings.0);
        session
    }

    /// The next event says why, if it fails.
    pub(crate) fn send(&self, kind: Kind, payload: &[u8]) {
        let _ = frame::send(&self.socket, kind, payload);
    }

    pub(crate) fn next(&mut self) -> Result<Event<'_>> {
        Ok(match frame::receive(&self.socket, &mut self.room).map_err(lost)? {
            (Kind::Stdout, bytes) => Event::Output(0, bytes),
            (Kind::Stderr, bytes) => Event::Output(1, bytes),
            (Kind::WantsInput, _) => Event::WantsInput,
            (Kind::Exit, &[status, late]) => Event::End(End { status, has_timed_out: late != 0 }),
            (Kind::Failed, why) => return Err(quoted(&String::from_utf8_lossy(why))),
            _ => return Err(lost(Errno::PROTO.into())),
        })
    }

    /// Gives the request all of `input`, and `output` what comes back, for as long as it `is_awaited`.
    pub(crate) fn finish(
        mut self,
        input: &[u8],
        is_awaited: impl Fn() -> bool,
        mut output: impl FnMut(usize, &[u8]),
    ) -> Result<End> {
        let (mut input, glance) =
            (input.chunks(LONGEST).chain([&[][..]]), Timespec::try_from(GLANCE).map_err(io::Error::other)?);
        while is_awaited() {
            if poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&glance)) == Ok(1) {
                match self.next()? {
                    Event::Output(stream, bytes) => output(stream, bytes),
                    Event::WantsInput => input.next().into_iter().for_each(|bytes| self.send(Kind::Stdin, bytes)),
                    Event::End(end) => return Ok(end),
                }
            }
        }
        bail!("the guest has ended before it was done")
    }
}
