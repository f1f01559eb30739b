//! Processes, signals and time.

use core::ffi::{CStr, c_char};

use linux_raw_sys::general::*;
use rustix::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitStatus};

use super::{Error, Result, syscall};

/// A set of signals, with one bit for each.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SignalSet(u64);

impl SignalSet {
    pub const NONE: Self = Self(0);
    const ALL: Self = Self(u64::MAX);

    pub fn only(signal: Signal) -> Self {
        Self(1 << (signal.as_raw() - 1))
    }
}

pub fn set_signal_mask(mask: SignalSet) {
    // SAFETY: it reads a set of the size given.
    let _ = unsafe { syscall(__NR_rt_sigprocmask, [SIG_SETMASK as _, &raw const mask as _, 0, size_of_val(&mask)]) };
}

/// Blocks every signal, and returns where they arrive instead.
pub fn take_signals() -> Result<OwnedFd> {
    let all = SignalSet::ALL;
    set_signal_mask(all);
    // SAFETY: it reads a set of the size given, and the descriptor is new.
    unsafe {
        let fd = syscall(__NR_signalfd4, [usize::MAX, &raw const all as _, size_of_val(&all), O_CLOEXEC as _])?;
        Ok(OwnedFd::from_raw_fd(fd as i32))
    }
}

/// The child's id in the parent, and `None` in the child.
pub fn fork() -> Result<Option<Pid>> {
    // SAFETY: the agent has one thread.
    unsafe { syscall(__NR_fork, [0; 4]) }.map(|id| Pid::from_raw(id as i32))
}

/// Makes `stream` the descriptor of this number, for the program that is executed next.
pub fn redirect(number: usize, stream: impl AsFd) {
    // SAFETY: it takes no pointer, and a standard descriptor stays open.
    let _ = unsafe { syscall(__NR_dup2, [stream.as_fd().as_raw_fd() as _, number, 0, 0]) };
}

/// For a child that never drops what its parent had open. The standard descriptors stay too. Before Linux 5.9 all do.
pub fn close_all_but<const N: usize>(kept: [BorrowedFd<'_>; N]) {
    let kept = kept.map(|it| it.as_raw_fd() as usize);
    let mut first = 3;
    while first < u32::MAX as usize {
        let next = kept.into_iter().filter(|&number| number >= first).min().unwrap_or(u32::MAX as usize);
        // SAFETY: it takes no pointer, and the owners of these descriptors are never used again. An empty range fails.
        let _ = unsafe { syscall(__NR_close_range, [first, next - 1, 0, 0]) };
        first = next + 1;
    }
}

/// What a shell makes of a process's end. `None` if it has only been stopped.
pub fn shell_status(status: WaitStatus) -> Option<u8> {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).map(|status| status as u8)
}

/// Both lists end in a null pointer. It returns only after a failure.
pub fn execute(path: &CStr, words: &[*const c_char], environment: &[*const c_char]) -> Error {
    let arguments = [path.as_ptr() as _, words.as_ptr() as _, environment.as_ptr() as _, 0];
    // SAFETY: the kernel only reads, and checks each pointer.
    unsafe { syscall(__NR_execve, arguments) }.err().unwrap_or(Errno::INVAL.into())
}

/// Ends the process.
pub fn exit(status: u8) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { syscall(__NR_exit_group, [status.into(), 0, 0, 0]) };
    }
}

/// Nanoseconds since boot. rustix's clock would need `/proc` on older kernels.
pub fn now() -> u64 {
    let mut time = __kernel_timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one such record.
    let _ = unsafe { syscall(__NR_clock_gettime, [CLOCK_MONOTONIC as _, &raw mut time as _, 0, 0]) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub fn milliseconds(count: u64) -> rustix::event::Timespec {
    rustix::event::Timespec { tv_sec: (count / 1000) as _, tv_nsec: (count % 1000 * 1_000_000) as _ }
}

pub fn sleep(count: u64) {
    let _ = rustix::thread::nanosleep(&milliseconds(count));
}

/// Has `SIGALRM` sent once.
pub fn set_alarm(milliseconds: u64) {
    let time = |ms: u64| timeval { tv_sec: (ms / 1000) as _, tv_usec: (ms % 1000 * 1000) as _ };
    let timer = itimerval { it_interval: time(0), it_value: time(milliseconds) };
    // SAFETY: it reads one such record.
    let _ = unsafe { syscall(__NR_setitimer, [ITIMER_REAL as _, &raw const timer as _, 0, 0]) };
}
