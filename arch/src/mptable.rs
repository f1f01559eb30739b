//! The tables of Intel's MultiProcessor Specification 1.4, from which a kernel without ACPI learns
//! its processors and interrupt lines.

use crate::{Topology, VcpuId, layout};

const REVISION: u8 = 4;
const POINTER_BYTES: usize = 16;
const HEADER_BYTES: usize = 44;
const IO_APIC_INPUTS: u8 = 24;

// The kinds of entry, in the order in which they must stand.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;

/// The floating pointer and the configuration table, as they lie at [`layout::MP_TABLES`].
pub(crate) fn tables(topology: Topology) -> Vec<u8> {
    let entries = entries(topology);
    let length = (HEADER_BYTES + entries.iter().map(Vec::len).sum::<usize>()) as u16;
    let table_at = layout::MP_TABLES.0 as u32 + POINTER_BYTES as u32;
    let pointer = [&b"_MP_"[..], &table_at.to_le_bytes(), &[1, REVISION], &[0; 6]];
    let table = [
        &b"PCMP"[..],
        &length.to_le_bytes(),
        &[REVISION, 0],
        b"BELLOWS MICROVM     ",
        &[0; 6], // No table of the maker's own.
        &(entries.len() as u16).to_le_bytes(),
        &layout::LOCAL_APIC.to_le_bytes(),
        &[0; 4], // No extended entries.
        &entries.concat(),
    ];
    [with_checksum(pointer.concat(), 10), with_checksum(table.concat(), 7)].concat()
}

fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes.iter().fold(0u8, |rest, &byte| rest.wrapping_sub(byte));
    bytes
}

fn entries(topology: Topology) -> Vec<Vec<u8>> {
    const BOOTS: u8 = 2;
    const LOCAL_APIC_VERSION: u8 = 0x14;
    const IO_APIC_VERSION: u8 = 0x11;
    const VECTORED: u8 = 0;
    const NON_MASKABLE: u8 = 1;
    const FROM_THE_PIC: u8 = 3;
    const ALL_PROCESSORS: u8 = Topology::BROADCAST_ID as u8;

    // An id has eight bits here, so only the first 255 vCPUs can be listed.
    let is_listed = |&vcpu: &VcpuId| vcpu.get() < Topology::BROADCAST_ID && topology.starts_with(vcpu);
    let processors = topology.vcpus().filter(is_listed).map(|vcpu| {
        let flags = if vcpu == VcpuId::BOOT { ENABLED | BOOTS } else { ENABLED };
        [&[PROCESSOR, vcpu.get() as u8, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat()
    });
    let bus = [&[BUS, 0][..], b"ISA   "].concat();
    let io_apic = [[IO_APIC, 0, IO_APIC_VERSION, ENABLED], layout::IO_APIC.to_le_bytes()].concat();
    // Bus 0's lines are edge-triggered, and each goes to the input of its number.
    let lines = (0..IO_APIC_INPUTS).map(|line| vec![IO_INTERRUPT, VECTORED, 0, 0, 0, line, 0, line]);
    let pins = [(FROM_THE_PIC, 0, 0), (NON_MASKABLE, ALL_PROCESSORS, 1)]
        .map(|(kind, processor, pin)| vec![LOCAL_INTERRUPT, kind, 0, 0, 0, 0, processor, pin]);
    processors.chain([bus, io_apic]).chain(lines).chain(pins).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_walks_the_tables_finds_the_whole_machine() {
        for (vcpus, listed) in [(1, 1), (256, 255)] {
            let image = tables(Topology::new(vcpus, false).unwrap());
            assert!(layout::MP_TABLES.0 + image.len() as u64 <= layout::FIRMWARE.end);
            let (pointer, table) = image.split_at(POINTER_BYTES);
            let sum = |bytes: &[u8]| bytes.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte));
            let number = |at: usize| usize::from(u16::from_le_bytes([table[at], table[at + 1]]));
            assert_eq!((sum(pointer), sum(table), number(4)), (0, 0, table.len()));
            let (mut rest, mut counts) = (&table[HEADER_BYTES..], [0; 5]);
            while let Some(&kind) = rest.first() {
                counts[usize::from(kind)] += 1;
                rest = &rest[if kind == PROCESSOR { 20 } else { 8 }..];
            }
            assert_eq!((counts, counts.iter().sum()), ([listed, 1, 1, 24, 2], number(34)));
        }
    }
}
