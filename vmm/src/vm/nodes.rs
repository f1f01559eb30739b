//! Binds a guest's NUMA nodes to the host's.

use bellows_arch::layout;
use guest_mm::{Binding, ByteSize, Gpa, HostNode, PageRange, Region, RegionKind};

use crate::Error;
use crate::config::{ConfigError, VmConfig};

/// One for each of the guest's nodes, or none.
pub(crate) fn host_nodes(config: &VmConfig) -> Result<Vec<HostNode>, Error> {
    let find = |&number| match HostNode::new(number) {
        Err(flaw @ guest_mm::Error::NoNode(_)) => {
            Err(ConfigError::Value(format!("{flaw}: choose other --host-nodes (host_nodes), or none")).into())
        }
        found => Ok(found?),
    };
    config.numa.iter().flat_map(|numa| &numa.host_nodes).map(find).collect()
}

/// The arenas of each are its vCPUs'.
pub(super) fn bindings(config: &VmConfig, regions: &[Region]) -> Result<Vec<Binding>, Error> {
    let topology = config.topology()?;
    let pages = |ram: std::ops::Range<u64>| PageRange::new(Gpa::new(ram.start), ByteSize::new(ram.end - ram.start));
    let bind = |(number, node): (u32, HostNode)| {
        if !node.has_processors() {
            tracing::warn!(
                "the vCPUs of node {number} may run anywhere, since no processor of its host node is at hand"
            );
        }
        let ram = layout::ram_of(number, topology.nodes(), config.boot_size().bytes()).into_iter();
        let hotplug = (0..).zip(regions.iter().filter(|region| matches!(region.kind, RegionKind::Hotplug { .. })));
        let hotplug = hotplug.filter(|&(device, _)| config.node_of_hotplug(device) == number).map(|(_, it)| it.range);
        let ranges = ram.map(|ram| pages(ram).expect("they are whole pages")).chain(hotplug).collect();
        let vcpus = topology.vcpus_of(number);
        Binding { node, ranges, arenas: vcpus.start as usize..vcpus.end as usize }
    };
    Ok((0..).zip(host_nodes(config)?).map(bind).collect())
}
