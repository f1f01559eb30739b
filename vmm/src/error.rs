//! Why a VM cannot start, refuses a request, or stops.

use std::io;
use std::path::{Path, PathBuf};

use guest_mm::{ByteSize, Gpa, Stall};

use crate::config::ConfigError;
use crate::kvm::GateError;

/// A refused request has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The configuration, or a file that it names, is wrong.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// KVM cannot be used here.
    #[error(transparent)]
    Gate(#[from] GateError),
    /// The host's processor cannot address all of the guest's memory.
    #[error("the guest's memory would end at {end}, and this processor reaches {limit}: give it less")]
    Unaddressable {
        /// The top of the guest's memory.
        end: ByteSize,
        /// The top of what KVM can map.
        limit: ByteSize,
    },
    /// The host's KVM was built for fewer.
    #[error("this host's KVM gives a guest at most {0} vCPUs: choose fewer")]
    TooManyVcpus(usize),
    /// The CPU template does not fit this host.
    #[error("cannot use the CPU template: {0}")]
    Template(String),
    /// The address space failed.
    #[error(transparent)]
    Memory(#[from] guest_mm::Error),
    /// A snapshot cannot be written or used.
    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    /// Another guest or drive has this image, and one of the two would write to it.
    #[error(
        "the disk {0:?} is in use: stop the guest that has it, give this one a copy, or make it read-only for both"
    )]
    DiskInUse(PathBuf),
    /// A call to KVM or to the host kernel failed.
    #[error("cannot {action}")]
    Host {
        /// What was tried.
        action: &'static str,
        /// The host's reason.
        source: io::Error,
    },
    /// The request needs a device that the VM was started without.
    #[error("the VM has no {0}: configure it before boot")]
    NoDevice(&'static str),
    /// The request needs the guest's help.
    #[error("the guest has not started its {0} driver: wait for it to boot, or load the driver")]
    NoDriver(&'static str),
    /// The request needs Bellows' agent in the guest.
    #[error("the guest takes no commands or files, since {0}")]
    NoAgent(&'static str),
    /// A vCPU did not come to a halt.
    #[error(
        "a vCPU cannot pause, most likely because nothing reads the console, or a page or an unplug is held up: the VM runs on"
    )]
    Busy,
    /// A device, a vCPU or an earlier request has stood still for too long.
    #[error("{0} is stuck, perhaps on a disk or a page-fault handler: try again once that answers")]
    Stuck(String),
    /// The request must wait until the cold store lets the VM go on.
    #[error("the VM is held up, since {0}")]
    Stalled(Stall),
    /// Only a paused VM has a state to save.
    #[error("the VM is running or has ended: only a paused one can be saved")]
    NotPaused,
    /// A saved machine does not fit this host, or its configuration.
    #[error("cannot restore the snapshot: {0}")]
    Unrestorable(String),
    /// A guest that was to come here has stayed where it was, or cannot get all of its memory.
    #[error("the migration has failed: {0}")]
    Migration(String),
    /// The guest used memory that it does not have.
    #[error("the guest touched memory at {0} that is unplugged or protected")]
    Forbidden(Gpa),
    /// KVM cannot go on with a vCPU.
    #[error("vCPU {0} stopped with {1}")]
    Vcpu(u32, String),
}

/// Why a snapshot cannot be written or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// The host refuses.
    #[error("cannot {action} {path:?}: {cause}")]
    File {
        /// What was tried, and on what.
        action: &'static str,
        /// Its name.
        path: PathBuf,
        /// The host's reason.
        cause: io::Error,
    },
    /// A file is not what it must be.
    #[error("cannot use the {role} {path:?}: {flaw}")]
    Unusable {
        /// What the file is for.
        role: &'static str,
        /// Its name.
        path: PathBuf,
        /// What is wrong, and what may help.
        flaw: String,
    },
    /// The request cannot be met.
    #[error("{0}")]
    Refused(String),
}

pub(crate) fn file_call(action: &'static str, path: &Path) -> impl Fn(io::Error) -> SnapshotError + Copy {
    move |cause| SnapshotError::File { action, path: path.into(), cause }
}

pub(crate) fn unusable(role: &'static str, path: &Path, flaw: impl ToString) -> SnapshotError {
    SnapshotError::Unusable { role, path: path.into(), flaw: flaw.to_string() }
}

pub(crate) fn host_call<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::Host { action, source: source.into() }
}
