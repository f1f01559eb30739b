//! What a VM is made of. The sections are both the bodies of API calls and the keys of the config
//! file, under Firecracker's names.

mod check;
mod command_line;
mod cpu;
mod devices;
mod file;
mod json;
mod migration;
mod mmds;
mod numa;
mod rates;
mod reporting;
pub(crate) mod schema;
mod sections;
mod snapshots;

use std::io;
use std::path::{Path, PathBuf};

use bellows_devices::virtio::MOST_LANES;
use guest_mm::ByteSize;

pub(crate) use check::{MAX_MIB, MAX_PAGER_THREADS, check_name};
pub use cpu::CpuConfig;
pub use devices::*;
pub(crate) use file::{Sections, metadata_from_file};
pub(crate) use json::{Body, any_json, from_json};
pub(crate) use migration::*;
pub use mmds::*;
pub use numa::NumaConfig;
pub use rates::*;
pub use reporting::*;
pub use sections::*;
pub use snapshots::*;

/// Everything that is decided before boot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VmConfig {
    /// `boot-source`
    pub boot_source: BootSource,
    /// `machine-config`
    pub machine: MachineConfig,
    /// `cpu-config`, which comes before the `cpu_template` of `machine`. It is made by serde.
    pub cpu: Option<CpuConfig>,
    /// `vcpu-hotplug`. With it, the `vcpu_count` of a running guest's `machine` is what that has last been asked to have.
    pub vcpu_hotplug: Option<VcpuHotplugConfig>,
    /// `numa`
    pub numa: Option<NumaConfig>,
    /// `balloon`
    pub balloon: Option<BalloonConfig>,
    /// `memory-hotplug`
    pub hotplug: Option<HotplugConfig>,
    /// `memory`
    pub memory: MemoryConfig,
    /// `cold_path` of `memory`: the cold store's file, or a folder for an unnamed one. By default it is
    /// unnamed, on a disk.
    pub cold_path: Option<PathBuf>,
    /// `drives`. The guest finds the root device first, and the others in this order.
    pub drives: Vec<DriveConfig>,
    /// `pmem`, in the order in which the guest finds them.
    pub pmem: Vec<PmemConfig>,
    /// `network-interfaces`, in the order in which the guest finds them.
    pub network_interfaces: Vec<NetworkConfig>,
    /// `mmds-config`. What the guest reads there is in [`Options::metadata`](crate::Options::metadata).
    pub mmds: Option<MmdsConfig>,
    /// `vsock`
    pub vsock: Option<VsockConfig>,
    /// `agent`: gives a guest without `vsock` that device all the same, for Bellows' agent alone.
    pub agent: bool,
    /// `pci`: puts the virtio devices on a PCI bus, where disks and interfaces have several queues, and can come and go.
    pub pci: bool,
    /// `entropy`
    pub entropy: Option<EntropyConfig>,
    /// `serial`
    pub serial: Option<SerialConfig>,
    /// `logger`, which is for the process to act on. The library logs through `tracing`.
    pub logger: Option<LoggerConfig>,
    /// `metrics`, which is also for the process. The library has [`Vm::counts`](crate::Vm::counts).
    pub metrics: Option<MetricsConfig>,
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

    /// The vCPUs that the guest has room for.
    pub(crate) fn most_vcpus(&self) -> u32 {
        self.vcpu_hotplug.map_or(self.machine.vcpu_count, |hotplug| hotplug.max_vcpu_count)
    }

    /// An allowance for the monitor, its broker, and the tables of KVM and the host for so much `plugged` memory.
    pub(crate) fn overhead(&self, plugged: ByteSize) -> ByteSize {
        const PROCESSES: u64 = 4 << 20;
        const PER_VCPU: u64 = 256 << 10;
        ByteSize::new(PROCESSES + PER_VCPU * u64::from(self.most_vcpus()) + plugged.bytes() / 256)
    }

    pub(crate) fn has_vsock_device(&self) -> bool {
        self.vsock.is_some() || self.agent
    }

    /// The queues of each disk, and the pairs of queues of each interface.
    pub(crate) fn lanes(&self) -> usize {
        if self.pci { MOST_LANES.min(self.most_vcpus() as usize) } else { 1 }
    }

    /// The drives that the monitor serves itself.
    pub(crate) fn drives_with_images(&self) -> Vec<DriveConfig> {
        self.drives.iter().filter(|drive| drive.socket.is_none()).cloned().collect()
    }

    /// Those of the others' back ends.
    pub(crate) fn vhost_sockets(&self) -> impl Iterator<Item = &String> {
        self.drives.iter().filter_map(|drive| drive.socket.as_ref())
    }

    pub(crate) fn published_ports(&self) -> Vec<PublishedPort> {
        self.network_interfaces.iter().flat_map(|interface| interface.publish.clone()).collect()
    }

    /// The interfaces that are not on passt.
    pub(crate) fn taps(&self) -> impl Iterator<Item = &NetworkConfig> {
        self.network_interfaces.iter().filter(|interface| !interface.is_on_passt())
    }

    /// Every file that it names.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        let others = [
            self.cold_path.as_ref(),
            self.vsock.as_ref().map(|vsock| &vsock.uds_path),
            self.serial.as_ref().and_then(|serial| serial.serial_out_path.as_ref()),
            self.logger.as_ref().and_then(|logger| logger.log_path.as_ref()),
            self.metrics.as_ref().map(|metrics| &metrics.metrics_path),
        ];
        let disks =
            self.drives.iter().map(|drive| &drive.path_on_host).chain(self.pmem.iter().map(|it| &it.path_on_host));
        self.boot_source.paths().chain(disks.chain(others.into_iter().flatten()).map(PathBuf::as_path))
    }
}

impl BootSource {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        [self.kernel_image_path.as_path()].into_iter().chain(self.initrd_path.as_deref())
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
    /// Something of the host that a device needs cannot be had.
    #[error("cannot use {what}: {cause}; {fix}")]
    Backend {
        /// What it is, with its name.
        what: String,
        /// The host's reason.
        cause: io::Error,
        /// What may help.
        fix: &'static str,
    },
    /// The kernel is none.
    #[error("cannot boot {0:?}")]
    Kernel(PathBuf, #[source] bellows_arch::KernelError),
    /// The images do not fit the guest.
    #[error(transparent)]
    Boot(#[from] bellows_arch::BootError),
}
