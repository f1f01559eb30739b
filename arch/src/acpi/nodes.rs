//! NUMA nodes in ACPI's words.

use acpi_tables::sdt::Sdt;
use acpi_tables::slit::SLIT;
use acpi_tables::srat::MemoryAffinity;

use super::{HEADER_BYTES, OEM, TABLE, bytes};
use crate::{Topology, VcpuId, layout};

/// Twice that of a node to itself.
const DISTANCE: u8 = 20;

/// The crate has neither kind of entry.
fn processor(vcpu: VcpuId, node: u32) -> Vec<u8> {
    const ENABLED: [u8; 4] = [1, 0, 0, 0];
    let (id, node) = (vcpu.get(), node.to_le_bytes());
    if id < Topology::BROADCAST_ID {
        [[0, 16, node[0], id as u8], ENABLED, [0, node[1], node[2], node[3]], [0; 4]].concat()
    } else {
        [[2, 24, 0, 0], node, id.to_le_bytes(), ENABLED, [0; 4], [0; 4]].concat()
    }
}

/// Which node has each vCPU, and each part of boot memory. A hotplug device names its node itself.
pub(super) fn srat(topology: Topology, ram_bytes: u64) -> Sdt {
    const RESERVED: [u8; 12] = [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let mut entries = Vec::from(RESERVED);
    entries.extend(topology.vcpus().flat_map(|vcpu| processor(vcpu, topology.node_of(vcpu))));
    for node in 0..topology.nodes().get() {
        let ranges = layout::ram_of(node, topology.nodes(), ram_bytes).into_iter();
        entries.extend(ranges.flat_map(|it| bytes(&MemoryAffinity::new(node, it.start, it.end - it.start).enabled())));
    }
    let mut srat = Sdt::new(*b"SRAT", HEADER_BYTES, 3, OEM, TABLE, 1);
    srat.append_slice(&entries);
    srat
}

/// All nodes are equally far apart, which stays true wherever the guest is restored.
pub(super) fn slit(topology: Topology) -> SLIT {
    let mut slit = SLIT::new(OEM, TABLE, 1, topology.nodes().get());
    for node in 0..topology.nodes().get() as usize {
        (0..node).for_each(|other| slit.set_distance(node, other, DISTANCE));
    }
    slit
}
