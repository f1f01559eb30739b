//! What belongs to the process as a whole: its terminal, its signals, its messages and its end.
//! Only the command line uses this; the library leaves all of it to its caller.

mod child;
mod clocks;
mod leftovers;
mod log;
pub(crate) mod priority;
mod progress;
mod sender;
mod signals;
pub(crate) mod terminal;
mod trim;

use std::io::Write;

pub(crate) use child::{detach, fork_helper, lead_session, tie};
pub(crate) use clocks::{cpu_time, local_time, uptime};
pub(crate) use leftovers::*;
pub(crate) use log::*;
pub(crate) use progress::Progress;
pub(crate) use sender::receive;
pub(crate) use signals::{alone, die_of, intercept_signals, outlive_file_size_limit};
pub(crate) use trim::trim;

/// From here on, every end of the process that it can notice restores the terminal.
pub(crate) fn init() -> std::io::Result<()> {
    let report = std::panic::take_hook();
    // A VM cannot go on without any one of its threads.
    std::panic::set_hook(Box::new(move |panic| {
        terminal::restore();
        report(panic);
        exit(1)
    }));
    signals::watch()
}

/// One line for the user, apart from the program's output.
pub(crate) fn notice(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("bellows: {message}\n").as_bytes());
}

fn clean_up() {
    terminal::restore();
    remove_all_temporary();
    log::flush();
}

pub(crate) fn exit(code: u8) -> ! {
    clean_up();
    std::process::exit(code.into())
}

/// Ends the process, quietly if the reader has merely seen enough.
pub(crate) fn output_failed(error: std::io::Error) {
    if error.kind() == std::io::ErrorKind::BrokenPipe {
        die_of(libc::SIGPIPE);
    }
    notice(format_args!("cannot write the output: {error}"));
    exit(1)
}
