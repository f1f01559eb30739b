//! The metadata service's section.

use std::net::Ipv4Addr;

use bellows_devices::mmds;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::or_default;

/// Where the guest can read its metadata, and how.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MmdsConfig {
    /// The ids of the interfaces on which it answers.
    pub network_interfaces: Vec<String>,
    /// By default `V1`.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<MmdsVersion>")]
    pub version: MmdsVersion,
    /// From 169.254.1.0 to 169.254.254.255. By default 169.254.169.254.
    #[schemars(extend("examples" = ["169.254.170.2"]))]
    pub ipv4_address: Option<Ipv4Addr>,
    /// Answer in plain text even if the guest asks for JSON, as EC2 does.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<bool>")]
    pub imds_compat: bool,
}

/// What a guest needs to read its metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum MmdsVersion {
    /// Nothing. Firecracker has deprecated it.
    #[default]
    V1,
    /// A session token.
    V2,
}

impl MmdsConfig {
    /// At the usual address.
    pub fn new(version: MmdsVersion, network_interfaces: Vec<String>) -> Self {
        Self { network_interfaces, version, ipv4_address: None, imds_compat: false }
    }

    pub(crate) fn options(&self) -> mmds::Options {
        let mut options = mmds::Options::default();
        options.address = self.ipv4_address.unwrap_or(options.address);
        (options.requires_token, options.is_always_plain) = (self.version == MmdsVersion::V2, self.imds_compat);
        options
    }
}
