//! What each vCPU says about itself.

use std::ops::Range;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

pub use crate::offer::offered;
use crate::{Topology, VcpuId};

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

fn set(register: &mut u32, bits: Range<u32>, value: u32) {
    let mask = u32::MAX >> (32 - bits.len()) << bits.start;
    *register = *register & !mask | value.min(mask >> bits.start) << bits.start;
}

/// The leaves of one vCPU: those `supported`, with the guest's topology in place of the host's, and with neither
/// nested virtualization nor performance counters. For a new guest, pass them through [`offered`] first.
pub fn for_vcpu(supported: &[Leaf], topology: Topology, vcpu: VcpuId) -> Vec<Leaf> {
    let (id, siblings) = (vcpu.get(), topology.threads_per_core());
    let ids = 1 << topology.id_bits();
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied() {
        match leaf.function {
            1 => {
                set(&mut leaf.ebx, 16..24, ids);
                set(&mut leaf.ebx, 24..32, id & 0xff);
                set(&mut leaf.ecx, 5..6, 0); // VMX
                set(&mut leaf.ecx, 15..16, 0); // Performance capabilities
                set(&mut leaf.ecx, 24..25, 1); // TSC deadline timer, which KVM's APIC always has
                set(&mut leaf.ecx, 31..32, 1); // Hypervisor
                set(&mut leaf.edx, 28..29, (ids > 1).into());
            }
            // Caches, as Intel and as AMD list them. The socket shares the third level.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let sharers = if leaf.eax >> 5 & 7 < 3 { siblings } else { ids };
                set(&mut leaf.eax, 14..26, sharers - 1);
                if leaf.function == 4 {
                    set(&mut leaf.eax, 26..32, ids / siblings - 1);
                }
            }
            0xa | 0x8000_0022 => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            function if TOPOLOGY_LEAVES.contains(&function) => {
                if leaf.index == 0 {
                    leaves.extend(levels(function, topology, vcpu));
                }
                continue;
            }
            // KVM's extended destination id: an interrupt's address has seven further bits of the APIC id.
            0x4000_0001 if topology.has_wide_ids() => set(&mut leaf.eax, 15..16, 1),
            0x8000_0001 => {
                set(&mut leaf.ecx, 2..3, 0); // SVM
                set(&mut leaf.ecx, 23..24, 0); // Core performance counters
            }
            0x8000_0008 => {
                set(&mut leaf.ecx, 0..8, topology.threads_per_socket() - 1);
                set(&mut leaf.ecx, 12..16, topology.id_bits());
            }
            0x8000_001e => {
                let (core, socket) = (id % ids / siblings, id / ids);
                (leaf.eax, leaf.ebx, leaf.ecx) = (id, ((siblings - 1) << 8) | (core & 0xff), socket & 0xff);
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// Threads, cores, and the end of the list.
fn levels(function: u32, topology: Topology, vcpu: VcpuId) -> impl Iterator<Item = Leaf> {
    let siblings = topology.threads_per_core();
    let levels = [(1, siblings.ilog2(), siblings), (2, topology.id_bits(), topology.threads_per_socket()), (0, 0, 0)];
    (0..).zip(levels).map(move |(index, (kind, shift, threads))| Leaf {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: shift,
        ebx: threads,
        ecx: kind << 8 | index,
        edx: vcpu.get(),
        ..Leaf::default()
    })
}

/// The bits of a guest-physical address that KVM can map.
pub fn physical_address_bits(supported: &[Leaf]) -> u32 {
    supported.iter().find(|leaf| leaf.function == 0x8000_0008).map_or(36, |leaf| match leaf.eax >> 16 & 0xff {
        0 => leaf.eax & 0xff,
        mappable => mappable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_256_vcpus_knows_its_place() {
        let supported = [1, 0xb].map(|function| Leaf { function, ecx: 1 << 5, ..Leaf::default() });
        let topology = Topology::new(256, true).unwrap();
        let leaves = for_vcpu(&supported, topology, topology.vcpus().last().unwrap());
        assert_eq!((leaves[0].ebx, leaves[0].ecx), (0xffff_0000, 0x8100_0000));
        let levels: Vec<_> = leaves[1..].iter().map(|leaf| (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx)).collect();
        assert_eq!(levels, [(1, 2, 0x100, 255), (8, 256, 0x201, 255), (0, 0, 2, 255)]);
    }

    #[test]
    fn no_socket_lies_on_two_nodes() {
        for (vcpus, nodes, smt, socket_bits) in [(16, 2, true, 3), (12, 2, true, 1), (9, 3, false, 0), (6, 1, false, 3)]
        {
            let topology = Topology::new(vcpus, smt).unwrap().with_nodes(nodes.try_into().unwrap()).unwrap();
            let socket = |vcpu| levels(0xb, topology, vcpu).nth(1).map(|it| (it.eax, it.edx >> it.eax)).unwrap();
            for (vcpu, next) in topology.vcpus().zip(topology.vcpus().skip(1)) {
                assert_eq!(socket(vcpu).0, socket_bits);
                assert!(topology.node_of(vcpu) == topology.node_of(next) || socket(vcpu) != socket(next));
            }
        }
        assert!(Topology::new(6, true).unwrap().with_nodes(2.try_into().unwrap()).is_err());
    }

    #[test]
    fn a_wide_id_spills_into_no_other_field_and_the_guest_is_told_how_to_address_it() {
        let supported = [1, 0x4000_0001, 0x8000_001e].map(|function| Leaf { function, ..Leaf::default() });
        let last = |vcpus| Topology::new(vcpus, false).map(|it| for_vcpu(&supported, it, it.vcpus().last().unwrap()));
        let [basic, kvm, amd] = last(0x302).unwrap()[..] else { panic!("a leaf has come or gone") };
        assert_eq!((basic.ebx >> 24, kvm.eax, amd.eax, amd.ebx), (1, 1 << 15, 0x301, 1));
        assert_eq!(last(256).unwrap()[1].eax, 0);
    }
}
