//! Starts the devices' threads, and lets the process prepare each one, as confinement needs.

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use bellows_on_call::{Duty, Next, OnCall, Source};

/// What a thread works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// The balloon, free page reports or hotplug memory.
    Memory,
    /// A disk.
    Disk,
    /// The link to another process that serves one.
    Vhost,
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

/// `work` gets a thread whenever one of `sources` is readable or its bell rings.
pub(crate) fn on_call(
    kind: Kind,
    name: String,
    sources: Vec<Source>,
    mut work: impl FnMut(Duration) -> Next + Send + 'static,
) -> io::Result<OnCall> {
    let prepare = Box::new(move || _ = PREPARE.get().inspect(|prepare| prepare(kind)));
    // The signals are blocked here, since work that the host refuses a thread is not prepared.
    Duty { name, sources, due: None, may_block: kind == Kind::Output, prepare }.take_on(move |patience| {
        block_sigpipe();
        if kind == Kind::Disk {
            // A write past the limit on a file's size then only fails.
            let _ = vmm_sys_util::signal::block_signal(libc::SIGXFSZ);
        }
        work(patience)
    })
}
