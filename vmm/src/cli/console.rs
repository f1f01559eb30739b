//! Passes standard input to a guest.

use std::io::{IsTerminal, Read, stdin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_confine::process;
use bellows_confine::process::terminal::Input;
use bellows_confine::roles::{self, Role};
use bellows_on_call::Next;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::seat::Seat;

/// Ctrl-]
const ESCAPE: u8 = 0x1d;
/// The exit status of a VM that its user has stopped.
const STOPPED: u8 = 130;
/// How long input that the host has refused a thread waits for the guest at a time.
const BRIEFLY: Duration = Duration::from_millis(10);

/// Calls `deliver` with each piece of input, on a thread, and with an empty one at its end.
pub(super) fn read_input(raw: bool, mut deliver: impl FnMut(&[u8]) + Send + 'static) -> std::io::Result<()> {
    let reader = roles::spawn(Role::Plain, "input", move || {
        let (mut input, mut buffer) = (Input::new(raw), [0; 4096]);
        while let Ok(count @ 1..) = input.read(&mut buffer) {
            deliver(&buffer[..count]);
        }
        deliver(&[]);
    });
    reader.map(drop)
}

/// Tells the user how to get the terminal back.
pub(super) fn announce(id: &str) {
    process::notice(format_args!("this terminal is now the console of {id}; Ctrl-] and then q stops it"));
}

/// Calls `deliver` with each piece of input, and with `None` at its end. On a terminal that is every key,
/// Ctrl-C included, except that Ctrl-] and then q ends the process with `status`.
pub(super) fn read_keys(status: u8, mut deliver: impl FnMut(Option<&[u8]>) + Send + 'static) -> std::io::Result<()> {
    if !stdin().is_terminal() {
        return read_input(false, move |bytes| deliver(Some(bytes).filter(|bytes| !bytes.is_empty())));
    }
    // Keys wait here, so that the escape works even if the guest reads nothing.
    let (typed, keys) = std::sync::mpsc::channel::<Vec<u8>>();
    roles::spawn(Role::Plain, "keys", move || keys.iter().for_each(|keys| deliver(Some(&keys))))?;
    let mut escaped = false;
    read_input(true, move |bytes| {
        let mut keys = Vec::new();
        for &key in bytes {
            match (std::mem::take(&mut escaped), key) {
                (false, ESCAPE) => escaped = true,
                (true, b'q') => process::exit(status),
                (true, ESCAPE) | (false, _) => keys.push(key),
                (true, _) => keys.extend([ESCAPE, key]),
            }
        }
        let _ = typed.send(keys);
    })
}

/// Makes standard input the serial console's. The escape stops the VM.
pub(super) fn attach(seat: Seat) -> std::io::Result<()> {
    if stdin().is_terminal() {
        read_keys(STOPPED, move |keys| seat.send(keys.unwrap_or_default()))
    } else {
        pass_on(seat)
    }
}

/// Makes it the input pipe of the guest's command.
#[cfg(feature = "commands")]
pub(super) fn feed(seat: Seat) -> std::io::Result<()> {
    if stdin().is_terminal() { read_input(false, move |bytes| seat.send(bytes)) } else { pass_on(seat) }
}

/// For input that is no terminal, which needs a thread only while some comes.
fn pass_on(seat: Seat) -> std::io::Result<()> {
    let (mut buffer, mut unsent) = (vec![0; 4096], None);
    let work = move |patience: Duration| loop {
        let is_readable = || {
            let timeout = Timespec::try_from(patience).ok();
            poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], timeout.as_ref()).is_ok_and(|ready| ready > 0)
        };
        let count = match unsent.take() {
            Some(count) => count,
            None if !is_readable() => return Next::Rest(None),
            None => match rustix::io::read(stdin(), &mut buffer[..]) {
                Err(Errno::INTR | Errno::AGAIN) => continue,
                count => count.unwrap_or(0),
            },
        };
        if !patience.is_zero() {
            seat.send(&buffer[..count]);
        } else if !seat.offer(&buffer[..count], BRIEFLY) {
            unsent = Some(count);
        }
        if count == 0 && unsent.is_none() {
            return Next::Done;
        } else if patience.is_zero() {
            return Next::Rest(Some(Instant::now()));
        }
    };
    roles::on_call(Role::Plain, "input", vec![Arc::new(stdin())], work)
}
