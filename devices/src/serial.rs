//! A 16550A serial port whose input is held back until the guest listens.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, SerialState};
use vmm_sys_util::eventfd::EventFd;

use crate::counts::counts;
use crate::limiter::{Limiter, Limits, Rate};
use crate::saved::{self, RestoreError};
use crate::{Counts, Output, Registers};

/// The most input that waits for the guest. Beyond it the sender waits.
const CAPACITY: usize = 4096;

const INTERRUPT_ENABLE: u8 = 1;
const INTERRUPT_CAUSE: u64 = 2;
const LINE_CONTROL: u8 = 3;
const MODEM_CONTROL: u8 = 4;
const LINE_STATUS: u8 = 5;
/// Two of the causes.
const NO_CAUSE: u8 = 1;
const RECEIVED_DATA: u8 = 4;

counts!(Tally { write_count, missed_write_count, rate_limiter_dropped_bytes });

#[derive(Clone)]
struct Line(Arc<EventFd>);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

struct Port {
    /// Writes into a vector, so that no wait for the host happens under the lock.
    uart: vm_superio::Serial<Line, NoEvents, Vec<u8>>,
    input: VecDeque<u8>,
}

impl Port {
    fn has_data_to_report(&mut self) -> bool {
        let divisor_latched = self.uart.read(LINE_CONTROL) & 0x80 != 0;
        !divisor_latched && self.uart.read(INTERRUPT_ENABLE) & self.uart.read(LINE_STATUS) & 1 != 0
    }
}

/// The guest's console.
pub struct Serial {
    port: Mutex<Port>,
    room: Condvar,
    output: Arc<Output>,
    limiter: Limiter,
    tally: Tally,
}

impl Serial {
    /// Writing to `interrupt` must raise the port's line.
    pub fn new(interrupt: EventFd, output: Arc<Output>) -> Self {
        let port = Port { uart: vm_superio::Serial::new(Line(interrupt.into()), Vec::new()), input: VecDeque::new() };
        Self {
            port: Mutex::new(port),
            room: Condvar::new(),
            output,
            limiter: Limiter::default(),
            tally: Tally::default(),
        }
    }

    /// Drops the output that comes faster than so many bytes.
    pub fn limit(&self, rate: Rate) {
        self.limiter.update(Limits { bytes: Some(rate), operations: None });
    }

    /// What it has done so far.
    pub fn counts(&self) -> Counts {
        self.tally.read()
    }

    /// Its registers, and the input that the guest has not read.
    pub fn save(&self) -> saved::Serial {
        let port = self.port.lock();
        let uart = port.uart.state();
        saved::Serial {
            divisor: u16::from_le_bytes([uart.baud_divisor_low, uart.baud_divisor_high]),
            interrupt_enable: uart.interrupt_enable,
            interrupt_identification: uart.interrupt_identification,
            line_control: uart.line_control,
            line_status: uart.line_status,
            modem_control: uart.modem_control,
            modem_status: uart.modem_status,
            scratch: uart.scratch,
            fifo: uart.in_buffer,
            input: port.input.iter().copied().collect(),
        }
    }

    /// Takes a saved state over, and repeats an interrupt that is pending in it.
    pub fn restore(&self, state: &saved::Serial) -> Result<(), RestoreError> {
        let [baud_divisor_low, baud_divisor_high] = state.divisor.to_le_bytes();
        let uart = SerialState {
            baud_divisor_low,
            baud_divisor_high,
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            // Without its lowest bit, the driver would never empty a full FIFO.
            line_status: state.line_status & !1 | u8::from(!state.fifo.is_empty()),
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            in_buffer: state.fifo.clone(),
        };
        let mut port = self.port.lock();
        let uart = vm_superio::Serial::from_state(&uart, port.uart.interrupt_evt().clone(), NoEvents, Vec::new());
        let uart = uart.map_err(|_| RestoreError::Impossible("amount in its FIFO"))?;
        *port = Port { uart, input: state.input.clone().into() };
        Ok(())
    }

    /// Types `bytes`. Waits while much earlier input is still unread.
    pub fn send(&self, bytes: &[u8]) {
        let mut port = self.port.lock();
        self.room.wait_while(&mut port, |port| port.input.len() >= CAPACITY);
        port.input.extend(bytes);
        self.feed(&mut port);
    }

    /// Types `bytes` unless that would mean a wait, and says whether it did.
    pub fn try_send(&self, bytes: &[u8]) -> bool {
        self.send_within(bytes, Duration::ZERO)
    }

    /// The same with a wait of up to `patience`.
    pub fn send_within(&self, bytes: &[u8], patience: Duration) -> bool {
        let mut port = self.port.lock();
        if !patience.is_zero() {
            self.room.wait_while_for(&mut port, |port| port.input.len() >= CAPACITY, patience);
        }
        let fits = port.input.len() < CAPACITY;
        if fits {
            port.input.extend(bytes);
            self.feed(&mut port);
        }
        fits
    }

    /// Refills the FIFO, but only once the driver has opened the port: while it probes and starts
    /// the port, it throws away what is there.
    fn feed(&self, Port { uart, input }: &mut Port) {
        if input.is_empty() {
            return;
        }
        let divisor_latched = uart.read(LINE_CONTROL) & 0x80 != 0;
        let wants_interrupts = uart.read(INTERRUPT_ENABLE) & 1 != 0;
        let requests_to_send = uart.read(MODEM_CONTROL) & 2 != 0;
        if !divisor_latched && wants_interrupts && requests_to_send {
            let room = uart.fifo_capacity();
            // A full FIFO is no error here, and the bytes are in even if the interrupt failed.
            let _ = uart.enqueue_raw_bytes(input.as_slices().0);
            input.drain(..room - uart.fifo_capacity());
            self.room.notify_all();
        }
    }
}

impl Registers for Serial {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let mut port = self.port.lock();
        if let [byte] = data {
            *byte = port.uart.read(offset as u8);
            // The model reports received data once, and a real port until it has been read. Linux takes
            // 256 bytes and then asks again, so it would leave the rest of a longer line waiting.
            if offset == INTERRUPT_CAUSE && *byte & NO_CAUSE != 0 && port.has_data_to_report() {
                *byte ^= NO_CAUSE | RECEIVED_DATA;
            }
            self.feed(&mut port);
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let &[byte] = data else { return };
        let mut port = self.port.lock();
        // Fails only if the eventfd is full, and then an interrupt is on its way already.
        let _ = port.uart.write(offset as u8, byte);
        self.feed(&mut port);
        let sent = port.uart.writer_mut().pop();
        drop(port);
        if let Some(byte) = sent {
            let fate = match self.limiter.admit(1) {
                Err(_) => &self.tally.rate_limiter_dropped_bytes,
                Ok(()) if self.output.offer(&[byte]) => &self.tally.write_count,
                Ok(()) => &self.tally.missed_write_count,
            };
            fate.add(1);
        }
    }
}
