//! An i8042 controller with a keyboard that has four keys, and the line that resets the machine.

use std::collections::VecDeque;

use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use crate::counts::counts;
use crate::saved::{self, RestoreError};
use crate::{Counts, Registers};

const DATA: u64 = 0;
const COMMAND: u64 = 4;

/// The most bytes that wait for the guest.
const CAPACITY: usize = 32;
/// Ctrl, Alt and Del go down and come up again, in scan code set 2.
const CTRL_ALT_DEL: [u8; 11] = [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];
const F12: [u8; 3] = [0x07, 0xf0, 0x07];

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const READ_OUTPUT_PORT: u8 = 0xd0;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const SELF_TEST: u8 = 0xaa;
const ECHO_AS_KEYBOARD: u8 = 0xd2;
const WRITE_TO_MOUSE: u8 = 0xd4;
const RESET_MACHINE: u8 = 0xfe;

const CONTROL_INTERRUPTS: u8 = 1;
const PASSED_SELF_TEST: u8 = 1 << 2;
const STATUS_UNLOCKED: u8 = 1 << 4;

counts!(Tally { read_count, write_count, reset_count });

struct State {
    output: VecDeque<u8>,
    control: u8,
    output_port: u8,
    /// The command whose argument comes next.
    begun: Option<u8>,
}

/// What lies behind ports 0x60 to 0x64.
pub struct Keyboard {
    state: Mutex<State>,
    line: EventFd,
    on_reset: Box<dyn Fn() + Send + Sync>,
    tally: Tally,
}

impl Keyboard {
    /// Writing to `line` must interrupt the guest.
    pub fn new(line: EventFd, on_reset: impl Fn() + Send + Sync + 'static) -> Self {
        let control = CONTROL_INTERRUPTS | PASSED_SELF_TEST;
        let state = Mutex::new(State { output: VecDeque::new(), control, output_port: 0, begun: None });
        Self { state, line, on_reset: Box::new(on_reset), tally: Tally::default() }
    }

    /// Presses the keys, unless the guest has left too many earlier ones unread.
    #[must_use]
    pub fn press_ctrl_alt_del(&self) -> bool {
        let mut state = self.state.lock();
        let fits = state.output.len() + CTRL_ALT_DEL.len() <= CAPACITY;
        if fits {
            state.output.extend(CTRL_ALT_DEL);
            self.announce(&state);
        }
        fits
    }

    /// Presses the key only if the guest has read all earlier bytes, so that it never falls into an answer.
    pub fn press_f12_if_idle(&self) {
        let mut state = self.state.lock();
        if state.output.is_empty() {
            state.output.extend(F12);
            self.announce(&state);
        }
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.tally.read()
    }

    /// Its registers, and the bytes that the guest has not read.
    pub fn save(&self) -> saved::Keyboard {
        let state = self.state.lock();
        let State { ref output, control, output_port, begun } = *state;
        saved::Keyboard { output: output.iter().copied().collect(), control, output_port, begun_command: begun }
    }

    /// Takes a saved state over, and repeats the interrupt for unread bytes.
    pub fn restore(&self, state: &saved::Keyboard) -> Result<(), RestoreError> {
        let &saved::Keyboard { ref output, control, output_port, begun_command } = state;
        if output.len() > CAPACITY {
            return Err(RestoreError::Impossible("amount of output"));
        }
        let mut state = self.state.lock();
        *state = State { output: output.clone().into(), control, output_port, begun: begun_command };
        self.announce(&state);
        Ok(())
    }

    fn announce(&self, state: &State) {
        if state.control & CONTROL_INTERRUPTS != 0 && !state.output.is_empty() {
            // Fails only if the eventfd is full, and then an interrupt is on its way already.
            let _ = self.line.write(1);
        }
    }

    /// The keyboard does all that it is asked, since a driver waits long for an answer that never comes.
    fn answer(request: u8) -> &'static [u8] {
        const ACKNOWLEDGED: u8 = 0xfa;
        const IDENTIFY: u8 = 0xf2;
        const RESET: u8 = 0xff;
        match request {
            IDENTIFY => &[ACKNOWLEDGED, 0xab, 0x83],
            RESET => &[ACKNOWLEDGED, 0xaa],
            _ => &[ACKNOWLEDGED],
        }
    }
}

impl Registers for Keyboard {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut state = self.state.lock();
        match (offset, data) {
            (DATA, [byte]) => {
                *byte = state.output.pop_front().unwrap_or(0);
                self.announce(&state);
            }
            (COMMAND, [status]) => *status = STATUS_UNLOCKED | PASSED_SELF_TEST | u8::from(!state.output.is_empty()),
            _ => return,
        }
        self.tally.read_count.add(1);
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (DATA | COMMAND, &[byte]) = (offset, data) else { return };
        self.tally.write_count.add(1);
        if (offset, byte) == (COMMAND, RESET_MACHINE) {
            self.tally.reset_count.add(1);
            return (self.on_reset)();
        }
        let state = &mut *self.state.lock();
        match (offset, state.begun.take(), byte) {
            (COMMAND, _, READ_CONTROL) => state.output = [state.control].into(),
            (COMMAND, _, READ_OUTPUT_PORT) => state.output = [state.output_port].into(),
            (COMMAND, _, SELF_TEST) => state.output = [0x55].into(),
            (COMMAND, _, WRITE_CONTROL | WRITE_OUTPUT_PORT..=WRITE_TO_MOUSE) => state.begun = Some(byte),
            (DATA, Some(WRITE_CONTROL), _) => state.control = byte,
            (DATA, Some(WRITE_OUTPUT_PORT), _) => state.output_port = byte,
            (DATA, Some(ECHO_AS_KEYBOARD), _) => state.output = [byte].into(),
            (DATA, None, _) => {
                state.output = Self::answer(byte).iter().copied().collect();
                self.announce(state);
            }
            _ => {}
        }
    }
}
