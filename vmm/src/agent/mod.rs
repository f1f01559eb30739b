//! The host's side of a request to the guest's agent. All that comes back is the guest's word, and may be anything.

mod command;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bellows_agent::frame::{self, Kind, LONGEST, LONGEST_REQUEST};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

pub(crate) use command::{Command, Outcome, check_variable};

/// How often a wait looks whether anybody is left to wait for.
const GLANCE: Duration = Duration::from_millis(200);
/// How long a guest may take to report a timeout. One that has lost its agent never does.
const GRACE: Duration = Duration::from_secs(10);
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

    fn get(&self, name: &str) -> Option<&str> {
        self.0.rsplit(|&byte| byte == 0).find_map(|it| str::from_utf8(it).ok()?.strip_prefix(name)?.strip_prefix('='))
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
    /// When the command's time is up, and how long the guest has been waited for since.
    overtime: Option<(Instant, Duration)>,
}

/// A message of the guest's, fit for a terminal.
pub(crate) fn quoted(message: &str) -> anyhow::Error {
    anyhow!("in the guest: {}", message.replace(char::is_control, "?"))
}

fn lost() -> anyhow::Error {
    anyhow!(
        "the guest has ended, has moved, has been rolled back or upgraded, or has run out of memory, before it was done"
    )
}

fn garbled() -> anyhow::Error {
    anyhow!("the guest's answer is none that its agent gives")
}

impl Session {
    pub(crate) fn begin(socket: UnixStream, kind: Kind, settings: &Settings) -> Self {
        let timeout = settings.get("timeout_ms").and_then(|it| it.parse().ok()).map(Duration::from_millis);
        let overtime = timeout.and_then(|it| Instant::now().checked_add(it)).map(|end| (end, Duration::ZERO));
        let mut session = Self { socket, room: vec![0; LONGEST], overtime };
        session.send(kind, &settings.0, || true);
        session
    }

    /// Repeats `step` until it has moved `len` bytes, and says whether that was in time. The guest may stop anywhere.
    fn pump(
        &mut self,
        (len, ready): (usize, PollFlags),
        is_awaited: &dyn Fn() -> bool,
        mut step: impl FnMut(&mut Self, usize) -> rustix::io::Result<usize>,
    ) -> Result<bool> {
        let (mut done, glance) = (0, Timespec::try_from(GLANCE)?);
        while done < len {
            ensure!(is_awaited(), lost());
            match step(self, done) {
                Ok(count @ 1..) => done += count,
                Err(Errno::AGAIN | Errno::INTR) => {
                    let start = Instant::now();
                    let _ = poll(&mut [PollFd::new(&self.socket, ready)], Some(&glance));
                    self.overtime.iter_mut().filter(|it| it.0 < start).for_each(|it| it.1 += start.elapsed());
                    if self.overtime.is_some_and(|it| it.1 > GRACE) {
                        return Ok(false);
                    }
                }
                _ => return Err(lost()),
            }
        }
        Ok(true)
    }

    /// The next event says why, if it fails.
    pub(crate) fn send(&mut self, kind: Kind, payload: &[u8], is_awaited: impl Fn() -> bool) {
        let (bytes, flags) =
            ([&frame::header(kind, payload.len()), payload].concat(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let _ = self
            .pump((bytes.len(), PollFlags::OUT), &is_awaited, |this, done| send(&this.socket, &bytes[done..], flags));
    }

    /// Into the start of the room.
    fn receive(&mut self, len: usize, is_awaited: &dyn Fn() -> bool) -> Result<bool> {
        ensure!(len <= self.room.len(), garbled());
        self.pump((len, PollFlags::IN), is_awaited, |this, done| {
            recv(&this.socket, &mut this.room[done..len], RecvFlags::DONTWAIT).map(|counts| counts.0)
        })
    }

    pub(crate) fn next(&mut self, is_awaited: impl Fn() -> bool) -> Result<Event<'_>> {
        let late = Ok(Event::End(End { status: frame::TIMED_OUT, has_timed_out: true }));
        if !self.receive(frame::HEADER, &is_awaited)? {
            return late;
        }
        let (kind, len) = self.room.first_chunk().and_then(frame::parse_header).ok_or_else(garbled)?;
        if !self.receive(len, &is_awaited)? {
            return late;
        }
        Ok(match (kind, &self.room[..len]) {
            (Kind::Stdout, bytes) => Event::Output(0, bytes),
            (Kind::Stderr, bytes) => Event::Output(1, bytes),
            (Kind::WantsInput, _) => Event::WantsInput,
            (Kind::Exit, &[status, late]) => Event::End(End { status, has_timed_out: late != 0 }),
            (Kind::Failed, why) => return Err(quoted(&String::from_utf8_lossy(why))),
            _ => return Err(garbled()),
        })
    }

    /// Gives the request all of `input`, and `output` what comes back, for as long as it `is_awaited`.
    pub(crate) fn finish(
        mut self,
        input: &[u8],
        is_awaited: impl Fn() -> bool,
        mut output: impl FnMut(usize, &[u8]),
    ) -> Result<End> {
        let mut input = input.chunks(LONGEST).chain([&[][..]]);
        loop {
            match self.next(&is_awaited)? {
                Event::Output(stream, bytes) => output(stream, bytes),
                Event::WantsInput => input.next().into_iter().for_each(|it| self.send(Kind::Stdin, it, &is_awaited)),
                Event::End(end) => return Ok(end),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Write;

    use super::*;

    #[test]
    fn i9_a_guest_that_stops_in_the_middle_of_a_frame_holds_nobody_for_ever() {
        let stuck = |settings: &Settings| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            theirs.write_all(&[Kind::Stdout as u8, 9, 0, 0, 0, b'a']).unwrap();
            (Session::begin(ours, Kind::Exec, settings), theirs)
        };
        let ((mut session, _guest), looks) = (stuck(&Settings::default()), Cell::new(0));
        session.send(Kind::Stdin, &vec![0; 8 << 20], || looks.replace(looks.get() + 1) < 4);
        assert!(session.finish(&[], || looks.replace(looks.get() + 1) < 9, |_, _| ()).is_err());

        let (mut session, _guest) = stuck(Settings::default().add("timeout_ms", "1").unwrap());
        session.overtime.as_mut().unwrap().1 = GRACE;
        assert!(session.finish(&[], || true, |_, _| ()).unwrap().has_timed_out);
    }
}
