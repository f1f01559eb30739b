//! The state in which vCPUs start.

use kvm_bindings::{kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs};
use vm_memory::GuestAddress;

use crate::layout;

/// Where and how the kernel is entered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Entry {
    /// In 32-bit protected mode, with PVH's start info.
    Pvh(GuestAddress),
    /// In long mode, with Linux's `boot_params`.
    Linux64(GuestAddress),
}

const CODE_64: u64 = 0x00af_9b00_0000_ffff;
const CODE_32: u64 = 0x00cf_9b00_0000_ffff;
const DATA: u64 = 0x00cf_9300_0000_ffff;
const TASK: u64 = 0x0000_8b00_0000_0067;
/// Linux's boot protocol wants code at selector 0x10 and data at 0x18.
pub(crate) const GDT: [u64; 6] = [0, CODE_32, CODE_64, DATA, TASK, 0];

/// Tables that map the first 4 GiB to themselves, as they lie at `PAGE_TABLES`.
pub(crate) fn page_tables() -> Vec<u64> {
    const PRESENT_WRITABLE: u64 = 3;
    const HUGE: u64 = 1 << 7;
    let table = |index: u64| (layout::PAGE_TABLES.0 + index * 0x1000) | PRESENT_WRITABLE;
    let mut entries = vec![0; 2 * 512];
    entries[0] = table(1);
    entries[512..516].copy_from_slice(&[2, 3, 4, 5].map(table));
    entries.extend((0..4 * 512).map(|page| page << 21 | HUGE | PRESENT_WRITABLE));
    entries
}

fn segment(descriptor: u64) -> kvm_segment {
    let bit = |index: u32| (descriptor >> index & 1) as u8;
    let index = GDT.iter().position(|&entry| entry == descriptor).expect("the descriptor is in the table");
    kvm_segment {
        limit: if bit(55) == 1 { u32::MAX } else { descriptor as u16 as u32 },
        selector: index as u16 * 8,
        type_: (descriptor >> 40 & 0xf) as u8,
        s: bit(44),
        present: bit(47),
        l: bit(53),
        db: bit(54),
        g: bit(55),
        ..kvm_segment::default()
    }
}

/// Puts the boot vCPU into the mode that `entry` expects, and returns its general registers.
pub fn enter(entry: Entry, special: &mut kvm_sregs) -> kvm_regs {
    const CR0_PROTECTED: u64 = 1 | 1 << 4;
    const CR0_PAGING: u64 = 1 << 31;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;

    special.gdt = kvm_dtable { base: layout::GDT.0, limit: size_of_val(&GDT) as u16 - 1, ..kvm_dtable::default() };
    special.idt = kvm_dtable::default();
    [special.ds, special.es, special.fs, special.gs, special.ss] = [segment(DATA); 5];
    special.tr = segment(TASK);
    let general = kvm_regs { rflags: 2, rsp: layout::STACK_TOP.0, ..kvm_regs::default() };
    match entry {
        Entry::Pvh(at) => {
            (special.cs, special.cr0, special.cr4) = (segment(CODE_32), CR0_PROTECTED, 0);
            kvm_regs { rip: at.0, rbx: layout::BOOT_INFO.0, ..general }
        }
        Entry::Linux64(at) => {
            (special.cs, special.cr0, special.cr4) = (segment(CODE_64), CR0_PROTECTED | CR0_PAGING, CR4_PAE);
            (special.cr3, special.efer) = (layout::PAGE_TABLES.0, EFER_LONG_MODE);
            kvm_regs { rip: at.0, rsi: layout::BOOT_INFO.0, ..general }
        }
    }
}

/// Switches the APIC to x2APIC mode, as the firmware of a large machine does.
pub fn enable_x2apic(special: &mut kvm_sregs) {
    special.apic_base |= 1 << 10;
}

/// What firmware would have set on every processor: fast string instructions, and write-back as
/// the default memory type.
pub fn boot_msrs() -> [kvm_msr_entry; 2] {
    const MISC_ENABLE: u32 = 0x1a0;
    const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
    [(MISC_ENABLE, 1), (MTRR_DEFAULT_TYPE, 1 << 11 | 6)].map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..kvm_msr_entry::default()
    })
}
