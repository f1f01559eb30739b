//! Confines the process that runs a user's guest. `docs/security.md` says what that is worth.
//!
//! In this order, while the process has one thread: the broker starts; Landlock takes away every
//! path; and seccomp takes away what no thread needs. Each later thread inherits both, and first of
//! all narrows its filter to its [`Role`]. The first thread does so once it has built the VM.

mod filters;
mod paths;
mod seccomp;

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};
use bellows_devices::threads::{self, Kind};

pub(crate) use filters::Role;

use crate::broker::{self, Reach, Rights};
use crate::process::priority;
use crate::{Host, Vm, kvm, process};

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

impl Flags {
    /// What a clone needs to run as its parent does.
    fn for_clones(self, host: Host) -> Vec<OsString> {
        let all =
            [("--no-seccomp", self.no_seccomp), ("--no-landlock", self.no_landlock), ("--host=kvm", host == Host::Kvm)];
        all.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.into()).collect()
    }
}

/// `role` is the first thread's, and so the widest. The broker closes its copies of `ours_alone`.
pub(crate) fn process(flags: Flags, host: Host, role: Role, ours_alone: &[BorrowedFd<'_>]) -> Result<()> {
    // All of these open files the first time.
    guest_mm::prepare_for_confinement();
    let _ = (kvm::has_hardware_virtualization(), crate::vm::host_cores(), process::local_time());
    threads::prepare_with(|kind| assume(role_of(kind)));
    process::alone(|| {
        STARTED.store(true, Relaxed);
        broker::start(ours_alone, &flags.for_clones(host)).context("cannot start the broker")?;
        if !flags.no_landlock {
            paths::give_up().context("cannot set Landlock up (do without it by --no-landlock)")?;
        }
        if !flags.no_seccomp {
            seccomp::install(role).context("cannot set seccomp up (do without it by --no-seccomp)")?;
            FILTERS.store(true, Relaxed);
        }
        Ok(())
    })?
}

/// Gives up what only building a VM needs. For the first thread, before the guest runs.
pub(crate) fn tighten(vm: &Vm, reach: Reach) {
    broker::restrict(Rights::of(&vm.config(), reach));
    assume(Role::Control);
    vm.start_watching();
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
        Role::Control => {
            priority::hurry();
            process::outlive_file_size_limit();
        }
        Role::Disk | Role::Network | Role::Vsock => priority::hurry(),
        Role::Evict => process::outlive_file_size_limit(),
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
