//! A guest's NUMA nodes, and the host's that they are bound to.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::or_default;
use super::{ConfigError, VmConfig};

/// NUMA nodes, among which the vCPUs, the boot memory and the hotplug devices are divided evenly.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Numa")]
pub struct NumaConfig {
    /// How many the guest has. By default one for each of `host_nodes`, or else one.
    #[schemars(range(min = 1, max = NumaConfig::MAX_NODES))]
    pub node_count: Option<u32>,
    /// For each of them, the host's node that holds its memory and runs its vCPUs. Without any, the host decides.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(with = "Option<Vec<u16>>")]
    pub host_nodes: Vec<u16>,
}

impl NumaConfig {
    /// Each has a hotplug device of its own.
    pub const MAX_NODES: u32 = 8;
    /// Linux drops a node that has next to no memory.
    pub(super) const LEAST_MIB: u64 = 16;

    /// With a node for each of these.
    pub fn bound_to(host_nodes: Vec<u16>) -> Self {
        Self { node_count: None, host_nodes }
    }

    /// `None` if it says nothing of that.
    pub(crate) fn stated_count(&self) -> Option<u32> {
        self.node_count.or(Some(self.host_nodes.len() as u32).filter(|&count| count > 0))
    }
}

impl VmConfig {
    pub(crate) fn nodes(&self) -> NonZeroU32 {
        self.numa.as_ref().and_then(NumaConfig::stated_count).and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN)
    }

    /// The node of the hotplug device with this `number`.
    pub(crate) fn node_of_hotplug(&self, number: u32) -> u32 {
        number % self.nodes()
    }

    /// Gives a guest that has run before the host nodes of `wanted`, if there is that. Its own nodes stay.
    pub(crate) fn rebind(&mut self, wanted: Option<&NumaConfig>) -> Result<(), ConfigError> {
        let (Some(wanted), nodes) = (wanted, self.nodes().get()) else { return Ok(()) };
        if let Some(count) = wanted.stated_count().filter(|&count| count != nodes) {
            return Err(ConfigError::Value(format!(
                "the guest's NUMA nodes number {nodes}, and not {count}: name one host node for each, or none"
            )));
        }
        let is_plain = nodes == 1 && wanted.host_nodes.is_empty();
        self.numa = (!is_plain).then(|| NumaConfig { node_count: Some(nodes), ..wanted.clone() });
        Ok(())
    }
}
