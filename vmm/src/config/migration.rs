//! The bodies of the calls that move a VM, field by field.

use std::path::PathBuf;

use bellows_migration::{Mode, Plan, Side};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::or_default;

/// The body of `PUT /migration/send`.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MigrationSend {
    /// Where the destination listens: `HOST:PORT`, or a socket's path with a slash.
    pub(crate) address: String,
    /// For TCP, a folder with `ca.pem`, `cert.pem` and `key.pem`.
    pub(crate) tls_path: Option<PathBuf>,
    /// Does without those, so that whoever is on the network can read and change the guest.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub(crate) insecure: bool,
    /// When the memory moves.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Mode>")]
    pub(crate) mode: Mode,
    /// The longest that the guest should be paused.
    #[schemars(extend("default" = Plan::DOWNTIME_MS))]
    pub(crate) downtime_ms: Option<u32>,
    /// For memory, up to 16. By default one for each core, from 2 to 8.
    pub(crate) streams: Option<u32>,
}

/// The body of `PUT /migration/receive`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MigrationReceive {
    /// Where to listen: `HOST:PORT`, or a socket's path with a slash.
    pub(crate) address: String,
    /// For TCP, a folder with `ca.pem`, `cert.pem` and `key.pem`.
    pub(crate) tls_path: Option<PathBuf>,
    /// Does without those, and takes a guest from whoever calls first.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub(crate) insecure: bool,
    /// The folder in which the guest's disks and pmem images are made.
    pub(crate) disks_path: Option<PathBuf>,
    /// Removes those when the process ends. Read-only ones always go then.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub(crate) remove_disks: bool,
    /// Layered disks whose sealed layers need not be sent.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<PathBuf>>")]
    pub(crate) base_paths: Vec<PathBuf>,
    /// A snapshot whose pages need not be sent.
    pub(crate) base_snapshot: Option<BaseSnapshot>,
    /// A tap for each of the guest's interfaces, in their order.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<String>>")]
    pub(crate) host_dev_names: Vec<String>,
    /// The socket for a guest that has vsock.
    pub(crate) uds_path: Option<PathBuf>,
}

/// The files of a snapshot that a guest has been restored from, or saved to.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct BaseSnapshot {
    /// The state file.
    pub(crate) snapshot_path: PathBuf,
    /// The memory file.
    pub(crate) mem_file_path: PathBuf,
}

/// The body of `PATCH /migration`. It needs exactly one field.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MigrationUpdate {
    /// Leaves the guest with the source.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub(crate) cancel: bool,
    /// Where a guest that is in doubt is to run.
    pub(crate) settle: Option<Side>,
}

/// The body of `PUT /upgrade`.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Upgrade {
    /// The Bellows that is to run the guest.
    pub(crate) binary_path: PathBuf,
    /// The longest that the guest should be paused.
    #[schemars(extend("default" = Plan::DOWNTIME_MS))]
    pub(crate) downtime_ms: Option<u32>,
}
