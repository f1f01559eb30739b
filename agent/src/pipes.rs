//! Ties a command's three pipes to the monitor's ports.

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::read;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::protocol::{END_OF_INPUT, INPUT, INPUT_COUNT, STDERR, STDOUT};
use crate::sys::{self, Ports};
use crate::terminal;

/// Returns the command's ends of the pipes, and ours of its two outputs. Input gets a process.
pub fn start(ports: Ports, terminal: &OwnedFd) -> sys::Result<([OwnedFd; 3], Outputs)> {
    terminal::make_raw(terminal)?;
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (stdin, feed) = pipe()?;
    if sys::fork()?.is_none() {
        drop(stdin);
        sys::exit(forward_input(ports, terminal, feed).is_err().into());
    }
    drop(feed);
    let ((from_stdout, stdout), (from_stderr, stderr)) = (pipe()?, pipe()?);
    let output = |pipe, port| Some(Output { pipe, ports, port });
    Ok(([stdin, stdout, stderr], Outputs([output(from_stdout, STDOUT), output(from_stderr, STDERR)])))
}

fn forward_input(ports: Ports, doorbell: &OwnedFd, pipe: OwnedFd) -> sys::Result {
    let mut buffer = [0; 4096];
    loop {
        let mut count = [0; 4];
        ports.read(INPUT_COUNT, &mut count);
        match u32::from_le_bytes(count) {
            END_OF_INPUT => return Ok(()),
            0 => _ = read(doorbell, &mut buffer)?,
            count => {
                let bytes = &mut buffer[..(count as usize).min(4096)];
                ports.read(INPUT, bytes);
                sys::write_all(&pipe, bytes)?;
            }
        }
    }
}

struct Output {
    pipe: OwnedFd,
    ports: Ports,
    port: u16,
}

impl Output {
    /// Passes on what waits, and says whether more can come.
    fn pass_on(&self) -> bool {
        let mut buffer = [0; 4096];
        let count = read(&self.pipe, &mut buffer).unwrap_or(0);
        self.ports.write(self.port, &buffer[..count]);
        count > 0
    }
}

/// The output pipes that are still open.
#[derive(Default)]
pub struct Outputs([Option<Output>; 2]);

impl Outputs {
    /// Waits for output or for `other`, passes the output on, and says whether `other` can be read.
    fn step(&mut self, other: Option<BorrowedFd<'_>>) -> bool {
        let [stdout, stderr] = self.0.each_ref().map(|open| open.as_ref().map(|output| output.pipe.as_fd()));
        let [ready @ .., other] = wait_for_input([stdout, stderr, other]);
        for (open, is_ready) in self.0.iter_mut().zip(ready) {
            open.take_if(|output| is_ready && !output.pass_on());
        }
        other
    }

    pub fn forward_until(&mut self, readable: BorrowedFd<'_>) {
        while !self.step(Some(readable)) {}
    }

    pub fn finish(&mut self) {
        while self.0.iter().any(Option::is_some) {
            self.step(None);
        }
    }
}

/// Waits until one of those that are there can be read, and says which can.
fn wait_for_input(fds: [Option<BorrowedFd<'_>>; 3]) -> [bool; 3] {
    let Some(any) = fds.into_iter().flatten().next() else { return [false; 3] };
    let mut polls = fds.map(|fd| PollFd::from_borrowed_fd(fd.unwrap_or(any), PollFlags::IN));
    let _ = poll(&mut polls, None);
    core::array::from_fn(|place| fds[place].is_some() && !polls[place].revents().is_empty())
}
