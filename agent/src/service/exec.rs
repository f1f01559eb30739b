//! Runs one further command for a client.
//!
//! It never waits for the client or the command alone, so a signal and a timeout take effect whatever either leaves unread.

use core::ops::Range;

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{Errno, fcntl_dupfd_cloexec, ioctl_fionread, read, write};
use rustix::net::{SendFlags, send};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, setsid, waitpid};

use crate::frame::{self, HEADER, Kind, LONGEST, TIMED_OUT};
use crate::job::Job;
use crate::{sys, terminal};

/// Ctrl-D.
const END_OF_FILE: u8 = 4;

/// Ours of the command's three streams, or `None` once one is closed.
type Ends = [Option<OwnedFd>; 3];

/// The command's streams, and our ends of them. A terminal has one output.
fn streams(job: Job) -> sys::Result<([OwnedFd; 3], Ends)> {
    let twin = |it: &OwnedFd| fcntl_dupfd_cloexec(it, 0);
    let (theirs, ours) = if job.terminal().is_some() {
        let (ours, theirs) = terminal::open_pair()?;
        ([twin(&theirs)?, twin(&theirs)?, theirs], [Some(twin(&ours)?), Some(ours), None])
    } else {
        let pipe = || pipe_with(PipeFlags::CLOEXEC);
        let (stdin, stdout, stderr) = (pipe()?, pipe()?, pipe()?);
        ([stdin.0, stdout.1, stderr.1], [stdin.1, stdout.0, stderr.0].map(Some))
    };
    ours.iter().flatten().try_for_each(|end| fcntl_setfl(end, OFlags::NONBLOCK))?;
    Ok((theirs, ours))
}

struct Session<'c> {
    /// `None` once it has gone. The command then gets a hang-up, and its output is dropped.
    client: Option<BorrowedFd<'c>>,
    child: Pid,
    ends: Ends,
    is_on_terminal: bool,
    /// A frame for the client, and the part of it that is left.
    outbox: (&'static mut [u8], Range<usize>),
    /// The same for the command's input.
    inbox: (&'static mut [u8], Range<usize>),
    is_input_owed: bool,
}

impl Session<'_> {
    /// A child that has yet to make its group is alone.
    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(self.child, signal).or_else(|_| kill_process(self.child, signal));
    }

    fn lose_client(&mut self) {
        (self.client, self.ends[0], self.outbox.1, self.inbox.1) = (None, None, 0..0, 0..0);
        self.signal(Signal::HUP);
    }

    /// Its payload is in place.
    fn post(&mut self, kind: Kind, len: usize) {
        self.outbox.0[..HEADER].copy_from_slice(&frame::header(kind, len));
        self.outbox.1 = 0..self.client.map_or(0, |_| HEADER + len);
    }

    fn send(&mut self, flags: SendFlags) {
        let (Some(client), (bytes, left)) = (self.client, &mut self.outbox) else { return };
        match send(client, &bytes[left.clone()], flags | SendFlags::NOSIGNAL) {
            Ok(count) => left.start += count,
            Err(Errno::AGAIN) => {}
            Err(_) => self.lose_client(),
        }
    }

    fn flush(&mut self) {
        while !self.outbox.1.is_empty() {
            self.send(SendFlags::empty());
        }
    }

    /// Posts what output 1 or 2 has, and says how much that was. The outbox must be empty.
    fn take_output(&mut self, stream: usize) -> usize {
        match self.ends[stream].as_ref().map(|end| read(end, &mut self.outbox.0[HEADER..])) {
            Some(Ok(count @ 1..)) => {
                self.post(if stream == 1 { Kind::Stdout } else { Kind::Stderr }, count);
                return count;
            }
            Some(Err(Errno::AGAIN)) => {}
            _ => self.ends[stream] = None,
        }
        0
    }

    fn give_input(&mut self) {
        let (bytes, left) = &mut self.inbox;
        match self.ends[0].as_ref().map(|end| write(end, &bytes[left.clone()])) {
            Some(Ok(count)) => left.start += count,
            Some(Err(Errno::AGAIN)) => {}
            _ => (self.ends[0], *left) = (None, 0..0),
        }
        self.is_input_owed = Range::is_empty(left) && self.ends[0].is_some();
    }

    /// A client sends each frame whole.
    fn hear(&mut self, client: BorrowedFd<'_>) -> sys::Result {
        let (kind, len) = frame::read_header(client)?;
        let mut short = [0; 4];
        let room = if kind == Kind::Stdin && self.inbox.1.is_empty() { &mut *self.inbox.0 } else { &mut short };
        frame::read_exactly(client, room.get_mut(..len).ok_or(Errno::PROTO)?)?;
        match (kind, len, short) {
            (Kind::Stdin, ..) if !self.inbox.1.is_empty() => return Err(Errno::PROTO.into()),
            (Kind::Stdin, 0, _) => {
                // The first may only end a line.
                self.ends[0].take().filter(|_| self.is_on_terminal).inspect(|end| _ = write(end, &[END_OF_FILE; 2]));
            }
            (Kind::Stdin, ..) => self.inbox.1 = 0..self.ends[0].as_ref().map_or(0, |_| len),
            (Kind::Signal, 1, [number, ..]) => {
                Signal::from_named_raw(number.into()).into_iter().for_each(|it| self.signal(it))
            }
            (Kind::Window, 4, [a, b, c, d]) => {
                let (rows, columns) = (u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d]));
                self.ends[1].iter().for_each(|end| _ = terminal::resize(end, rows, columns));
            }
            _ => return Err(Errno::PROTO.into()),
        }
        Ok(())
    }

    /// Waits for anything, or so many milliseconds, and says whether that was a signal.
    fn step(&mut self, signals: BorrowedFd<'_>, patience: Option<u64>) -> bool {
        if self.outbox.1.is_empty() && core::mem::take(&mut self.is_input_owed) {
            self.post(Kind::WantsInput, 0);
        }
        let (is_free, end) = (self.outbox.1.is_empty(), |stream: usize| self.ends[stream].as_ref().map(AsFd::as_fd));
        let wanted = [
            (Some(signals), PollFlags::IN),
            (self.client, PollFlags::IN),
            (self.client.filter(|_| !is_free), PollFlags::OUT),
            (end(0).filter(|_| !self.inbox.1.is_empty()), PollFlags::OUT),
            (end(1).filter(|_| is_free), PollFlags::IN),
            (end(2).filter(|_| is_free), PollFlags::IN),
        ];
        let [has_signal, has_spoken, has_room, takes_input, has_output @ ..] = sys::wait_for(wanted, patience);
        if has_spoken && self.client.is_some_and(|client| self.hear(client).is_err()) {
            self.lose_client();
        }
        takes_input.then(|| self.give_input());
        has_room.then(|| self.send(SendFlags::DONTWAIT));
        // Errors go first, or much output would hold them back.
        for stream in [2, 1].into_iter().filter(|stream| has_output[stream - 1]) {
            if self.outbox.1.is_empty() && self.take_output(stream) > 0 {
                self.send(SendFlags::DONTWAIT);
            }
        }
        has_signal
    }

    /// Passes on what the command has left. A process that it has started may keep its outputs open for ever.
    fn drain(&mut self) {
        self.flush();
        for stream in [1, 2] {
            // A terminal may have more on its way than it tells.
            let held = self.ends[stream].as_ref().and_then(|end| ioctl_fionread(end).ok()).unwrap_or(0);
            let mut left = held as usize + 2 * LONGEST;
            while left > 0
                && let count @ 1.. = self.take_output(stream)
            {
                left = left.saturating_sub(count);
                self.flush();
            }
        }
    }
}

pub(super) fn run(client: BorrowedFd<'_>, job: Job) -> sys::Result {
    let (signals, (theirs, ends)) = (sys::take_signals()?, streams(job)?);
    let (outbox, inbox) = ((sys::bytes(HEADER + LONGEST)?, 0..0), (sys::bytes(LONGEST)?, 0..0));
    let Some(child) = sys::fork()? else {
        let _ = setsid();
        job.terminal().map(|(rows, columns)| terminal::take_control(&theirs[0], rows, columns));
        sys::exit(job.become_command(theirs.each_ref().map(AsFd::as_fd)))
    };
    drop(theirs);
    let (client, is_on_terminal) = (Some(client), job.terminal().is_some());
    let mut session = Session { client, child, ends, is_on_terminal, outbox, inbox, is_input_owed: true };
    let now = || sys::now() / 1_000_000;
    let (mut deadline, mut has_timed_out) =
        (job.settings.number("timeout_ms").map(|ms| now().saturating_add(ms)), false);
    let status = loop {
        if session.step(signals.as_fd(), deadline.map(|end| end.saturating_sub(now()))) {
            let _ = read(&signals, &mut [0; 128]);
            if let Some((_, status)) = waitpid(Some(child), WaitOptions::NOHANG)? {
                break sys::shell_status(status).expect("it has ended");
            }
        }
        if deadline.take_if(|end| *end <= now()).is_some() {
            has_timed_out = true;
            session.signal(Signal::KILL);
        }
    };
    session.drain();
    let end = [if has_timed_out { TIMED_OUT } else { status }, has_timed_out.into()];
    session.client.map_or(Ok(()), |client| frame::send(client, Kind::Exit, &end))
}
