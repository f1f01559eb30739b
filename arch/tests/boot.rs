//! Kernel images that must be refused, and where the ones that fit are put.

use std::fs::File;
use std::io::Write;

use bellows_arch::{BootError, BootPlan, Entry, Kernel, Machine, Topology};
use linux_loader::elf::{EM_X86_64, ET_EXEC, Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryMmap};

const MIB: u64 = 1 << 20;

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Four bytes of code at 2 MiB, in a segment of 1 MiB.
fn elf(change: impl FnOnce(&mut Elf64_Ehdr, &mut Elf64_Phdr)) -> Vec<u8> {
    let mut header = Elf64_Ehdr { e_type: ET_EXEC, e_machine: EM_X86_64, e_entry: 2 * MIB, ..Default::default() };
    header.e_ident[..6].copy_from_slice(b"\x7fELF\x02\x01");
    (header.e_phoff, header.e_phentsize, header.e_phnum) = (64, 56, 1);
    let mut segment = Elf64_Phdr { p_type: PT_LOAD, p_paddr: 2 * MIB, p_memsz: MIB, ..Default::default() };
    (segment.p_offset, segment.p_filesz) = (120, 4);
    change(&mut header, &mut segment);
    [header.as_slice(), segment.as_slice(), b"code"].concat()
}

fn plan(image: &[u8], command_line: &str, ram: u64) -> Result<BootPlan, BootError> {
    BootPlan::new(Kernel::new(file(image)).unwrap(), Some(file(b"first")), b"second".into(), command_line, ram)
}

#[test]
fn what_is_no_kernel_is_named_for_what_it_is() {
    let cases = [
        (vec![], "empty"),
        (vec![b'x'; 4096], "not a kernel image"),
        (b"\x1f\x8b\x08\x00".into(), "compressed"),
        (b"070701".into(), "cpio"),
        (std::fs::read("/proc/self/exe").unwrap(), "ordinary program"),
        (elf(|header, _| header.e_machine = 183), "another processor"),
        (elf(|header, _| header.e_phoff = u64::MAX), "cut short"),
        (elf(|header, _| header.e_phnum = 0), "nothing to load"),
        (elf(|_, segment| segment.p_filesz = u64::MAX), "cut short"),
        (elf(|_, segment| segment.p_paddr = 0x6000), "below 1 MiB"),
    ];
    for (image, cause) in cases {
        let error = Kernel::new(file(&image)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error:?} does not say {cause:?}");
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let image = elf(|_, _| {});
    assert!(matches!(plan(&image, "", 3 * MIB), Err(BootError::TooLittleMemory { needed_mib: 4, mib: 3 })));
    assert!(matches!(plan(&image, &"x".repeat(2048), 4 * MIB), Err(BootError::LongCommandLine(2048))));
    assert!(matches!(plan(&image, "a\0b", 4 * MIB), Err(BootError::ZeroInCommandLine)));
    assert!(matches!(plan(&elf(|_, segment| segment.p_memsz = u64::MAX), "", 4 * MIB), Err(BootError::TooLarge)));
}

#[test]
fn the_overlay_follows_the_initrd_on_a_word_boundary() {
    let memory = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 4 << 20)]).unwrap();
    let machine = Machine { topology: Topology::new(1, false).unwrap(), virtio: &[], has_pci: false };
    let entry = plan(&elf(|_, _| {}), "", 4 * MIB).unwrap().load(&memory, machine).unwrap();
    assert_eq!(entry, Entry::Linux64(GuestAddress(2 * MIB)));
    assert_eq!(&memory.read_obj::<[u8; 4]>(GuestAddress(2 * MIB)).unwrap(), b"code");
    assert_eq!(&memory.read_obj::<[u8; 14]>(GuestAddress(4 * MIB - 4096)).unwrap(), b"first\0\0\0second");
}

#[test]
fn the_footprint_is_what_the_files_fill() {
    let footprint = plan(&elf(|_, _| {}), "", 4 * MIB).unwrap().footprint();
    assert_eq!(footprint, [0x6000..0x7000, 2 * MIB..2 * MIB + 4096, 4 * MIB - 4096..4 * MIB]);
}
