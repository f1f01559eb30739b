//! The command line.

mod arguments;
mod clone;
#[cfg(feature = "commands")]
mod commands;
mod confinement;
mod console;
mod console_socket;
mod firecracker;
mod placement;
mod seat;
mod serve;
mod succession;
mod vm_process;

use std::io::Write;

use anyhow::Result;
use bellows_confine::process::{self, one_line, output_failed};

use crate::config::ConfigError;
use crate::{Error, api};
use arguments::{Arguments, Command};

// Firecracker's exit codes.
const FAILED: u8 = 1;
const BAD_CONFIG: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

/// Does what the process's arguments say, and ends the process.
pub fn main() -> ! {
    let arguments = Arguments::of_process();
    let status = process::init().map_err(Into::into).and_then(|()| dispatch(arguments)).unwrap_or_else(|error| {
        process::terminal::restore();
        process::notice(one_line(&*error));
        process::log_last_words(one_line(&*error));
        let is_config = error.is::<ConfigError>() || matches!(error.downcast_ref(), Some(Error::Config(_)));
        if is_config { BAD_CONFIG } else { FAILED }
    });
    api::await_answers();
    process::exit(status)
}

/// Returns the exit status.
fn dispatch(Arguments { command, serve, host }: Arguments) -> Result<u8> {
    match command {
        None => serve::serve(serve, host),
        Some(Command::Clone(flags)) => clone::serve(*flags, host),
        Some(Command::Successor(flags)) => succession::successor::serve(*flags, host),
        #[cfg(feature = "commands")]
        Some(Command::ForPeople(command)) => commands::dispatch(*command, host),
    }
}

/// Ends the process as clap does, for flags that are wrong only together.
fn refuse_arguments(flaw: impl std::fmt::Display) -> ! {
    process::notice(flaw);
    process::exit(BAD_ARGUMENTS)
}

/// One line of output.
fn print(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").unwrap_or_else(output_failed);
}
