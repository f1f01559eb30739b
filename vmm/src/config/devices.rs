//! The sections for disks, pmem, network, vsock, entropy and the serial port, field by field.

use std::fmt;
use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::{lossy, lossy_if_any, null_if_empty, or_default};
use super::{RateLimiter, TokenBucket};

/// A disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Drive", extend("required" = ["drive_id", "is_root_device"]))]
pub struct DriveConfig {
    /// Its name in the API.
    pub drive_id: String,
    /// A file, a block device or a folder of layers. A drive has either this or `socket`.
    #[serde(default, deserialize_with = "or_default", serialize_with = "null_if_empty")]
    #[schemars(with = "Option<PathBuf>")]
    pub path_on_host: PathBuf,
    /// Makes it `/dev/vda`, and names it in `root=`.
    pub is_root_device: bool,
    /// The partition that `root=` names instead.
    pub partuuid: Option<String>,
    /// Opens it for reading only.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub is_read_only: bool,
    /// Whether the guest can make its writes durable.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<CacheType>")]
    pub cache_type: CacheType,
    /// How the host is asked.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<IoEngine>")]
    pub io_engine: IoEngine,
    /// On reads and writes together.
    pub rate_limiter: Option<RateLimiter>,
    /// That of a vhost-user back end, which serves the disk, and gets all of guest memory for that.
    pub socket: Option<String>,
}

impl DriveConfig {
    /// A writable disk that is not the root device, with Firecracker's defaults.
    pub fn new(drive_id: impl Into<String>, path_on_host: impl Into<PathBuf>) -> Self {
        Self { drive_id: drive_id.into(), path_on_host: path_on_host.into(), ..Self::default() }
    }
}

/// What becomes of a guest's flushes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(inline)]
pub enum CacheType {
    /// It sends none. Its writes outlast the monitor, and may not outlast a crash of the host.
    #[default]
    Unsafe,
    /// Each reaches the host's storage.
    Writeback,
}

/// How a disk's requests reach the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(inline)]
pub enum IoEngine {
    /// One at a time.
    #[default]
    Sync,
    /// Many at a time, through io_uring.
    Async,
}

/// What changes about a running disk.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct DriveUpdate {
    /// Which one.
    pub drive_id: String,
    /// Another image, or the same with a new size.
    pub path_on_host: Option<PathBuf>,
    /// A bucket that it lacks stays as it is.
    pub rate_limiter: Option<RateLimiter>,
}

/// A file in the guest's address space.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Pmem")]
pub struct PmemConfig {
    /// Its name in the API.
    pub id: String,
    /// A regular file. The guest sees it padded to a multiple of 2 MiB.
    #[serde(serialize_with = "lossy")]
    pub path_on_host: PathBuf,
    /// Names it in `root=`.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub root_device: bool,
    /// Opens it for reading only. The guest's writes are then dropped.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub read_only: bool,
    /// On flushes, each of which counts as all of its bytes.
    pub rate_limiter: Option<RateLimiter>,
}

impl PmemConfig {
    /// A writable one that is not the root device, as is Firecracker's default.
    pub fn new(id: impl Into<String>, path_on_host: impl Into<PathBuf>) -> Self {
        Self { id: id.into(), path_on_host: path_on_host.into(), ..Self::default() }
    }
}

/// What changes about a running pmem device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct PmemUpdate {
    /// Which one.
    pub id: String,
    /// A bucket that it lacks stays as it is.
    pub rate_limiter: Option<RateLimiter>,
}

/// A network interface.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Interface")]
pub struct NetworkConfig {
    /// Its name in the API.
    pub iface_id: String,
    /// The host's tap, or `:passt` for a network that needs none.
    pub host_dev_name: String,
    /// With `:passt`, the guest's ports that the host reaches. A snapshot does not keep them.
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Option<Vec<PublishedPort>>")]
    pub publish: Vec<PublishedPort>,
    /// Without one the guest picks its own.
    pub guest_mac: Option<MacAddress>,
    /// Without one the guest picks its own.
    #[schemars(range(min = 68))]
    pub mtu: Option<u16>,
    /// On what the guest receives.
    pub rx_rate_limiter: Option<RateLimiter>,
    /// On what it sends.
    pub tx_rate_limiter: Option<RateLimiter>,
}

/// A TCP port of the host's loopback that leads to one of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PublishedPort {
    /// On 127.0.0.1.
    pub host_port: NonZeroU16,
    /// On the guest's interface.
    pub guest_port: NonZeroU16,
}

impl NetworkConfig {
    /// In the place of a tap's name, which has no colon.
    pub const PASST: &str = bellows_confine::broker::PASST;

    /// Whether passt serves it, and no tap.
    pub fn is_on_passt(&self) -> bool {
        self.host_dev_name == Self::PASST
    }

    /// With no limits.
    pub fn new(iface_id: impl Into<String>, host_dev_name: impl Into<String>) -> Self {
        Self { iface_id: iface_id.into(), host_dev_name: host_dev_name.into(), ..Self::default() }
    }
}

/// What changes about a running interface. A bucket that it lacks stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "InterfaceUpdate")]
pub struct NetworkUpdate {
    /// Which one.
    pub iface_id: String,
    /// On what the guest receives.
    pub rx_rate_limiter: Option<RateLimiter>,
    /// On what it sends.
    pub tx_rate_limiter: Option<RateLimiter>,
}

/// An Ethernet address, written as `06:00:ac:10:00:02`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(inline, extend("pattern" = "^[0-9A-Fa-f]{2}(:[0-9A-Fa-f]{2}){5}$", "examples" = ["06:00:ac:10:00:02"]))]
pub struct MacAddress(pub [u8; 6]);

impl TryFrom<String> for MacAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_pair = |pair: &str| pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
        let bytes: Option<Vec<_>> =
            text.split(':').map(|pair| u8::from_str_radix(pair, 16).ok().filter(|_| is_pair(pair))).collect();
        let address = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        address
            .ok_or_else(|| format!("{text:?} is no MAC address, which is six pairs of hex digits with colons between"))
    }
}

impl fmt::Display for MacAddress {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        to.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl Serialize for MacAddress {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// The vsock device.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Vsock")]
pub struct VsockConfig {
    /// The guest's address. Any will do but 2, which is the host's, and `u32::MAX`.
    #[schemars(range(max = u32::MAX - 1))]
    pub guest_cid: u32,
    /// Where the host calls the guest. The guest's calls go to this path with `_` and the port.
    #[serde(serialize_with = "lossy")]
    pub uds_path: PathBuf,
    /// Deprecated by Firecracker, and without effect.
    #[serde(skip_serializing)]
    #[schemars(extend("deprecated" = true))]
    pub vsock_id: Option<String>,
}

impl VsockConfig {
    /// A guest with the address 3.
    pub fn new(uds_path: impl Into<PathBuf>) -> Self {
        Self { guest_cid: 3, uds_path: uds_path.into(), vsock_id: None }
    }
}

/// The entropy device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Entropy")]
pub struct EntropyConfig {
    /// On what the guest gets.
    pub rate_limiter: Option<RateLimiter>,
}

/// The serial port's output.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Serial")]
pub struct SerialConfig {
    /// A file or a FIFO that takes the console's place.
    #[serde(serialize_with = "lossy_if_any")]
    pub serial_out_path: Option<PathBuf>,
    /// A token for each byte. What finds none is dropped.
    pub rate_limiter: Option<TokenBucket>,
}
