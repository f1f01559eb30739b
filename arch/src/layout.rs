//! Where things are: addresses, I/O ports and interrupt lines.

use std::num::NonZeroU32;
use std::ops::Range;

use vm_memory::GuestAddress;

const GIB: u64 = 1 << 30;

/// Where a guest tells the firmware what kind of reset it wants.
pub const RESET_FLAG: GuestAddress = GuestAddress(0x472);
/// The flag's value for a warm reset.
pub const WARM_RESET: u16 = 0x1234;
pub(crate) const GDT: GuestAddress = GuestAddress(0x500);
/// Linux's `boot_params`, or PVH's start info.
pub(crate) const BOOT_INFO: GuestAddress = GuestAddress(0x6000);
pub(crate) const PVH_MODULES: GuestAddress = GuestAddress(0x6100);
pub(crate) const PVH_MEMORY_MAP: GuestAddress = GuestAddress(0x6200);
pub(crate) const STACK_TOP: GuestAddress = GuestAddress(0x8ff0);
/// Six pages that map the first 4 GiB to themselves.
pub(crate) const PAGE_TABLES: GuestAddress = GuestAddress(0x9000);
pub(crate) const COMMAND_LINE: GuestAddress = GuestAddress(0x2_0000);
/// What a PC keeps for its firmware. It is backed, but the guest is told that it is reserved.
pub(crate) const FIRMWARE: Range<u64> = 0x9_fc00..0x10_0000;
/// The ACPI table of processors that come and go lies at the end of this.
pub(crate) const PROCESSORS: Range<u64> = 0xa_0000..VMCLOCK.0;
/// The page of the VMClock device.
pub const VMCLOCK: GuestAddress = GuestAddress(0xd_d000);
/// A page that is left to the monitor, to mark which snapshot a memory file belongs to.
pub const SNAPSHOT_STAMP: GuestAddress = GuestAddress(0xd_e000);
/// Where the ACPI tables in older snapshots have the 16 bytes of the VM generation ID.
pub const GENERATION_ID: GuestAddress = GuestAddress(0xd_f000);
/// The ACPI tables, root pointer first, where a guest that searches for it looks.
pub(crate) const ACPI: GuestAddress = GuestAddress(0xe_0000);
/// The MP tables, floating pointer first, for a guest without ACPI.
pub(crate) const MP_TABLES: GuestAddress = GuestAddress(0xf_0000);
/// Every kernel can reach an initrd that ends below this.
pub(crate) const INITRD_LIMIT: u64 = 2 * GIB;

/// Addresses that are devices and never memory.
pub const DEVICE_GAP: Range<u64> = 3 * GIB..4 * GIB;
/// Where a guest says that it has booted. Firecracker has it there.
pub const BOOT_TIMER: GuestAddress = GuestAddress(DEVICE_GAP.start);
/// The 16 bytes of the VM generation ID. They are registers, so the monitor knows when the guest has read them.
pub const GENERATION_REGISTERS: GuestAddress = GuestAddress(DEVICE_GAP.start + (1 << 20));
/// Where the BARs of PCI functions lie.
pub const PCI_WINDOW: Range<u64> = DEVICE_GAP.start + (16 << 20)..DEVICE_GAP.start + (32 << 20);
/// Where the I/O APIC's page starts.
pub const IO_APIC: u32 = 0xfec0_0000;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel processors.
pub const KVM_TSS: GuestAddress = GuestAddress(0xfffb_d000);
/// The largest unit in which Linux adds memory, and so the alignment of a hotplug region.
pub const HOTPLUG_ALIGNMENT: u64 = 2 * GIB;

/// The first serial port's registers.
pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
/// Its interrupt line.
pub const SERIAL_IRQ: Irq = Irq(4);
/// The keyboard controller's ports: data at the first, and commands at the last.
pub const KEYBOARD_PORTS: Range<u16> = 0x60..RESET_PORT + 1;
/// Its interrupt line.
pub const KEYBOARD_IRQ: Irq = Irq(1);
/// The keyboard controller's command port, which is also ACPI's reset register.
pub const RESET_PORT: u16 = 0x64;
/// The command that resets the machine.
pub const RESET_COMMAND: u8 = 0xfe;
/// ACPI's sleep control and status register.
pub const SLEEP_PORT: u16 = 0x600;
pub(crate) const SLEEP_TYPE_OFF: u8 = 5;
/// The sleep type for "off", with the enable bit.
pub const POWER_OFF_COMMAND: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

/// The line of the ACPI event device that tells of a restore.
pub const GENERATION_IRQ: Irq = Irq(3);

/// The ports to PCI's configuration space.
pub const PCI_PORTS: Range<u16> = 0xcf8..0xd00;
/// Three words with a bit for each slot: those to let go of, those with a new function, and the one that the guest has let go of.
pub const PCI_HOTPLUG_PORTS: Range<u16> = 0xae00..0xae0c;
/// The line that tells of a change in those. A machine with PCI has no [`VirtioSlot`] to use it.
pub const PCI_HOTPLUG_IRQ: Irq = Irq(5);

/// Five words for vCPUs that come and go: the next news, the vCPU that is asked about and whether that is there, one that the guest
/// has let go of, and its answer to news.
pub const VCPU_HOTPLUG_PORTS: Range<u16> = 0xae10..0xae24;
/// The line that tells of news there. It is shared, since no other is free: Linux takes neither 0 nor 2 from ACPI.
pub const VCPU_HOTPLUG_IRQ: Irq = GENERATION_IRQ;

/// The doorbell of arena calls. Each vCPU has its own behind these ports.
pub const ARENA_CALL_PORTS: Range<u16> = 0x630..0x634;

/// An input of the I/O APIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Irq(u32);

impl Irq {
    /// The line's number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// The place of one virtio-mmio device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtioSlot(u32);

impl VirtioSlot {
    /// The bytes of registers in each.
    pub const SIZE: u64 = 0x1000;
    const IRQS: Range<u32> = 5..24;

    /// Every slot, in the order in which the guest finds them.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::IRQS.len() as u32).map(Self)
    }

    /// Where its registers start. The gap's first page is the boot timer's.
    pub fn address(self) -> GuestAddress {
        GuestAddress(DEVICE_GAP.start + Self::SIZE * u64::from(self.0 + 1))
    }

    /// Its interrupt line.
    pub fn irq(self) -> Irq {
        Irq(Self::IRQS.start + self.0)
    }

    /// The word of Linux's command line that announces it to a kernel without ACPI.
    pub fn kernel_argument(self) -> String {
        format!("virtio_mmio.device={}K@{:#x}:{}", Self::SIZE >> 10, self.address().0, self.irq().get())
    }
}

/// Where so many bytes of boot memory lie: below the device gap, and what is left above it.
pub fn ram(bytes: u64) -> Vec<Range<u64>> {
    let low = bytes.min(DEVICE_GAP.start);
    let ranges = [0..low, DEVICE_GAP.end..DEVICE_GAP.end.saturating_add(bytes - low)];
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}

/// The part of that which one of so many NUMA `nodes` has. All get as many whole blocks of 2 MiB, and the last also the rest.
pub fn ram_of(node: u32, nodes: NonZeroU32, bytes: u64) -> Vec<Range<u64>> {
    let each = (bytes / u64::from(nodes.get())) >> 21 << 21;
    let (before, is_last) = (u64::from(node) * each, node + 1 == nodes.get());
    let start = ram(before).last().map_or(0, |range| range.end);
    let ranges = ram(if is_last { bytes } else { before + each }).into_iter();
    ranges.map(|range| range.start.max(start)..range.end).filter(|range| !range.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ram_steps_over_the_device_gap() {
        assert_eq!(ram(3 * GIB), vec![0..3 * GIB; 1]);
        assert_eq!(ram(5 * GIB), [0..3 * GIB, 4 * GIB..6 * GIB]);
    }

    #[test]
    fn nodes_share_all_ram_in_whole_blocks() {
        let of = |nodes: u32, bytes| Vec::from_iter((0..nodes).map(|it| ram_of(it, nodes.try_into().unwrap(), bytes)));
        assert_eq!(of(2, 4 * GIB), [vec![0..2 * GIB; 1], vec![2 * GIB..3 * GIB, 4 * GIB..5 * GIB]]);
        assert_eq!(of(2, 6 * GIB), [[0..3 * GIB; 1], [4 * GIB..7 * GIB; 1]]);
        assert_eq!(of(3, 101 << 20).concat(), [0..32 << 20, 32 << 20..64 << 20, 64 << 20..101 << 20]);
    }
}
