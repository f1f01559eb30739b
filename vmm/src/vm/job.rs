//! The monitor's end of the agent's ports. A guest may use them in any way, and gains nothing by it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bellows_agent::protocol::*;
use bellows_devices::{Bus, Output, Overflow, Registers, Serial};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::host_call;

/// The most input that waits for the guest. Beyond it the sender waits.
const CAPACITY: usize = 64 << 10;

#[derive(Default)]
struct Input {
    bytes: VecDeque<u8>,
    ended: bool,
    /// The agent has found nothing, and waits for the doorbell.
    awaited: bool,
}

/// What a snapshot keeps of a job. The names of the fields are part of its format.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct JobState {
    pub(crate) on_pipes: bool,
    #[serde(with = "hex")]
    input: Vec<u8>,
    input_ended: bool,
    input_awaited: bool,
}

pub(crate) struct Ports {
    /// Standard output and error, unless the command is on the terminal.
    outputs: Option<[Output; 2]>,
    pub(crate) started: AtomicBool,
    doorbell: OnceLock<Arc<Serial>>,
    input: Mutex<Input>,
    room: Condvar,
    /// Used once, however often the guest reports.
    on_status: Mutex<Option<OnStatus>>,
}

type OnStatus = Box<dyn FnOnce(u8) + Send>;

/// Where standard output and error go.
pub(crate) type Pipes = [Box<dyn Write + Send>; 2];

impl Ports {
    /// `on_output_error` hears of a pipe that fails, and `on_status` of the command's end.
    pub(crate) fn new(
        pipes: Option<Pipes>,
        on_output_error: fn(io::Error),
        on_status: impl FnOnce(u8) + Send + 'static,
    ) -> Result<Arc<Self>, Error> {
        let output = |sink| Output::new(sink, Overflow::Wait, on_output_error).map_err(host_call("start a thread"));
        let outputs = match pipes {
            Some([stdout, stderr]) => Some([output(stdout)?, output(stderr)?]),
            None => None,
        };
        let (started, doorbell, input, room) = Default::default();
        Ok(Arc::new(Self { outputs, started, doorbell, input, room, on_status: Mutex::new(Some(Box::new(on_status))) }))
    }

    /// The same for a job that was saved, which may have no use for `pipes`.
    pub(crate) fn resume(
        saved: &JobState,
        pipes: Pipes,
        on_output_error: fn(io::Error),
        on_status: impl FnOnce(u8) + Send + 'static,
    ) -> Result<Arc<Self>, Error> {
        let ports = Self::new(saved.on_pipes.then_some(pipes), on_output_error, on_status)?;
        *ports.input.lock() =
            Input { bytes: saved.input.clone().into(), ended: saved.input_ended, awaited: saved.input_awaited };
        Ok(ports)
    }

    pub(crate) fn save(&self) -> JobState {
        let input = self.input.lock();

        JobState {
            on_pipes: self.is_on_pipes(),
            input: input.bytes.clone().into(),
            input_ended: input.ended,
            input_awaited: input.awaited,
        }
    }

    pub(crate) fn attach(self: &Arc<Self>, ports: &mut Bus, doorbell: &Arc<Serial>) {
        ports.insert(PORTS, self.clone());
        self.doorbell.get_or_init(|| doorbell.clone());
        let input = self.input.lock();
        // The saved serial port may lack the ring for input that came during the save.
        if !input.bytes.is_empty() || input.ended {
            doorbell.try_send(b"!");
        }
    }

    pub(crate) fn is_on_pipes(&self) -> bool {
        self.outputs.is_some()
    }

    /// Waits until the command's output so far has been written.
    pub(crate) fn flush(&self) {
        self.outputs.iter().flatten().for_each(Output::flush);
    }

    /// Says whether it has found room for them within `patience`. No bytes mean the end of the input.
    pub(crate) fn send_within(&self, bytes: &[u8], patience: Duration) -> bool {
        let mut input = self.input.lock();
        self.room.wait_while_for(&mut input, |input| input.bytes.len() >= CAPACITY, patience);
        let fits = input.bytes.len() < CAPACITY;
        if fits {
            self.append(&mut input, bytes);
        }
        fits
    }

    fn append(&self, input: &mut Input, bytes: &[u8]) {
        input.bytes.extend(bytes);
        input.ended |= bytes.is_empty();
        if std::mem::take(&mut input.awaited) {
            // If it does not fit, earlier rings are still unread.
            self.doorbell.wait().try_send(b"!");
        }
    }
}

impl Registers for Ports {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut input = self.input.lock();
        match PORTS.start + offset as u16 {
            INPUT_COUNT if data.len() == 4 => {
                input.awaited = input.bytes.is_empty() && !input.ended;
                let count = if input.bytes.is_empty() && input.ended { END_OF_INPUT } else { input.bytes.len() as u32 };
                data.copy_from_slice(&count.to_le_bytes());
            }
            INPUT => {
                data.fill_with(|| input.bytes.pop_front().unwrap_or(0));
                if input.bytes.len() < CAPACITY / 2 {
                    self.room.notify_all();
                }
            }
            _ => {}
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        match (PORTS.start + offset as u16, &self.outputs, data) {
            (STDOUT, Some([output, _]), _) | (STDERR, Some([_, output]), _) => output.push(data),
            (STARTED, ..) => self.started.store(true, SeqCst),
            (EXITED, _, &[status]) => _ = self.on_status.lock().take().map(|on_status| on_status(status)),
            _ => {}
        }
    }
}
