//! The monitor's end of the agent's job: its ports, and its streams. A guest may use them in any way, and gains nothing by it.

mod streams;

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

pub(super) use streams::Streams;

/// The most input that waits for the guest. Beyond it the sender waits.
const CAPACITY: usize = 64 << 10;

/// How far the streams have come.
#[derive(Default)]
struct Flow {
    /// What the agent has not confirmed.
    input: VecDeque<u8>,
    /// How much it has.
    input_taken: u64,
    has_input_ended: bool,
    /// It has found nothing at the ports, and waits for the doorbell.
    is_input_awaited: bool,
    /// How many chunks of output have been taken.
    chunks: u64,
    /// No more are until the guest goes on, since a save has counted them, and its guest will send the rest.
    is_held: bool,
    is_over: bool,
}

/// What a snapshot keeps of a job. The names of the fields are part of its format.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct JobState {
    pub(crate) on_pipes: bool,
    #[serde(with = "hex")]
    input: Vec<u8>,
    input_ended: bool,
    input_awaited: bool,
    #[serde(default)]
    input_taken: u64,
    #[serde(default)]
    output_chunks: u64,
}

pub(crate) struct Ports {
    /// Standard output and error, unless the command is on the terminal.
    outputs: Option<[Output; 2]>,
    pub(crate) started: AtomicBool,
    doorbell: OnceLock<Arc<Serial>>,
    flow: Mutex<Flow>,
    changed: Condvar,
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
        let (started, doorbell, flow, changed) = Default::default();
        Ok(Arc::new(Self {
            outputs,
            started,
            doorbell,
            flow,
            changed,
            on_status: Mutex::new(Some(Box::new(on_status))),
        }))
    }

    /// The same for a job that was saved, which may have no use for `pipes`.
    pub(crate) fn resume(
        saved: &JobState,
        pipes: Pipes,
        on_output_error: fn(io::Error),
        on_status: impl FnOnce(u8) + Send + 'static,
    ) -> Result<Arc<Self>, Error> {
        let ports = Self::new(saved.on_pipes.then_some(pipes), on_output_error, on_status)?;
        *ports.flow.lock() = Flow {
            input: saved.input.clone().into(),
            input_taken: saved.input_taken,
            has_input_ended: saved.input_ended,
            is_input_awaited: saved.input_awaited,
            chunks: saved.output_chunks,
            ..Flow::default()
        };
        Ok(ports)
    }

    /// It takes no more output before [`Self::go_on`].
    pub(crate) fn save(&self) -> JobState {
        let mut flow = self.flow.lock();
        flow.is_held = true;
        JobState {
            on_pipes: self.is_on_pipes(),
            input: flow.input.clone().into(),
            input_ended: flow.has_input_ended,
            input_awaited: flow.is_input_awaited,
            input_taken: flow.input_taken,
            output_chunks: flow.chunks,
        }
    }

    pub(super) fn go_on(&self) {
        self.flow.lock().is_held = false;
        self.changed.notify_all();
    }

    /// Ends the waits of its threads.
    pub(super) fn close(&self) {
        self.flow.lock().is_over = true;
        self.changed.notify_all();
    }

    pub(crate) fn attach(self: &Arc<Self>, ports: &mut Bus, doorbell: &Arc<Serial>) {
        ports.insert(PORTS, self.clone());
        self.doorbell.get_or_init(|| doorbell.clone());
        let flow = self.flow.lock();
        // The saved serial port may lack the ring for input that came during the save.
        if !flow.input.is_empty() || flow.has_input_ended {
            doorbell.try_send(b"!");
        }
    }

    /// Its status has been taken, so no copy of the guest would ever give one.
    pub(super) fn has_ended(&self) -> bool {
        self.on_status.lock().is_none()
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
        let mut flow = self.flow.lock();
        self.changed.wait_while_for(&mut flow, |flow| flow.input.len() >= CAPACITY, patience);
        let fits = flow.input.len() < CAPACITY;
        if fits {
            self.append(&mut flow, bytes);
        }
        fits
    }

    fn append(&self, flow: &mut Flow, bytes: &[u8]) {
        flow.input.extend(bytes);
        flow.has_input_ended |= bytes.is_empty();
        self.changed.notify_all();
        if std::mem::take(&mut flow.is_input_awaited) {
            // If it does not fit, earlier rings are still unread.
            self.doorbell.wait().try_send(b"!");
        }
    }
}

impl Registers for Ports {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut flow = self.flow.lock();
        match PORTS.start + offset as u16 {
            INPUT_COUNT if data.len() == 4 => {
                flow.is_input_awaited = flow.input.is_empty() && !flow.has_input_ended;
                let count =
                    if flow.input.is_empty() && flow.has_input_ended { END_OF_INPUT } else { flow.input.len() as u32 };
                data.copy_from_slice(&count.to_le_bytes());
            }
            INPUT => {
                data.fill_with(|| flow.input.pop_front().unwrap_or(0));
                if flow.input.len() < CAPACITY / 2 {
                    self.changed.notify_all();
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
