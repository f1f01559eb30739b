//! Settings for child processes that the standard library lacks.

#![allow(unsafe_code)] // Code that runs between fork and exec.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Signal, ioctl_tiocsctty, set_parent_process_death_signal, setsid};

/// The child gets no input, and is killed when the thread that starts it ends.
pub(crate) fn tie(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.stdin(Stdio::null()).pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}

/// The child starts a session, with its input as the controlling terminal if that is one.
pub(crate) fn lead_session(command: &mut Command) -> &mut Command {
    let lead = || {
        setsid()?;
        let _ = ioctl_tiocsctty(rustix::stdio::stdin());
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(lead) }
}
