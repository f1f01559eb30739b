//! What each kind of thread may do. A thread inherits its parent's filter, and first of all narrows it to its [`Role`].

mod custom;
mod filters;
mod kvm_ioctls;
mod seccomp;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Once, OnceLock};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use bellows_devices::threads::{self, Kind};
use bellows_on_call::{Duty, Next, Source};

pub use custom::CustomFilters;
pub use filters::Role;
use seccomp::Filters;

use crate::process::{self, priority};

// Relaxed: it is set while there is one thread.
static STARTED: AtomicBool = AtomicBool::new(false);
static FILTERS: OnceLock<Filters> = OnceLock::new();

/// From here on each new thread takes its role. The caller must be the only one.
pub(crate) fn begin() {
    STARTED.store(true, Relaxed);
    threads::prepare_with(|kind| assume_on_call(role_of(kind)));
}

/// The same for the roles' filters. The caller gets that of `role`, which must be the widest.
pub(crate) fn begin_filtering(role: Role, custom: Option<&CustomFilters>) -> seccompiler::Result<()> {
    let filters = Filters::new(custom)?;
    filters.install(role).map(|()| _ = FILTERS.set(filters))
}

/// Later the first thread no longer has the rights that the dispatcher must pass on.
pub(crate) fn keep_dispatcher() -> std::io::Result<()> {
    bellows_on_call::keep_dispatcher(|| assume(Role::Dispatch), || assume(Role::Plain))
}

fn role_of(kind: Kind) -> Role {
    match kind {
        Kind::Memory | Kind::Entropy => Role::Memory,
        Kind::Disk => Role::Disk,
        Kind::Vhost => Role::Vhost,
        Kind::Network => Role::Network,
        Kind::Vsock => Role::Vsock,
        _ => Role::Plain,
    }
}

/// Gives this thread its role's priority and filter. It never goes on with a wider filter. In a
/// process that is not ours to confine, it does nothing.
pub fn assume(role: Role) {
    if let Err(error) = try_to_assume(role) {
        process::notice(format_args!("cannot confine a thread: {error}"));
        process::exit(1);
    }
}

/// The same for a thread that the dispatcher starts under a running guest. If the host has no room for another filter, it keeps the
/// dispatcher's, under which the work is also done where the host refuses the thread.
pub fn assume_on_call(role: Role) {
    static WARNING: Once = Once::new();
    if let Err(error) = try_to_assume(role) {
        WARNING.call_once(|| {
            tracing::warn!(
                "a thread goes on with the dispatcher's seccomp filter, since the host refuses its own: {error}"
            );
        });
    }
}

fn try_to_assume(role: Role) -> seccompiler::Result<()> {
    match role {
        _ if !STARTED.load(Relaxed) => return Ok(()),
        Role::Control | Role::Disk => {
            priority::hurry();
            process::outlive_file_size_limit();
        }
        Role::Vhost | Role::Network | Role::Vsock => priority::hurry(),
        Role::Evict => process::outlive_file_size_limit(),
        _ => {}
    }
    FILTERS.get().map_or(Ok(()), |filters| filters.install(role))
}

/// Starts a thread that has `role` from its start.
pub fn spawn(
    role: Role,
    name: impl Into<String>,
    body: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    Builder::new().name(name.into()).spawn(move || {
        assume(role);
        body();
    })
}

/// Until `work` is done, gives it a thread with `role` whenever one of `sources` is readable. [`Role::Dispatch`] must cover that role.
pub fn on_call(
    role: Role,
    name: &str,
    sources: Vec<Source>,
    work: impl FnMut(Duration) -> Next + Send + 'static,
) -> std::io::Result<()> {
    let duty = Duty {
        name: name.into(),
        sources,
        due: None,
        may_block: false,
        prepare: Box::new(move || assume_on_call(role)),
    };
    duty.take_on(work).map(|on_call| drop(on_call.detach()))
}
