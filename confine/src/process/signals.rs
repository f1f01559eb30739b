//! Signals that end the process, and the exit codes that Firecracker gives some of them.

#![allow(unsafe_code)] // Reads and sets signal actions.

use std::ffi::c_int;
use std::io::{self, Write};
use std::ptr::null;
use std::thread::{Builder, JoinHandle};

use libc::*;
use parking_lot::Mutex;
use signal_hook::iterator::{Handle, Signals};
use signal_hook::low_level;

/// Handled on a thread, in good order.
const REQUESTS: [c_int; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGXFSZ];
/// Handled where they happen, with as little as possible.
const CRASHES: [c_int; 6] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS];

type Interceptor = Box<dyn FnMut(c_int) -> bool + Send>;
static INTERCEPTOR: Mutex<Option<Interceptor>> = Mutex::new(None);

static THREAD: Mutex<Option<(Handle, JoinHandle<()>)>> = Mutex::new(None);

/// Offers every later request, and `SIGWINCH`, to `take`. Those that it declines have their usual effect.
pub fn intercept_signals(take: impl FnMut(c_int) -> bool + Send + 'static) {
    *INTERCEPTOR.lock() = Some(Box::new(take));
}

/// A write of this thread's that meets the limit then only fails.
pub fn outlive_file_size_limit() {
    let _ = vmm_sys_util::signal::block_signal(SIGXFSZ);
}

/// Async-signal-safe.
fn end(signal: c_int) -> ! {
    low_level::exit(match signal {
        SIGSYS => 148,
        SIGBUS => 149,
        SIGSEGV => 150,
        SIGXFSZ => 151,
        SIGXCPU => 154,
        SIGHUP => 156,
        SIGILL => 157,
        _ => {
            // The first process of a namespace cannot die of its own signal.
            if std::process::id() != 1 {
                let _ = low_level::emulate_default_handler(signal);
            }
            128 + signal
        }
    })
}

/// Ends the process as `signal` does.
pub fn die_of(signal: c_int) -> ! {
    super::log_last_words(format_args!("stopped by {}", low_level::signal_name(signal).unwrap_or("a signal")));
    super::clean_up();
    end(signal)
}

extern "C" fn on_crash(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    const SYS_SECCOMP: c_int = 1;
    /// Where the record has the number of the call, in words.
    const CALL_AT: usize = 6;
    super::terminal::restore_now();
    let mut line = io::Cursor::new([0; 160]);
    let _ = write!(line, "bellows: stopped by {}", low_level::signal_name(signal).unwrap_or("a signal"));
    // SAFETY: the kernel passes a valid record of 128 bytes.
    let (code, call) = unsafe { ((*info).si_code, info.cast::<c_int>().add(CALL_AT).read()) };
    if (signal, code) == (SIGSYS, SYS_SECCOMP) {
        let _ =
            write!(line, ", since a thread's filter forbids system call {call}; --no-seccomp turns the filters off");
    } else if signal == SIGABRT {
        // That is how a failed allocation ends. errno cannot confirm it, since printing a backtrace changes it.
        let _ = write!(line, "; if the host has denied it memory, {}", super::messages::FOR_MEMORY);
    }
    let _ = writeln!(line);
    for descriptor in [STDERR_FILENO].into_iter().chain(super::log::descriptor()) {
        // SAFETY: the buffer holds so many bytes. At worst the descriptor has just been closed.
        unsafe { write(descriptor, line.get_ref().as_ptr().cast(), line.position() as usize) };
    }
    end(signal)
}

/// Sets the handler if one is given, and returns the earlier one.
fn swap_handler(signal: c_int, handler: Option<extern "C" fn(c_int, *mut siginfo_t, *mut c_void)>) -> sighandler_t {
    // SAFETY: zeros are a valid action, and the only handler passed is async-signal-safe.
    unsafe {
        let (mut action, mut earlier): (sigaction, sigaction) = std::mem::zeroed();
        action.sa_sigaction = handler.map_or(SIG_DFL, |handler| handler as usize);
        action.sa_flags = SA_ONSTACK | SA_SIGINFO;
        sigaction(signal, if handler.is_some() { &action } else { null() }, &mut earlier);
        earlier.sa_sigaction
    }
}

/// Requests are kept from here on.
fn listen() -> io::Result<Signals> {
    // What the parent ignores, as nohup does, stays ignored.
    let wanted = REQUESTS.into_iter().filter(|&signal| swap_handler(signal, None) != SIG_IGN);
    Signals::new(wanted.chain([SIGWINCH]))
}

fn handle(signal: c_int) {
    if !INTERCEPTOR.lock().as_mut().is_some_and(|take| take(signal)) && signal != SIGWINCH {
        die_of(signal);
    }
}

fn start_thread(mut signals: Signals, prepare: fn()) -> io::Result<()> {
    let stop = signals.handle();
    let thread = Builder::new().name("signals".into()).spawn(move || {
        prepare();
        signals.forever().for_each(handle);
        signals.pending().for_each(handle);
    })?;
    *THREAD.lock() = Some((stop, thread));
    Ok(())
}

pub(super) fn watch() -> io::Result<()> {
    for signal in CRASHES {
        swap_handler(signal, Some(on_crash));
    }
    start_thread(listen()?, || ())
}

/// Does `work` while the thread for signals is gone, and then starts another, which calls `prepare` first.
/// No signal is lost.
pub fn alone<T>(work: impl FnOnce() -> T, prepare: fn()) -> io::Result<T> {
    let (signals, earlier) = (listen()?, THREAD.lock().take());
    if let Some((stop, thread)) = earlier {
        stop.close();
        let _ = thread.join();
    }
    let result = work();
    start_thread(signals, prepare).map(|()| result)
}
