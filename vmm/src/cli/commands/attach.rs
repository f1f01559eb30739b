//! `bellows attach`.

use std::io::{self, IsTerminal, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail};
use bellows_confine::process::{self, terminal};
use bellows_confine::socket;

use super::exec::pass_on;
use super::registry;
use crate::cli::console;
use crate::cli::console_socket::attach_socket;
use crate::cli::console_socket::frame::{Decoder, Frame, Stream};

/// Ends when the clone does, with its status, or when another client takes over, or when the user leaves.
pub(super) fn attach(id: Option<String>) -> Result<u8> {
    let id = registry::find_clone(id)?;
    let unreachable = || format!("cannot reach the console of {id}");
    let path = attach_socket(&registry::entry(&id)?, &registry::console(&id)?).with_context(unreachable)?;
    let clone = socket::connect(&path).with_context(unreachable)?;
    let mut decoder = Decoder::default();
    loop {
        match decoder.read(&clone).with_context(unreachable)? {
            Some(Frame::Hello { on_pipes: true }) => feed_pipe(&id, clone.try_clone()?)?,
            Some(Frame::Hello { on_pipes: false }) => feed_terminal(&id, clone.try_clone()?)?,
            Some(Frame::Output(Stream::Stdout, bytes)) => pass_on(0, &bytes),
            Some(Frame::Output(Stream::Stderr, bytes)) => pass_on(1, &bytes),
            Some(Frame::Exit(status)) => return Ok(status),
            Some(Frame::Displaced) => {
                terminal::restore();
                process::notice(format_args!("another client has taken the console of {id} over"));
                return Ok(0);
            }
            _ => bail!("lost the console of {id} before it gave a status: `bellows status` shows whether it runs"),
        }
    }
}

/// A terminal stays as it is, since the guest neither echoes nor edits a line.
fn feed_pipe(id: &str, mut clone: UnixStream) -> io::Result<()> {
    if terminal::is_interactive() {
        process::notice(format_args!(
            "the command of {id} runs on pipes, and gives no prompt; Ctrl-D ends its input, and Ctrl-C leaves it running"
        ));
    }
    console::read_input(false, move |bytes| {
        let frame = if bytes.is_empty() { Frame::EndOfInput } else { Frame::Input(bytes.into()) };
        let _ = clone.write_all(&frame.encode());
    })
}

fn feed_terminal(id: &str, mut clone: UnixStream) -> io::Result<()> {
    if terminal::is_interactive() {
        process::notice(format_args!("this terminal is now the console of {id}; Ctrl-] and then q leaves it running"));
    } else if !io::stdin().is_terminal() {
        process::notice(format_args!(
            "{id} has a serial console, whose input has no end: this goes on until the clone ends or you interrupt it"
        ));
    }
    console::read_keys(0, move |keys| _ = keys.map(|keys| clone.write_all(&Frame::Input(keys.into()).encode())))
}
