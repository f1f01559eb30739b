//! A job's streams on vsock. [`bellows_agent::protocol`] has the messages.
//!
//! Threads: one for each direction. Each serves one connection at a time, and ends with the device.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};

use bellows_agent::protocol::{CHUNK_HEADER, Chunk, INPUT_PORT, LONGEST_CHUNK, OUTPUT_PORT};
use bellows_confine::roles::{self, Role};

use super::Ports;

type Serve = fn(&Ports, &UnixStream) -> io::Result<()>;

/// Takes the agent's calls.
pub(in crate::vm) struct Streams(Vec<(u32, mpsc::SyncSender<UnixStream>)>);

impl Streams {
    pub(in crate::vm) fn start(job: Option<&Arc<Ports>>) -> io::Result<Self> {
        let Some(job) = job.filter(|job| job.is_on_pipes()) else { return Ok(Self(Vec::new())) };
        let start = |(port, name, serve): (u32, &str, Serve)| {
            let ((sender, calls), job) = (mpsc::sync_channel(1), job.clone());
            roles::spawn(Role::Plain, name, move || calls.iter().for_each(|agent| _ = serve(&job, &agent)))?;
            Ok((port, sender))
        };
        let both: [(_, _, Serve); 2] =
            [(OUTPUT_PORT, "job output", Ports::take_output), (INPUT_PORT, "job input", Ports::give_input)];
        both.into_iter().map(start).collect::<io::Result<_>>().map(Self)
    }

    /// `None` if the port is none of theirs.
    pub(in crate::vm) fn connect(&self, port: u32) -> Option<io::Result<UnixStream>> {
        let (_, thread) = self.0.iter().find(|stream| stream.0 == port)?;
        let hand_over =
            |(ours, theirs)| thread.try_send(ours).map(|()| theirs).map_err(|_| io::ErrorKind::WouldBlock.into());
        Some(UnixStream::pair().and_then(hand_over))
    }
}

impl Ports {
    fn take_output(&self, mut agent: &UnixStream) -> io::Result<()> {
        let (mut header, mut bytes) = ([0; CHUNK_HEADER], Vec::new());
        loop {
            agent.read_exact(&mut header)?;
            let Chunk { number, stream, len } = Chunk::from_bytes(&header);
            let output = self.outputs.as_ref().and_then(|both| both.get(usize::from(stream)));
            let output = output.filter(|_| len as usize <= LONGEST_CHUNK).ok_or(io::ErrorKind::InvalidData)?;
            bytes.resize(len as usize, 0);
            agent.read_exact(&mut bytes)?;
            // The wait for room comes first, since a save needs the lock.
            output.push(&[]);
            let mut flow = self.flow.lock();
            self.changed.wait_while(&mut flow, |flow| flow.is_held && !flow.is_over);
            if number >= flow.chunks && !flow.is_over {
                flow.chunks = number.saturating_add(1);
                output.push_at_once(&bytes);
            }
            drop(flow);
            agent.write_all(&[0])?;
        }
    }

    fn give_input(&self, mut agent: &UnixStream) -> io::Result<()> {
        let mut taken = [0; 8];
        loop {
            agent.read_exact(&mut taken)?;
            let mut flow = self.flow.lock();
            let confirmed = u64::from_le_bytes(taken).saturating_sub(flow.input_taken).min(flow.input.len() as u64);
            flow.input.drain(..confirmed as usize);
            flow.input_taken += confirmed;
            self.changed.notify_all();
            self.changed.wait_while(&mut flow, |flow| flow.input.is_empty() && !flow.has_input_ended && !flow.is_over);
            if flow.is_over {
                return Ok(());
            }
            let len = flow.input.len().min(LONGEST_CHUNK);
            let answer = Vec::from_iter((len as u32).to_le_bytes().into_iter().chain(flow.input.range(..len).copied()));
            drop(flow);
            agent.write_all(&answer)?;
        }
    }
}
