//! Confines the process around its VM.

use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use anyhow::Result;
use bellows_confine::broker::{self, Fixtures, Rights};
use bellows_confine::roles::{self, CustomFilters, Role};
use bellows_confine::sandbox::Sandbox;
use bellows_confine::{folders, process};

use crate::{Host, Vm, kvm, vm};

#[derive(Clone, clap::Args)]
pub(super) struct Flags {
    /// Let the monitor make any system call
    #[arg(long)]
    no_seccomp: bool,
    /// Use these filters of Firecracker's seccompiler in the place of Bellows' own
    #[arg(long, value_name = "PATH", conflicts_with = "no_seccomp")]
    seccomp_filter: Option<PathBuf>,
    /// Let the monitor open files by itself
    #[arg(long)]
    no_landlock: bool,
}

impl Flags {
    /// What a clone needs to run as its parent does.
    fn for_clones(&self, host: Host) -> Vec<OsString> {
        let all =
            [("--no-seccomp", self.no_seccomp), ("--no-landlock", self.no_landlock), ("--host=kvm", host == Host::Kvm)];
        let filters =
            self.seccomp_filter.iter().flat_map(|path| ["--seccomp-filter".into(), folders::absolute(path).into()]);
        all.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag.into()).chain(filters).collect()
    }

    /// It also serves to refuse a wrong file before anything is prepared.
    pub(super) fn custom_filters(&self) -> Result<Option<CustomFilters>> {
        self.seccomp_filter.as_deref().map(CustomFilters::read).transpose()
    }

    /// `role` is the first thread's, and so the widest. The broker closes its copies of `ours_alone`.
    pub(super) fn confine(&self, host: Host, role: Role, ours_alone: &[BorrowedFd<'_>]) -> Result<()> {
        self.confine_to(Rights::default(), host, role, ours_alone)
    }

    /// The same for a process whose broker has only these `rights` from its start.
    pub(super) fn confine_to(
        &self,
        rights: Rights,
        host: Host,
        role: Role,
        ours_alone: &[BorrowedFd<'_>],
    ) -> Result<()> {
        // Both open files the first time.
        let _ = (kvm::has_hardware_virtualization(), vm::host_cores());
        let sandbox = Sandbox {
            seccomp: !self.no_seccomp,
            custom_filters: self.custom_filters()?,
            landlock: !self.no_landlock,
            role,
            devices: &[kvm::DEVICE, "/dev/userfaultfd"],
            ours_alone,
            rights,
            clone_flags: self.for_clones(host),
        };
        sandbox.enter()
    }
}

/// Gives up what only building a VM needs. For the first thread, before the guest runs. `own` has what the VM does not know.
pub(super) fn tighten(vm: &Vm, own: Fixtures) -> io::Result<()> {
    let config = vm.config();
    config.drives_with_images().iter().try_for_each(|drive| broker::keep_disk(drive.right()))?;
    broker::restrict(Fixtures {
        has_passt: config.network_interfaces.iter().any(|it| it.is_on_passt()),
        vsock: config.vsock.map(|vsock| vsock.uds_path.into()),
        cold_path: config.cold_path.map(Into::into),
        ..own
    })?;
    roles::assume(Role::Control);
    vm.start_watching();
    process::trim_first_thread();
    Ok(())
}
