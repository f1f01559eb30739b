//! Ties the three pipes of the guest's own command to the monitor: over vsock, or through its ports in a guest that has none.
//!
//! A restore or a fork ends every connection, and the streams must go on without a byte lost or doubled. So each side keeps
//! what it has sent until the other has confirmed it. [`crate::protocol`] has the messages.

use core::ops::Range;

use rustix::event::PollFlags;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, read};
use rustix::net::{self, AddressFamily, SendFlags};
use rustix::pipe::{PipeFlags, pipe_with};

use crate::protocol::*;
use crate::sys::{self, Error, HOST_CID, Ports};
use crate::{frame, terminal};

/// A call fails if it meets a restore, or a monitor that is still busy with the earlier connection.
const TRIES: u32 = 100;

fn connect(port: u32) -> Option<OwnedFd> {
    for _ in 0..TRIES {
        let socket = sys::stream_socket(AddressFamily::VSOCK).ok()?;
        match net::connect(&socket, &sys::vsock_address(HOST_CID, port)) {
            Err(Errno::TIMEDOUT | Errno::CONNRESET) => sys::sleep(50),
            result => return result.ok().map(|()| socket),
        }
    }
    None
}

/// Returns the command's ends of the pipes, and ours of its two outputs. Input gets a process.
pub fn start(ports: Ports, terminal: &OwnedFd) -> sys::Result<([OwnedFd; 3], Outputs)> {
    terminal::make_raw(terminal)?;
    let pipe = || pipe_with(PipeFlags::CLOEXEC);
    let (stdin, feed) = pipe()?;
    if sys::fork()?.is_none() {
        sys::close_all_but([terminal.as_fd(), feed.as_fd()]);
        let forwarded = match connect(INPUT_PORT) {
            Some(monitor) => forward_input(monitor, &feed),
            None => forward_input_of_ports(ports, terminal, &feed),
        };
        sys::exit(forwarded.is_err().into());
    }
    drop(feed);
    let ((from_stdout, stdout), (from_stderr, stderr)) = (pipe()?, pipe()?);
    let (pipes, chunk) = ([from_stdout, from_stderr].map(Some), sys::bytes(CHUNK_HEADER + LONGEST_CHUNK)?);
    Ok((
        [stdin, stdout, stderr],
        Outputs { pipes, ports, monitor: connect(OUTPUT_PORT), chunk, number: 0, unsent: None },
    ))
}

fn forward_input(mut monitor: OwnedFd, pipe: &OwnedFd) -> sys::Result {
    let (room, mut taken) = (sys::bytes(LONGEST_CHUNK)?, 0u64);
    loop {
        let mut count = [0; 4];
        let asked =
            sys::write_all(&monitor, &taken.to_le_bytes()).and_then(|()| frame::read_exactly(&monitor, &mut count));
        let bytes = &mut room[..(u32::from_le_bytes(count) as usize).min(LONGEST_CHUNK)];
        match asked.and_then(|()| frame::read_exactly(&monitor, bytes)) {
            Ok(()) if bytes.is_empty() => return Ok(()),
            Ok(()) => taken += sys::write_all(pipe, bytes).map(|()| bytes.len() as u64)?,
            Err(_) => monitor = connect(INPUT_PORT).ok_or(Error(Errno::NOTCONN))?,
        }
    }
}

fn forward_input_of_ports(ports: Ports, doorbell: &OwnedFd, pipe: &OwnedFd) -> sys::Result {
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
                sys::write_all(pipe, bytes)?;
            }
        }
    }
}

/// Passes the output on, a chunk at a time. On vsock it never waits for the monitor, so process 1 stays free.
pub struct Outputs {
    /// Those that are still open.
    pipes: [Option<OwnedFd>; 2],
    ports: Ports,
    monitor: Option<OwnedFd>,
    chunk: &'static mut [u8],
    /// How many chunks the monitor has confirmed.
    number: u64,
    /// Of a chunk that it has not.
    unsent: Option<Range<usize>>,
}

impl Outputs {
    /// What to wait for before [`Self::advance`].
    pub fn wanted(&self) -> [(Option<BorrowedFd<'_>>, PollFlags); 2] {
        let monitor = self.monitor.as_ref().map(AsFd::as_fd);
        match &self.unsent {
            Some(left) => [monitor, None].map(|it| (it, if left.is_empty() { PollFlags::IN } else { PollFlags::OUT })),
            None => self.pipes.each_ref().map(|pipe| (pipe.as_ref().map(AsFd::as_fd), PollFlags::IN)),
        }
    }

    pub fn advance(&mut self, ready: [bool; 2]) {
        if self.unsent.is_some() {
            return if ready[0] {
                self.deliver()
            };
        }
        // They take turns, so that neither holds the other back.
        let Some(stream) = [0, 1].map(|it| it ^ (self.number & 1) as usize).into_iter().find(|&it| ready[it]) else {
            return;
        };
        let count = self.pipes[stream].as_ref().map_or(Ok(0), |pipe| read(pipe, &mut self.chunk[CHUNK_HEADER..]));
        let Ok(count @ 1..) = count else { return self.pipes[stream] = None };
        self.chunk[..CHUNK_HEADER]
            .copy_from_slice(&Chunk { number: self.number, stream: stream as u8, len: count as u32 }.to_bytes());
        self.unsent = Some(0..CHUNK_HEADER + count);
        self.deliver();
    }

    fn deliver(&mut self) {
        let Some(left) = &mut self.unsent else { return };
        let is_confirmed = match &self.monitor {
            None => {
                let stream = Chunk::from_bytes(self.chunk.first_chunk().expect("it has a header")).stream;
                self.ports.write(if stream == 0 { STDOUT } else { STDERR }, &self.chunk[CHUNK_HEADER..left.end]);
                Ok(true)
            }
            Some(monitor) if Range::is_empty(left) => frame::read_exactly(monitor, &mut [0]).map(|()| true),
            Some(monitor) => {
                let sent = net::send(monitor, &self.chunk[left.clone()], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
                sent.map(|count| left.start += count).map(|()| false).map_err(Error)
            }
        };
        match is_confirmed {
            Ok(true) => (self.unsent, self.number) = (None, self.number + 1),
            Ok(false) | Err(Error(Errno::AGAIN)) => {}
            Err(_) => {
                (self.monitor, left.start) = (None, 0);
                self.monitor = connect(OUTPUT_PORT);
                self.monitor.is_none().then(|| self.deliver());
            }
        }
    }

    /// Returns once the monitor has all of it.
    pub fn finish(&mut self) {
        while self.unsent.is_some() || self.pipes.iter().any(Option::is_some) {
            self.advance(sys::wait_for(self.wanted(), None));
        }
    }
}
