//! What belongs to the process as a whole: its terminal, its signals, its messages and its end.
//! Only the command line uses this; the library leaves all of it to its caller.

mod after_kill;
mod child;
mod clocks;
mod leftovers;
mod log;
mod messages;
pub mod priority;
mod progress;
mod replacement;
mod sender;
mod signals;
mod sink;
pub mod terminal;
mod trim;

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use after_kill::{oom_kills, tidy_after_kill};
pub(crate) use child::announce;
pub use child::{detach, fork_helper, give_socket, lead_session, sacrifice_first, tie};
pub use clocks::{cpu_time, cpu_time_of, file_time, local_time, uptime};
pub use leftovers::*;
pub use log::*;
pub use messages::one_line;
pub use progress::Progress;
pub use replacement::Replacement;
pub use sender::{peer, receive, suspended_peer};
pub use signals::{alone, die_of, intercept_signals, outlive_file_size_limit};
pub use sink::{Lossy, open_sink};
pub use trim::{trim, trim_first_thread, trim_heap};

/// Enough for the most vCPUs, devices and connections, which the usual soft limit of 1,024 is not.
const DESCRIPTORS: u64 = 8192;

/// Set when the process begins to remove its files. Relaxed: it only keeps needless messages back.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

/// From here on, every end of the process that it can notice restores the terminal.
pub fn init() -> std::io::Result<()> {
    let report = std::panic::take_hook();
    // A VM cannot go on without any one of its threads.
    std::panic::set_hook(Box::new(move |panic| {
        terminal::restore();
        // The standard library panics, also in the new thread, when the host denies it that or its signal stack.
        match panic.payload_as_str().unwrap_or_default() {
            said if said.starts_with("failed to spawn thread") || said.contains("alternative stack") => {
                notice(format_args!("cannot start a thread: {}", one_line(&std::io::Error::from(Errno::AGAIN))))
            }
            _ => report(panic),
        }
        exit(1)
    }));
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(DESCRIPTORS).min(DESCRIPTORS);
    // If the host refuses, whatever then runs short names the limit.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: current.map(|now| now.max(wanted)), maximum });
    trim::return_large_buffers();
    signals::watch()
}

/// One line for the user, apart from the program's output.
pub fn notice(message: impl std::fmt::Display) {
    // Other threads fail once their files are gone, which is no news.
    if !IS_ENDING.load(Relaxed) {
        let _ = std::io::stderr().write_all(format!("bellows: {message}\n").as_bytes());
    }
}

fn clean_up() {
    terminal::restore();
    IS_ENDING.store(true, Relaxed);
    remove_all_temporary();
    log::flush();
}

pub fn exit(code: u8) -> ! {
    clean_up();
    std::process::exit(code.into())
}

/// Ends the process, quietly if the reader has merely seen enough.
pub fn output_failed(error: std::io::Error) {
    if error.kind() == std::io::ErrorKind::BrokenPipe {
        die_of(libc::SIGPIPE);
    }
    notice(format_args!("cannot write the output: {error}"));
    exit(1)
}
