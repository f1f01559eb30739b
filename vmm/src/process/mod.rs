//! What belongs to the process as a whole: its terminal, its signals, its messages and its end.
//! Only the command line uses this; the library leaves all of it to its caller.

mod child;
mod clocks;
mod log;
pub(crate) mod priority;
mod progress;
mod sender;
mod signals;
pub(crate) mod terminal;
mod trim;

use std::io::Write;
use std::path::PathBuf;

use parking_lot::Mutex;

pub(crate) use child::{detach, fork_helper, lead_session, tie};
pub(crate) use clocks::{cpu_time, local_time, uptime};
pub(crate) use log::*;
pub(crate) use progress::Progress;
pub(crate) use sender::receive;
pub(crate) use signals::{alone, die_of, intercept_signals, outlive_file_size_limit};
pub(crate) use trim::trim;

/// Also held for good by whichever thread ends the process, so that only one does.
static LEFTOVERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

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

/// Creates a file such as a socket, and has it removed when the process ends.
pub(crate) fn create_temporary<T, E>(path: PathBuf, create: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    let mut leftovers = LEFTOVERS.lock();
    create().inspect(|_| leftovers.push(path))
}

/// The same for one that another process is about to create.
pub(crate) fn expect_temporary(path: PathBuf) {
    LEFTOVERS.lock().push(path);
}

/// Removes such a file early.
pub(crate) fn remove_temporary(path: &std::path::Path) {
    for path in LEFTOVERS.lock().extract_if(.., |leftover| leftover == path) {
        let _ = std::fs::remove_file(path);
    }
}

/// Lets such a file stay.
pub(crate) fn keep_temporary(path: &std::path::Path) {
    LEFTOVERS.lock().retain(|leftover| leftover != path);
}

/// Removes all of them, and lets no further one be made.
pub(crate) fn remove_all_temporary() {
    let leftovers = LEFTOVERS.lock();
    // A broker has taken the list over.
    if !crate::broker::finish() {
        leftovers.iter().for_each(|path| _ = std::fs::remove_file(path));
    }
    std::mem::forget(leftovers);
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
