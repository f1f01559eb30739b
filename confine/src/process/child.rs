//! What the standard library lacks for child processes.

#![allow(unsafe_code)] // Code that runs between fork and exec.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, ioctl_tiocsctty, set_parent_process_death_signal, setsid};

/// The child gets no input, and is killed when the thread that starts it ends.
pub fn tie(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.stdin(Stdio::null()).pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}

/// The child starts a session, with its input as the controlling terminal if that is one.
pub fn lead_session(command: &mut Command) -> &mut Command {
    let lead = || {
        setsid()?;
        let _ = ioctl_tiocsctty(rustix::stdio::stdin());
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(lead) }
}

/// The program runs in a grandchild that has a session of its own and takes every signal, so it outlives
/// this process and needs no reaping. The child ends at once.
pub fn detach(command: &mut Command) -> &mut Command {
    let detach = || {
        // SAFETY: these calls are async-signal-safe, and the set is emptied before it is used.
        unsafe {
            match libc::fork() {
                ..0 => return Err(io::Error::last_os_error()),
                0 => {}
                _ => libc::_exit(0),
            }
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        }
        Ok(setsid().map(drop)?)
    };
    // SAFETY: the closure neither allocates nor locks.
    unsafe { command.pre_exec(detach) }
}

/// Before the program starts, its process writes its id to its standard input, in the machine's byte order.
pub(crate) fn announce(command: &mut Command) -> &mut Command {
    let announce = || Ok(rustix::io::write(rustix::stdio::stdin(), &std::process::id().to_ne_bytes()).map(drop)?);
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(announce) }
}

/// The program has `socket` as descriptor 3, and outlives the readers of its output. The socket must stay open until it has started.
pub fn give_socket<'c>(command: &'c mut Command, socket: BorrowedFd<'_>) -> &'c mut Command {
    let number = socket.as_raw_fd();
    let give = move || {
        // SAFETY: these calls are async-signal-safe, and take no pointer.
        let failed = unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_IGN);
            libc::dup2(number, 3) < 0 || libc::fcntl(3, libc::F_SETFD, 0) < 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the closure neither allocates nor locks.
    unsafe { command.pre_exec(give) }
}

/// Where memory runs out, the program is killed first.
pub fn sacrifice_first(command: &mut Command) -> &mut Command {
    let rank = || {
        // A jail has no such file.
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty());
        let _ = score.and_then(|score| rustix::io::write(score, b"1000"));
        Ok(())
    };
    // SAFETY: the closure neither allocates nor locks.
    unsafe { command.pre_exec(rank) }
}

/// Runs `body` in a copy of this process, which must have one thread. The copy closes `unwanted`, and
/// takes no signal but `SIGKILL`, so that it is still there when one ends its parent.
pub fn fork_helper(name: &CStr, unwanted: &[BorrowedFd<'_>], body: impl FnOnce()) -> io::Result<Pid> {
    // Both would keep what parsing the arguments has left.
    super::trim_first_thread();
    // SAFETY: with one thread no lock is held, so the child may do anything.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            // SAFETY: the set is filled before it is used. The descriptors' owners are never used or
            // dropped here, since the child does not return.
            unsafe {
                let mut all = std::mem::zeroed();
                libc::sigfillset(&mut all);
                libc::sigprocmask(libc::SIG_SETMASK, &all, std::ptr::null_mut());
                unwanted.iter().for_each(|descriptor| _ = libc::close(descriptor.as_raw_fd()));
            }
            let _ = rustix::thread::set_name(name);
            body();
            signal_hook::low_level::exit(0)
        }
        id => Ok(Pid::from_raw(id).expect("it is positive")),
    }
}
