//! What a VM is made of. The sections are both the bodies of API calls and the keys of the config
//! file, under Firecracker's names.

mod check;
mod file;
mod images;
mod sections;

use std::io;
use std::path::PathBuf;

use guest_mm::ByteSize;

pub(crate) use check::MAX_MIB;
pub(crate) use file::from_json;
pub use sections::*;

/// Everything that is decided before boot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VmConfig {
    /// `boot-source`
    pub boot_source: BootSource,
    /// `machine-config`
    pub machine: MachineConfig,
    /// `balloon`
    pub balloon: Option<BalloonConfig>,
    /// `memory-hotplug`
    pub hotplug: Option<HotplugConfig>,
    /// `memory`
    pub memory: MemoryConfig,
}

impl VmConfig {
    /// The memory that the guest boots with.
    pub fn boot_size(&self) -> ByteSize {
        ByteSize::from_mib(self.machine.mem_size_mib)
    }

    /// That, and all that can be plugged.
    pub fn max_size(&self) -> ByteSize {
        self.boot_size().saturating_add(ByteSize::from_mib(self.hotplug.map_or(0, |hotplug| hotplug.total_size_mib)))
    }
}

/// Why a configuration is refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The text is no JSON of the right shape.
    #[error("{0}")]
    Syntax(String),
    /// A value breaks a rule.
    #[error("{0}")]
    Value(String),
    /// Firecracker has this feature, and Bellows does not.
    #[error("Bellows does not support {0}: leave it out")]
    Unsupported(&'static str),
    /// The vCPU count is wrong.
    #[error(transparent)]
    Topology(#[from] bellows_arch::TopologyError),
    /// A file cannot be opened.
    #[error("cannot read the {role} {path:?}: {cause}; check the path and its permissions")]
    File {
        /// What the file is for.
        role: &'static str,
        /// Its name.
        path: PathBuf,
        /// The host's reason.
        cause: io::Error,
    },
    /// The kernel is none.
    #[error("cannot boot {0:?}")]
    Kernel(PathBuf, #[source] bellows_arch::KernelError),
    /// The images do not fit the guest.
    #[error(transparent)]
    Boot(#[from] bellows_arch::BootError),
}
