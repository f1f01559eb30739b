//! Ties a command's three pipes to the monitor's ports.

use crate::protocol::{END_OF_INPUT, INPUT, INPUT_COUNT, STDERR, STDOUT};
use crate::sys::{self, Fd, Ports};

/// Returns the command's ends of the pipes, and ours of its two outputs. Input gets a process.
pub fn start(ports: Ports, terminal: Fd) -> sys::Result<([Fd; 3], Outputs)> {
    terminal.make_raw()?;
    let [stdin, feed] = Fd::pipe()?;
    if sys::fork()?.is_none() {
        stdin.close();
        sys::exit(relay_input(ports, terminal, feed).is_err().into());
    }
    feed.close();
    let ([from_stdout, stdout], [from_stderr, stderr]) = (Fd::pipe()?, Fd::pipe()?);
    Ok(([stdin, stdout, stderr], Outputs([Some((from_stdout, ports)), Some((from_stderr, ports))])))
}

fn relay_input(ports: Ports, doorbell: Fd, pipe: Fd) -> sys::Result {
    let mut buffer = [0; 4096];
    loop {
        let mut count = [0; 4];
        ports.read(INPUT_COUNT, &mut count);
        match u32::from_le_bytes(count) {
            END_OF_INPUT => return Ok(()),
            0 => _ = doorbell.read(&mut buffer)?,
            count => {
                let bytes = &mut buffer[..(count as usize).min(4096)];
                ports.read(INPUT, bytes);
                pipe.write_all(bytes)?;
            }
        }
    }
}

/// The output pipes that are still open.
pub struct Outputs([Option<(Fd, Ports)>; 2]);

impl Outputs {
    pub const NONE: Self = Self([None; 2]);

    /// Waits for output or for `other`, passes the output on, and says whether `other` can be read.
    fn step(&mut self, other: Fd) -> bool {
        let [stdout, stderr] = self.0.map(|open| open.map_or(Fd::NONE, |(pipe, _)| pipe));
        let [ready @ .., other] = sys::wait_for_input([stdout, stderr, other]);
        let mut buffer = [0; 4096];
        for ((open, port), ready) in self.0.iter_mut().zip([STDOUT, STDERR]).zip(ready) {
            let (Some((pipe, ports)), true) = (*open, ready) else { continue };
            match pipe.read(&mut buffer) {
                Ok(0) | Err(_) => *open = None,
                Ok(count) => ports.write(port, &buffer[..count]),
            }
        }
        other
    }

    pub fn relay_until(&mut self, readable: Fd) {
        while !self.step(readable) {}
    }

    pub fn finish(&mut self) {
        while self.0.iter().any(Option::is_some) {
            self.step(Fd::NONE);
        }
    }
}
