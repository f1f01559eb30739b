//! Passes standard input to a guest.

use std::io::{IsTerminal, Read};

use bellows_confine::process;
use bellows_confine::process::terminal::Input;
use bellows_confine::roles::{self, Role};

use super::seat::Seat;

/// Ctrl-]
const ESCAPE: u8 = 0x1d;
/// The exit status of a VM that its user has stopped.
const STOPPED: u8 = 130;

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
    if !std::io::stdin().is_terminal() {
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
    read_keys(STOPPED, move |keys| seat.send(keys.unwrap_or_default()))
}

/// Makes it the input pipe of the guest's command.
#[cfg(feature = "commands")]
pub(super) fn feed(seat: Seat) -> std::io::Result<()> {
    read_input(false, move |bytes| seat.send(bytes))
}
