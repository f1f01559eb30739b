//! ACPI tables for a hardware-reduced machine: processors, interrupts, devices, reset and power-off.

mod nodes;
mod pci;
mod processors;

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{IoApic, LocalInterruptController, MADT};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};
use vm_memory::GuestAddress;

use crate::layout::{self, Irq, VirtioSlot};
use crate::{Topology, vmclock};

const OEM: [u8; 6] = *b"BELLOW";
const TABLE: [u8; 8] = *b"BELLOWS ";
const HEADER_BYTES: u32 = 36;
const GENERATION_ID: &str = "\\_SB_.VGEN";
const VMCLOCK: &str = "\\_SB_.VCLK";

/// What the tables describe, beside memory.
#[derive(Clone, Copy, Debug)]
pub struct Machine<'a> {
    /// The processors.
    pub topology: Topology,
    /// The slots that hold a device.
    pub virtio: &'a [VirtioSlot],
    /// Whether there is a PCI bus in the place of those.
    pub has_pci: bool,
}

/// Code that has been encoded already.
struct Encoded(Vec<u8>);

impl Aml for Encoded {
    fn to_aml_bytes(&self, sink: &mut dyn acpi_tables::AmlSink) {
        sink.vec(&self.0);
    }
}

/// All tables, in pieces that each have their address.
pub(crate) fn tables(machine: Machine<'_>, ram_bytes: u64) -> Vec<(GuestAddress, Vec<u8>)> {
    let topology = machine.topology;
    let processors = topology.has_hotplug().then(|| bytes(&processors::ssdt(topology)));
    let processors =
        processors.map(|it| (GuestAddress(layout::PROCESSORS.end - it.len().next_multiple_of(16) as u64), it));
    let mut image = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        image.resize(image.len().next_multiple_of(16), 0);
        let at = layout::ACPI.0 + image.len() as u64;
        table.to_aml_bytes(&mut image);
        at
    };
    let dsdt = place(&dsdt(machine));
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(topology)));
    if topology.nodes().get() > 1 {
        xsdt.add_entry(place(&nodes::srat(topology, ram_bytes)));
        xsdt.add_entry(place(&nodes::slit(topology)));
    }
    processors.iter().for_each(|(at, _)| xsdt.add_entry(at.0));
    let root = bytes(&Rsdp::new(OEM, place(&xsdt)));
    image[..root.len()].copy_from_slice(&root);
    [(layout::ACPI, image)].into_iter().chain(processors).collect()
}

fn bytes(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;
    let port = |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = flags.into_iter().fold(FADTBuilder::new(OEM, TABLE, 1).dsdt_64(dsdt), FADTBuilder::flag);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    (fadt.reset_reg, fadt.reset_value) = (port(layout::RESET_PORT), layout::RESET_COMMAND);
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (port(layout::SLEEP_PORT), port(layout::SLEEP_PORT));
    fadt.finalize()
}

fn madt(topology: Topology) -> Sdt {
    // The crate's own table has no x2APIC entry, so only its header is used.
    let header = bytes(&MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC)));
    let mut madt = Sdt::new(*b"APIC", HEADER_BYTES, 6, OEM, TABLE, 1);
    madt.append_slice(&header[HEADER_BYTES as usize..]);
    madt.append_slice(&Vec::from_iter(
        topology.vcpus().flat_map(|it| processors::local_apic(it, topology.starts_with(it))),
    ));
    madt.append_slice(&bytes(&IoApic::new(0, layout::IO_APIC, 0)));
    madt
}

fn dsdt(Machine { topology, virtio, has_pci }: Machine<'_>) -> Sdt {
    let mut dsdt = Sdt::new(*b"DSDT", HEADER_BYTES, 2, OEM, TABLE, 1);
    let ports = layout::SERIAL_PORTS;
    let registers = aml::IO::new(ports.start, ports.start, 1, ports.len() as u8);
    dsdt.append_slice(&device("COM1", &aml::EISAName::new("PNP0501"), 0, &[&registers], layout::SERIAL_IRQ));
    let [data, command] = [layout::KEYBOARD_PORTS.start, layout::RESET_PORT].map(|port| aml::IO::new(port, port, 1, 1));
    dsdt.append_slice(&device("KBD0", &aml::EISAName::new("PNP0303"), 0, &[&data, &command], layout::KEYBOARD_IRQ));
    for (index, slot) in virtio.iter().enumerate() {
        let registers = aml::Memory32Fixed::new(true, slot.address().0 as u32, VirtioSlot::SIZE as u32);
        dsdt.append_slice(&device(&format!("V{index:03}"), &"LNRO0005", index, &[&registers], slot.irq()));
    }
    if has_pci {
        dsdt.append_slice(&[pci::host_bridge(), pci::hotplug_event()].concat());
    }
    dsdt.append_slice(&[generation_id(), vmclock(), restore_event(topology)].concat());
    dsdt.append_slice(&bytes(&aml::Name::new("_S5_".into(), &aml::Package::new(vec![&layout::SLEEP_TYPE_OFF]))));
    dsdt
}

fn generation_id() -> Vec<u8> {
    let halves = [layout::GENERATION_REGISTERS.0 as u32, (layout::GENERATION_REGISTERS.0 >> 32) as u32];
    bytes(&aml::Device::new(
        GENERATION_ID.into(),
        vec![
            &aml::Name::new("_HID".into(), &"VMGENCTR"),
            &aml::Name::new("_CID".into(), &"VM_Gen_Counter"),
            &aml::Name::new("_DDN".into(), &"VM_Gen_Counter"),
            &aml::Name::new("ADDR".into(), &aml::Package::new(vec![&halves[0], &halves[1]])),
        ],
    ))
}

fn vmclock() -> Vec<u8> {
    let (first, last) = (layout::VMCLOCK.0, layout::VMCLOCK.0 + u64::from(vmclock::PAGE) - 1);
    let page = aml::AddressSpace::new_memory(aml::AddressSpaceCacheable::Cacheable, false, first, last, None);
    bytes(&aml::Device::new(
        VMCLOCK.into(),
        vec![
            &aml::Name::new("_HID".into(), &"AMZNC10C"),
            &aml::Name::new("_CID".into(), &"VMCLOCK"),
            &aml::Name::new("_DDN".into(), &"VMCLOCK"),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&page])),
        ],
    ))
}

/// The Generic Event Device that tells both of those of a restore, and the processors of their news. Each ignores an event that is not its own.
fn restore_event(topology: Topology) -> Vec<u8> {
    const CHANGED: u8 = 0x80;
    let paths = [GENERATION_ID, VMCLOCK].map(aml::Path::new);
    let [generation_id, vmclock] = paths.each_ref().map(|path| aml::Notify::new(path, &CHANGED));
    let scan = Encoded(if topology.has_hotplug() { processors::scan() } else { Vec::new() });
    event_device(0, layout::GENERATION_IRQ, vec![&generation_id, &vmclock, &scan])
}

/// A Generic Event Device, which has the guest run the `handler` at each interrupt.
fn event_device(unit: u8, irq: Irq, handler: Vec<&dyn Aml>) -> Vec<u8> {
    let edge = aml::Interrupt::new(true, true, false, false, irq.get());
    bytes(&aml::Device::new(
        format!("\\_SB_.GED{unit}").as_str().into(),
        vec![
            &aml::Name::new("_HID".into(), &"ACPI0013"),
            &aml::Name::new("_UID".into(), &unit),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![&edge])),
            &aml::Method::new("_EVT".into(), 1, true, handler),
        ],
    ))
}

fn device(name: &str, hardware_id: &dyn Aml, unit: usize, registers: &[&dyn Aml], irq: Irq) -> Vec<u8> {
    let edge = aml::Interrupt::new(true, true, false, false, irq.get());
    bytes(&aml::Device::new(
        format!("\\_SB_.{name}").as_str().into(),
        vec![
            &aml::Name::new("_HID".into(), hardware_id),
            &aml::Name::new("_UID".into(), &unit),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new([registers, &[&edge]].concat())),
        ],
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_machine_fits_and_every_table_sums_to_zero() {
        let topology = Topology::with_hotplug(1, Topology::MAX_VCPUS, false).unwrap();
        let topology = topology.with_nodes(8.try_into().unwrap()).unwrap();
        let pieces = tables(Machine { topology, virtio: &Vec::from_iter(VirtioSlot::all()), has_pci: true }, 1 << 40);
        let [(_, image), (start, processors)] = &pieces[..] else { panic!("{} pieces", pieces.len()) };
        assert!(start.0 >= layout::PROCESSORS.start && start.0 + processors.len() as u64 <= layout::PROCESSORS.end);
        assert!(layout::ACPI.0 + image.len() as u64 <= layout::MP_TABLES.0);
        let sum = |bytes: &[u8]| bytes.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte));
        assert_eq!([sum(&image[..Rsdp::len()]), sum(processors)], [0, 0]);
        let (mut at, mut names) = (Rsdp::len().next_multiple_of(16), Vec::new());
        while at < image.len() {
            let length = u32::from_le_bytes(image[at + 4..at + 8].try_into().unwrap()) as usize;
            assert_eq!(sum(&image[at..at + length]), 0);
            names.push(&image[at..at + 4]);
            at = (at + length).next_multiple_of(16);
        }
        assert_eq!(names, [b"DSDT", b"FACP", b"APIC", b"SRAT", b"SLIT", b"XSDT"]);
    }
}
