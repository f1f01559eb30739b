//! The bodies of the calls that save, restore and fork a VM, field by field.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::or_default;
use super::{ConfigError, HugePages, VmConfig};

/// A save.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct SnapshotCreate {
    /// The state file.
    pub snapshot_path: PathBuf,
    /// The memory file.
    pub mem_file_path: PathBuf,
    /// What goes into that.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<SnapshotType>")]
    pub snapshot_type: SnapshotType,
    /// Takes a running VM, which runs on while its memory is written.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub live: bool,
    /// Takes a running VM, which is paused until then.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub pause: bool,
    /// Takes a running VM, and stops it once the snapshot is whole, so that its disks stay as they were saved.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    #[schemars(with = "Option<bool>")]
    pub stop: bool,
    /// Compresses the memory file, which then only Bellows reads. A restore expands what the guest touches.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    #[schemars(with = "Option<bool>")]
    pub compress: bool,
    /// Makes the save incremental. This new folder beside the state file gets a base layer, which earlier snapshots may share, and
    /// the memory file only what differs from that. Only Bellows reads the two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mem_base_path: Option<PathBuf>,
    /// The disks that the snapshot is to hold. Each becomes a new folder beside the state file.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Option<Vec<DriveCopy>>")]
    pub drive_copies: Vec<DriveCopy>,
    /// Has it hold the images of read-only pmem devices, beside the state file.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    #[schemars(with = "Option<bool>")]
    pub hold_pmem: bool,
}

/// A new layered disk, with what a drive holds at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DriveCopy {
    /// Which drive.
    pub drive_id: String,
    /// Its folder, which must not exist yet.
    pub path_on_host: PathBuf,
}

impl DriveCopy {
    /// At `path_on_host`.
    pub fn new(drive_id: impl Into<String>, path_on_host: impl Into<PathBuf>) -> Self {
        Self { drive_id: drive_id.into(), path_on_host: path_on_host.into() }
    }
}

/// The body of `PUT /snapshot/rollback`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SnapshotRollback {
    /// The state file of a snapshot that holds its writable disks.
    pub(crate) snapshot_path: PathBuf,
    /// Its memory file.
    pub(crate) mem_file_path: PathBuf,
    /// Otherwise the VM is paused afterwards.
    #[schemars(extend("default" = true))]
    pub(crate) resume_vm: Option<bool>,
}

impl SnapshotCreate {
    /// A full save of a paused VM.
    pub fn new(snapshot_path: impl Into<PathBuf>, mem_file_path: impl Into<PathBuf>) -> Self {
        Self { snapshot_path: snapshot_path.into(), mem_file_path: mem_file_path.into(), ..Self::default() }
    }
}

/// What a save writes of the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(inline)]
pub enum SnapshotType {
    /// All of it.
    #[default]
    Full,
    /// What has changed since the last save or the restore.
    Diff,
}

/// A restore. It needs exactly one of `mem_backend` and `mem_file_path`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[schemars(extend("required" = ["snapshot_path"]))]
pub struct SnapshotLoad {
    /// The state file.
    pub snapshot_path: PathBuf,
    /// Where the memory comes from.
    pub mem_backend: Option<MemoryBackend>,
    /// Deprecated by Firecracker: a memory file, in the place of that.
    #[schemars(extend("deprecated" = true))]
    pub mem_file_path: Option<PathBuf>,
    /// Keeps diffs small.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub track_dirty_pages: bool,
    /// Deprecated by Firecracker: the same.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    #[schemars(extend("deprecated" = true))]
    pub enable_diff_snapshots: bool,
    /// Otherwise the VM is paused.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub resume_vm: bool,
    /// Other taps than the saved VM had.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<NetworkOverride>>")]
    pub network_overrides: Vec<NetworkOverride>,
    /// Another socket.
    pub vsock_override: Option<VsockOverride>,
    /// Other images.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<DriveOverride>>")]
    pub drive_overrides: Vec<DriveOverride>,
    /// Gives each of these drives a new disk: a private layer over those that the snapshot holds.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<DriveCopy>>")]
    pub drive_copies: Vec<DriveCopy>,
    /// Removes those disks when the process ends. Read-only ones always go then.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub remove_disks: bool,
    /// Has the guest's clock leap by the time since the save.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub clock_realtime: bool,
    /// Other host pages.
    #[serde(deserialize_with = "saved_or_given")]
    #[schemars(schema_with = "super::schema::saved_or_given_pages")]
    pub huge_pages: Option<HugePages>,
    /// Notes the pages that the guest touches, until they are written as a working set.
    #[serde(deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub record_working_set: bool,
    /// A working set to bring in before the guest runs.
    pub working_set_path: Option<PathBuf>,
}

impl SnapshotLoad {
    /// From a memory file, and paused.
    pub fn new(snapshot_path: impl Into<PathBuf>, mem_file_path: impl Into<PathBuf>) -> Self {
        let backend = MemoryBackend { backend_type: BackendType::File, backend_path: mem_file_path.into() };
        Self { snapshot_path: snapshot_path.into(), mem_backend: Some(backend), ..Self::default() }
    }

    pub(crate) fn backend(&self) -> Result<MemoryBackend, ConfigError> {
        let file = self
            .mem_file_path
            .clone()
            .map(|backend_path| MemoryBackend { backend_type: BackendType::File, backend_path });
        let flaw = || ConfigError::Value("a load needs one of mem_backend and mem_file_path: set the first".into());
        self.mem_backend.clone().xor(file).ok_or_else(flaw)
    }
}

fn saved_or_given<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<HugePages>, D::Error> {
    let name = Option::<String>::deserialize(from)?.filter(|name| name != "Snapshot");
    name.map(|name| HugePages::deserialize(serde::de::value::StringDeserializer::new(name))).transpose()
}

/// Where a restored VM's memory comes from.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MemoryBackend {
    /// What the path names.
    pub backend_type: BackendType,
    /// A file or a socket.
    pub backend_path: PathBuf,
}

/// The kinds of [`MemoryBackend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(inline, description = "")]
pub enum BackendType {
    /// A memory file.
    File,
    /// The socket of a page-fault handler.
    Uffd,
}

/// Another tap for an interface.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkOverride {
    /// Which interface.
    pub iface_id: String,
    /// The host's tap.
    pub host_dev_name: String,
}

/// Another socket for vsock.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VsockOverride {
    /// Where the host calls the guest.
    pub uds_path: PathBuf,
}

/// Another image for a disk.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DriveOverride {
    /// Which disk.
    pub drive_id: String,
    /// A copy of the image as it was at the save.
    pub path_on_host: PathBuf,
    /// Takes the image whatever it holds. The guest must have nothing of the earlier one mounted or cached.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "std::ops::Not::not")]
    #[schemars(with = "Option<bool>")]
    pub swapped: bool,
}

impl DriveOverride {
    /// For a faithful copy.
    pub fn new(drive_id: impl Into<String>, path_on_host: impl Into<PathBuf>) -> Self {
        Self { drive_id: drive_id.into(), path_on_host: path_on_host.into(), swapped: false }
    }
}

/// One clone of a fork. Each writable drive, each tap and the vsock socket needs an override.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Clone", extend("required" = ["api_sock"]))]
pub(crate) struct CloneConfig {
    pub(crate) api_sock: PathBuf,
    /// By default the parent's, with a number.
    pub(crate) id: Option<String>,
    pub(crate) console_sock: Option<PathBuf>,
    /// Without it the clone has no log.
    pub(crate) log_path: Option<PathBuf>,
    /// By default the parent's.
    pub(crate) limit_mib: Option<u64>,
    /// What a pool has admitted it with. A clone does not inherit its parent's.
    pub(crate) share_mib: Option<u64>,
    /// By default the parent's. The store is an unnamed file beside that path.
    pub(crate) cold_path: Option<PathBuf>,
    /// Keeps the parent's host name, MAC addresses and machine id.
    pub(crate) keep_identity: bool,
    /// Removes the disks that `copy_disks` has made for it when it ends. Read-only ones always go then.
    pub(crate) remove_disks: bool,
    pub(crate) network_overrides: Vec<NetworkOverride>,
    pub(crate) vsock_override: Option<VsockOverride>,
    pub(crate) drive_overrides: Vec<DriveOverride>,
    /// Those of its disks that the parent makes, which only that says.
    #[schemars(skip)]
    pub(crate) copies: Vec<DriveCopy>,
}

impl VmConfig {
    /// Points the devices at other taps, another socket and other images.
    pub(crate) fn redirect(
        &mut self,
        taps: &[NetworkOverride],
        vsock: Option<&VsockOverride>,
        drives: &[DriveOverride],
    ) -> Result<(), ConfigError> {
        let lacks = |what: String| ConfigError::Value(format!("the VM has no {what}: leave its override out"));
        for NetworkOverride { iface_id: id, host_dev_name } in taps {
            let section = self.network_interfaces.iter_mut().find(|section| section.iface_id == *id);
            section.ok_or_else(|| lacks(format!("network interface {id}")))?.host_dev_name = host_dev_name.clone();
        }
        for DriveOverride { drive_id: id, path_on_host, .. } in drives {
            let section = self.drives.iter_mut().find(|section| section.drive_id == *id);
            section.ok_or_else(|| lacks(format!("drive {id}")))?.path_on_host = path_on_host.clone();
        }
        if let Some(VsockOverride { uds_path }) = vsock {
            self.vsock.as_mut().ok_or_else(|| lacks("vsock".into()))?.uds_path = uds_path.clone();
        }
        self.check()
    }
}
