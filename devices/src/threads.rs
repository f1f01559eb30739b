//! Starts the devices' threads, and lets the process prepare each one, as confinement needs.

use std::io;
use std::sync::OnceLock;
use std::thread::{Builder, JoinHandle};

/// What a thread works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The balloon, free page reports or hotplug memory.
    Memory,
    /// A disk.
    Disk,
    /// A network interface.
    Network,
    /// vsock.
    Vsock,
    /// The entropy device.
    Entropy,
    /// An [`Output`](crate::Output).
    Output,
}

static PREPARE: OnceLock<fn(Kind)> = OnceLock::new();

/// Has every later thread of this crate call `prepare` before anything else. Only the first call counts.
pub fn prepare_with(prepare: fn(Kind)) {
    PREPARE.get_or_init(|| prepare);
}

/// A guest can have a closed socket written to, and the program around this crate may not ignore the signal.
pub(crate) fn block_sigpipe() {
    // This fails only if it is blocked already.
    let _ = vmm_sys_util::signal::block_signal(libc::SIGPIPE);
}

pub(crate) fn spawn(kind: Kind, name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Builder::new().name(name).spawn(move || {
        block_sigpipe();
        PREPARE.get().inspect(|prepare| prepare(kind));
        body();
    })
}
