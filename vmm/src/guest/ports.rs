//! The monitor's end of the agent's ports. A guest may use them in any way, and gains nothing by it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, mpsc};

use bellows_devices::{Output, Registers, Serial};
use parking_lot::{Condvar, Mutex};

use super::Ending;
use super::protocol::*;

/// The most input that waits for the guest. Beyond it the sender waits.
const CAPACITY: usize = 64 << 10;

#[derive(Default)]
struct Input {
    bytes: VecDeque<u8>,
    ended: bool,
    /// The agent has found nothing, and waits for the doorbell.
    awaited: bool,
}

pub(super) struct Ports {
    /// Standard output and error, unless the command is on the terminal.
    pub(super) outputs: Option<[Output; 2]>,
    pub(super) started: AtomicBool,
    pub(super) doorbell: OnceLock<Arc<Serial>>,
    input: Mutex<Input>,
    room: Condvar,
    /// Used once, however often the guest reports.
    ended: Mutex<Option<mpsc::Sender<Ending>>>,
}

impl Ports {
    pub(super) fn new(outputs: Option<[Output; 2]>, ended: mpsc::Sender<Ending>) -> Self {
        let (started, doorbell, input, room) = Default::default();
        Self { outputs, started, doorbell, input, room, ended: Mutex::new(Some(ended)) }
    }

    /// No bytes mean the end of the input.
    pub(super) fn send(&self, bytes: &[u8]) {
        let mut input = self.input.lock();
        self.room.wait_while(&mut input, |input| input.bytes.len() >= CAPACITY);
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
            (EXITED, _, &[status]) => _ = self.ended.lock().take().map(|ended| ended.send(Ending::Status(status))),
            _ => {}
        }
    }
}
