//! Processors in ACPI's words, and the code by which they come and go.

use std::ops::Range;

use acpi_tables::aml::{self, Arg, FieldAccessType, FieldEntry, FieldLockRule, FieldUpdateRule, Local, Path};
use acpi_tables::madt::{EnabledStatus, ProcessorLocalApic};
use acpi_tables::sdt::Sdt;

use super::{Encoded, HEADER_BYTES, OEM, TABLE, bytes};
use crate::{Topology, VcpuId, layout};

const CONTAINER: &str = "\\_SB_.CPUS";
/// What `_STA` says of a device that is present and works.
const PRESENT: u8 = 0xf;

/// A vCPU's entry in the MADT.
pub(super) fn local_apic(vcpu: VcpuId, is_present: bool) -> Vec<u8> {
    const LOCAL_X2APIC: [u8; 4] = [9, 16, 0, 0];
    let (id, status) =
        (vcpu.get(), if is_present { EnabledStatus::Enabled } else { EnabledStatus::DisabledOnlineCapable });
    if id < Topology::BROADCAST_ID {
        bytes(&ProcessorLocalApic::new(id as u8, id as u8, status))
    } else {
        [LOCAL_X2APIC, id.to_le_bytes(), (status as u32).to_le_bytes(), id.to_le_bytes()].concat()
    }
}

fn name_of(id: u32) -> Path {
    Path::new(&format!("C{id:03X}"))
}

fn processor(vcpu: VcpuId, topology: Topology) -> Vec<u8> {
    let id = vcpu.get();
    let node = (topology.nodes().get() > 1).then(|| bytes(&aml::Name::new("_PXM".into(), &topology.node_of(vcpu))));
    bytes(&aml::Device::new(
        name_of(id),
        vec![
            &aml::Name::new("_HID".into(), &"ACPI0007"),
            &aml::Name::new("_UID".into(), &id),
            &Encoded(node.unwrap_or_default()),
            &aml::Name::new("_MAT".into(), &aml::BufferData::new(local_apic(vcpu, true))),
            &aml::Method::new(
                "_STA".into(),
                0,
                false,
                vec![&aml::Return::new(&aml::MethodCall::new("STAT".into(), vec![&id]))],
            ),
            &aml::Method::new("_EJ0".into(), 1, false, vec![&aml::Store::new(&Path::new("GONE"), &id)]),
            &aml::Method::new(
                "_OST".into(),
                3,
                false,
                vec![&aml::MethodCall::new("ANSW".into(), vec![&id, &Arg(0), &Arg(1)])],
            ),
        ],
    ))
}

/// Passes the second argument to the processor that the first names, in a binary search among `ids`.
fn tell(ids: Range<u32>) -> Encoded {
    if ids.len() == 1 {
        return Encoded(bytes(&aml::Notify::new(&name_of(ids.start), &Arg(1))));
    }
    let middle = ids.start.midpoint(ids.end);
    let lower = bytes(&aml::If::new(&aml::LessThan::new(&Arg(0), &middle), vec![&tell(ids.start..middle)]));
    Encoded([lower, bytes(&aml::Else::new(vec![&tell(middle..ids.end)]))].concat())
}

/// A word of news or of an answer has the vCPU in its low half, and the notice in the next byte. An answer's last byte is its status.
fn methods(topology: Topology) -> Encoded {
    let (said, none) = (Path::new("SAID"), &aml::ZERO);
    let ask = bytes(&aml::Store::new(&Path::new("ASKD"), &Arg(0)));
    let if_there = bytes(&aml::If::new(&Path::new("HERE"), vec![&aml::Return::new(&PRESENT)]));
    let status = [ask, if_there, bytes(&aml::Return::new(none))].concat();

    let (notice, outcome) = (aml::ShiftLeft::new(none, &Arg(1), &16u8), aml::ShiftLeft::new(none, &Arg(2), &24u8));
    let answer = bytes(&aml::Or::new(&said, &Arg(0), &aml::Or::new(none, &notice, &outcome)));

    let next = Encoded(bytes(&aml::Store::new(&Local(0), &Path::new("NEWS"))));
    let (id, notice) = (aml::And::new(none, &Local(0), &0xffffu16), aml::ShiftRight::new(none, &Local(0), &16u8));
    let pass_on = aml::MethodCall::new("TELL".into(), vec![&id, &notice]);
    let scan = [bytes(&next), bytes(&aml::While::new(&Local(0), vec![&pass_on, &next]))].concat();

    // Two registers go together in the first, so it takes one caller at a time.
    let all = [
        ("STAT", 1, true, status),
        ("ANSW", 3, false, answer),
        ("TELL", 2, false, tell(0..topology.threads()).0),
        ("SCAN", 0, true, scan),
    ];
    let method = |(name, arguments, is_serialized, code): (&str, _, _, _)| {
        bytes(&aml::Method::new(name.into(), arguments, is_serialized, vec![&Encoded(code)]))
    };
    Encoded(all.into_iter().flat_map(method).collect())
}

pub(super) fn ssdt(topology: Topology) -> Sdt {
    let ports = layout::VCPU_HOTPLUG_PORTS;
    let words = [*b"NEWS", *b"ASKD", *b"HERE", *b"GONE", *b"SAID"].map(|name| FieldEntry::Named(name, 32)).into();
    let mut ssdt = Sdt::new(*b"SSDT", HEADER_BYTES, 2, OEM, TABLE, 1);
    ssdt.append_slice(&bytes(&aml::Device::new(
        CONTAINER.into(),
        vec![
            &aml::Name::new("_HID".into(), &"ACPI0010"),
            &aml::Name::new("_UID".into(), &aml::ZERO),
            &aml::OpRegion::new("PLUG".into(), aml::OpRegionSpace::SystemIO, &ports.start, &ports.len()),
            &aml::Field::new(
                "PLUG".into(),
                FieldAccessType::DWord,
                FieldLockRule::NoLock,
                FieldUpdateRule::WriteAsZeroes,
                words,
            ),
            &methods(topology),
            &Encoded(topology.vcpus().flat_map(|vcpu| processor(vcpu, topology)).collect()),
        ],
    )));
    ssdt
}

/// The code that passes all news on.
pub(super) fn scan() -> Vec<u8> {
    bytes(&aml::MethodCall::new(format!("{CONTAINER}.SCAN").as_str().into(), Vec::new()))
}
