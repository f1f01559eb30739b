//! Signals that end the process, and the exit codes that Firecracker gives some of them.

#![allow(unsafe_code)] // Reads and sets signal actions.

use std::ffi::c_int;
use std::io;
use std::ptr::null;

use libc::*;
use parking_lot::Mutex;
use signal_hook::iterator::Signals;
use signal_hook::low_level;

/// Handled on a thread, in good order.
const REQUESTS: [c_int; 9] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGXFSZ];
/// Handled where they happen, with as little as possible.
const CRASHES: [c_int; 6] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS];

type Interceptor = Box<dyn FnMut(c_int) -> bool + Send>;
static INTERCEPTOR: Mutex<Option<Interceptor>> = Mutex::new(None);

/// Offers every later request, and `SIGWINCH`, to `take`. Those that it declines have their usual effect.
pub(crate) fn intercept_signals(take: impl FnMut(c_int) -> bool + Send + 'static) {
    *INTERCEPTOR.lock() = Some(Box::new(take));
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
            let _ = low_level::emulate_default_handler(signal);
            128 + signal
        }
    })
}

/// Ends the process as `signal` does.
pub(crate) fn die_of(signal: c_int) -> ! {
    super::clean_up();
    end(signal)
}

extern "C" fn on_crash(signal: c_int) {
    super::terminal::restore_now();
    for part in ["bellows: stopped by ", low_level::signal_name(signal).unwrap_or("a signal"), "\n"] {
        let _ = rustix::io::write(rustix::stdio::stderr(), part.as_bytes());
    }
    end(signal)
}

/// Sets the handler if one is given, and returns the earlier one.
fn swap_handler(signal: c_int, handler: Option<extern "C" fn(c_int)>) -> sighandler_t {
    // SAFETY: zeros are a valid action, and the only handler passed is async-signal-safe.
    unsafe {
        let (mut action, mut earlier): (sigaction, sigaction) = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler.map_or(SIG_DFL, |handler| handler as usize), SA_ONSTACK);
        sigaction(signal, if handler.is_some() { &action } else { null() }, &mut earlier);
        earlier.sa_sigaction
    }
}

pub(super) fn watch() -> io::Result<()> {
    for signal in CRASHES {
        swap_handler(signal, Some(on_crash));
    }
    // What the parent ignores, as nohup does, stays ignored.
    let wanted = REQUESTS.into_iter().filter(|&signal| swap_handler(signal, None) != SIG_IGN);
    let mut signals = Signals::new(wanted.chain([SIGWINCH]))?;
    let watcher = std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in &mut signals {
            if !INTERCEPTOR.lock().as_mut().is_some_and(|take| take(signal)) && signal != SIGWINCH {
                die_of(signal);
            }
        }
    });
    watcher.map(drop)
}
