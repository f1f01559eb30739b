//! The user's terminal, which is lent to a guest and always taken back.

use std::io::{self, IsTerminal, Read};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcgetwinsize, tcsetattr};
use serde::{Deserialize, Serialize};

/// The settings from before the first change.
static SAVED: OnceLock<Termios> = OnceLock::new();
/// Whether the terminal has been restored for good.
static RETURNED: Mutex<bool> = Mutex::new(false);

/// A background job leaves the terminal alone.
fn is_ours() -> bool {
    tcgetpgrp(stdin()).map_or(true, |group| group == rustix::process::getpgrp())
}

/// Whether a person sits at both input and output.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// That of a VT100 where there is none.
pub fn window_size() -> WindowSize {
    let size = tcgetwinsize(stdin()).ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// Passes every key on as typed. Output is treated as before, so that our own lines stay lines.
fn make_raw() {
    let (returned, Ok(settings)) = (RETURNED.lock(), tcgetattr(stdin())) else { return };
    if !*returned {
        let saved = SAVED.get_or_init(|| settings);
        let mut raw = saved.clone();
        raw.make_raw();
        raw.output_modes = saved.output_modes;
        let _ = tcsetattr(stdin(), OptionalActions::Now, &raw);
    }
}

/// Async-signal-safe.
pub(super) fn restore_now() {
    if let Some(saved) = SAVED.get().filter(|_| is_ours()) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, saved);
    }
}

pub fn restore() {
    let mut returned = RETURNED.lock();
    if !std::mem::replace(&mut *returned, true) {
        restore_now();
    }
}

/// Standard input. While the process is a background job, it waits instead of being stopped.
pub struct Input {
    raw: bool,
    /// Whether the terminal is known to be ours, and set up.
    ready: bool,
}

impl Input {
    pub fn new(raw: bool) -> Self {
        // With the signal blocked, a read from the background fails instead.
        let _ = vmm_sys_util::signal::block_signal(libc::SIGTTIN);
        Self { raw, ready: false }
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            while !is_ours() {
                self.ready = false;
                std::thread::sleep(Duration::from_millis(200));
            }
            if !std::mem::replace(&mut self.ready, true) && self.raw {
                make_raw();
            }
            match rustix::io::read(stdin(), &mut *buffer) {
                Err(rustix::io::Errno::IO) if !is_ours() => {}
                Err(rustix::io::Errno::INTR) => {}
                Err(rustix::io::Errno::AGAIN) => std::thread::sleep(Duration::from_millis(10)),
                result => return Ok(result?),
            }
        }
    }
}
