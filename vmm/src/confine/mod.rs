//! Confines the process that runs a user's guest. `docs/security.md` says what that is worth.
//!
//! In this order, while the process has one thread: the broker starts; Landlock takes away every
//! path; and seccomp takes away what no thread needs. Each later thread inherits both, and first of
//! all narrows its filter to its [`Role`]. The first thread does so once it has built the VM.

mod filters;
mod paths;
mod seccomp;

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};
use bellows_devices::threads::{self, Kind};

pub(crate) use filters::Role;

use crate::broker::{self, Rights};
use crate::process::priority;
use crate::{Vm, kvm, process};

// Relaxed: both are set while there is one thread.
static STARTED: AtomicBool = AtomicBool::new(false);
static FILTERS: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Flags {
    /// Let the monitor make any system call
    #[arg(long)]
    no_seccomp: bool,
    /// Let the monitor open files by itself
    #[arg(long)]
    no_landlock: bool,
}

/// The broker closes its copies of `ours_alone`.
pub(crate) fn process(flags: Flags, ours_alone: &[BorrowedFd<'_>]) -> Result<()> {
    // All three read files the first time.
    let _ = (kvm::has_hardware_virtualization(), crate::vm::host_cores(), process::local_time());
    threads::prepare_with(|kind| assume(role_of(kind)));
    process::alone(|| {
        STARTED.store(true, Relaxed);
        broker::start(ours_alone).context("cannot start the broker")?;
        if !flags.no_landlock {
            paths::give_up().context("cannot set Landlock up (do without it by --no-landlock)")?;
        }
        if !flags.no_seccomp {
            seccomp::install(Role::Starter).context("cannot set seccomp up (do without it by --no-seccomp)")?;
            FILTERS.store(true, Relaxed);
        }
        Ok(())
    })?
}

/// Gives up what only building a VM needs, and then lets its guest run. For the first thread.
pub(crate) fn release(vm: &Vm, has_api: bool) {
    broker::restrict(Rights::of(&vm.config(), has_api));
    assume(Role::Control);
    vm.resume();
}

fn role_of(kind: Kind) -> Role {
    match kind {
        Kind::Memory => Role::Reclaim,
        Kind::Entropy => Role::Paging,
        Kind::Disk => Role::Disk,
        Kind::Network => Role::Network,
        Kind::Vsock => Role::Vsock,
        _ => Role::Plain,
    }
}

/// Gives this thread its role's priority and filter. It never goes on with a wider filter. In a
/// process that is not ours to confine, it does nothing.
pub(crate) fn assume(role: Role) {
    match role {
        _ if !STARTED.load(Relaxed) => return,
        Role::Control | Role::Disk | Role::Network | Role::Vsock => priority::hurry(),
        Role::Reclaim => priority::give_way(),
        _ => {}
    }
    if FILTERS.load(Relaxed)
        && let Err(error) = seccomp::install(role)
    {
        process::notice(format_args!("cannot confine a thread: {error}"));
        process::exit(1);
    }
}

/// Starts a thread that has `role` from its start.
pub(crate) fn spawn(
    role: Role,
    name: impl Into<String>,
    body: impl FnOnce() + Send + 'static,
) -> std::io::Result<JoinHandle<()>> {
    Builder::new().name(name.into()).spawn(move || {
        assume(role);
        body();
    })
}
