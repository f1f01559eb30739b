//! Confines the process around its VM.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use bellows_confine::broker::{self, Reach, Rights};
use bellows_confine::process;
use bellows_confine::roles::{self, Role};
use bellows_confine::sandbox::Sandbox;

use crate::{Host, Vm, kvm, vm};

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Flags {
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

    /// `role` is the first thread's, and so the widest. The broker closes its copies of `ours_alone`.
    pub(super) fn confine(self, host: Host, role: Role, ours_alone: &[BorrowedFd<'_>]) -> Result<()> {
        // Both open files the first time.
        let _ = (kvm::has_hardware_virtualization(), vm::host_cores());
        let sandbox = Sandbox {
            seccomp: !self.no_seccomp,
            landlock: !self.no_landlock,
            role,
            devices: &[kvm::DEVICE, "/dev/userfaultfd"],
            ours_alone,
            clone_flags: self.for_clones(host),
        };
        sandbox.enter()
    }
}

/// Gives up what only building a VM needs. For the first thread, before the guest runs.
pub(super) fn tighten(vm: &Vm, reach: Reach) {
    let config = vm.config();
    let (has_taps, has_passt) =
        (config.taps().next().is_some(), config.network_interfaces.iter().any(|it| it.is_on_passt()));
    broker::restrict(Rights {
        reach,
        vsock: config.vsock.map(|vsock| vsock.uds_path.into()),
        disks: config.drives.into_iter().map(|drive| (drive.path_on_host.into(), !drive.is_read_only)).collect(),
        has_taps,
        has_passt,
        cold_path: config.cold_path.map(Into::into),
    });
    roles::assume(Role::Control);
    vm.start_watching();
    process::trim_heap();
}
