//! Confines the process that runs a user's guest.
//!
//! In this order, while the process has one thread: the broker starts; Landlock takes away every
//! path; and seccomp takes away what no thread needs. Each later thread inherits both.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};
use landlock::*;

use crate::roles::{self, CustomFilters, Role};
use crate::{broker, process};

pub struct Sandbox<'a> {
    pub seccomp: bool,
    /// In the place of the roles' own, with `seccomp`.
    pub custom_filters: Option<CustomFilters>,
    pub landlock: bool,
    /// The first thread's, and so the widest.
    pub role: Role,
    /// The only paths that the process can still open.
    pub devices: &'a [&'a str],
    /// The broker closes its copies of these.
    pub ours_alone: &'a [BorrowedFd<'a>],
    /// Those that the broker starts with. By default they are all.
    pub rights: broker::Rights,
    /// What the broker puts on the command line of a clone.
    pub clone_flags: Vec<OsString>,
}

impl Sandbox<'_> {
    /// Whatever opens a file the first time that it is used must have been used.
    pub fn enter(self) -> Result<()> {
        guest_mm::prepare_for_confinement();
        let _ = process::local_time();
        let confine = || {
            roles::begin();
            broker::start(self.ours_alone, self.rights.clone(), &self.clone_flags)
                .context("cannot start the broker")?;
            if self.landlock {
                self.give_up_paths().context("cannot set Landlock up (do without it by --no-landlock)")?;
            }
            if self.seccomp {
                roles::begin_filtering(self.role, self.custom_filters.as_ref())
                    .context("cannot set seccomp up (do without it by --no-seccomp)")?;
            }
            roles::keep_dispatcher().context("cannot start a thread")
        };
        process::alone(confine, || roles::assume(Role::Plain))?
    }

    /// Also gives up TCP, and signals to other processes, as far as the host's Landlock goes.
    fn give_up_paths(&self) -> Result<(), RulesetError> {
        let abi = ABI::V6;
        Ruleset::default()
            .handle_access(AccessFs::from_all(abi))?
            .handle_access(AccessNet::from_all(abi))?
            .scope(Scope::from_all(abi))?
            .create()?
            .add_rules(path_beneath_rules(self.devices, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev))?
            .restrict_self()
            .map(drop)
    }
}
