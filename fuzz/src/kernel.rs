//! Kernel images and initrds, from their headers into guest memory.

use std::fs::File;
use std::io::Write;

use bellows_arch::layout::VirtioSlot;
use bellows_arch::{BootError, BootPlan, Entry, Kernel, Machine, Topology};
use rustix::fs::{MemfdFlags, memfd_create};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::Reached;
use crate::guest::{MIB, PAGE};
use crate::input::Input;

fn file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).map(|()| file).unwrap()
}

/// Writes fields, each an offset, a width and its usual value.
fn put(image: &mut [u8], fields: &[(usize, usize, u64)], input: &mut Input<'_>) {
    for &(at, width, usual) in fields {
        let value = match input.below(64) {
            62 => input.number(),
            63 => usual.wrapping_add_signed((input.word(1) as i8).into()),
            _ => usual,
        };
        image[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
}

/// Two segments and two notes, of which the second may be PVH's entry.
fn elf(input: &mut Input<'_>) -> Vec<u8> {
    let (mut image, start) = (input.filler(1024), MIB + input.below(256) * PAGE);
    image[..320].fill(0);
    image[..4].copy_from_slice(b"\x7fELF");
    let header = [(4, 1, 2), (5, 1, 1), (16, 2, 2), (18, 2, 62), (24, 8, start), (32, 8, 64), (54, 2, 56), (56, 2, 3)];
    put(&mut image, &header, input);
    let segments = [(1, 512, start, 256, 0x2000), (1, 768, start + 0x3000, 256, 256), (4, 256, 0, 48, 48)];
    for (at, (kind, offset, address, filled, size)) in (64..).step_by(56).zip(segments) {
        put(&mut image[at..], &[(0, 4, kind), (8, 8, offset), (24, 8, address), (32, 8, filled), (40, 8, size)], input);
    }
    for (at, kind) in [(256, 1), (280, input.pick(&[18, 2]))] {
        let name = u32::from_le_bytes(*b"Xen\0").into();
        put(&mut image[at..], &[(0, 4, 4), (4, 4, 8), (8, 4, kind), (12, 4, name), (16, 8, start + 16)], input);
    }
    image
}

fn bzimage(input: &mut Input<'_>) -> Vec<u8> {
    let mut image = input.filler(4096);
    image[0x1f1..0x270].fill(0);
    let magic = u32::from_le_bytes(*b"HdrS").into();
    let sizes = [(0x1f1, 1, 1), (0x1f4, 4, 192), (0x248, 4, 64), (0x24c, 4, 1000), (0x258, 8, MIB), (0x260, 4, MIB)];
    put(&mut image, &sizes, input);
    put(&mut image, &[(0x202, 4, magic), (0x206, 2, 0x20f), (0x211, 1, 1), (0x214, 4, MIB), (0x236, 2, 1)], input);
    image
}

fn check_memory(memory: &[u8], footprint: &[std::ops::Range<u64>]) {
    assert!(footprint.iter().all(|it| (it.start | it.end) % PAGE == 0 && it.start < it.end), "{footprint:x?}");
    assert!(footprint.is_sorted_by(|a, b| a.end < b.start), "{footprint:x?}");
    assert!(footprint.iter().all(|it| it.end <= memory.len() as u64), "{footprint:x?} is not all in memory");
    for (at, page) in (0..).step_by(PAGE as usize).zip(memory.chunks(PAGE as usize)).skip((MIB / PAGE) as usize) {
        let is_planned = footprint.iter().any(|range| range.contains(&at));
        assert!(is_planned || page == [0; PAGE as usize], "{at:#x} was written, outside {footprint:x?}");
    }
}

/// An image is refused, or it loads within its footprint, is entered there, and leaves the initrd and the
/// command line whole.
pub fn kernel(bytes: &[u8]) -> Reached {
    let mut input = Input::new(bytes);
    let mut image = if input.one_in(3) { bzimage(&mut input) } else { elf(&mut input) };
    while input.one_in(6) {
        input.damage(&mut image);
    }
    let Ok(kernel) = Kernel::new(file(&image)) else { return ["an image refused"].into() };
    match kernel.payload() {
        Ok(payload) => assert!(payload.is_none_or(|payload| payload.len() <= image.len())),
        Err(_) => input.reach("a payload refused"),
    }
    let lengths = [0, 1, 4095, 4096, 4097, 70_001];
    let [initrd, overlay, line] = [&lengths[..], &lengths[..5], &[0, 40, 2047, 2048]].map(|it| input.pick(it));
    let (initrd, overlay, line) = (input.filler(initrd), input.filler(overlay), "x".repeat(line));
    let (ram, has_file) = (input.pick(&[3, 3, 2, 1]) * MIB, !initrd.is_empty() || input.one_in(2));
    let Ok(plan) = BootPlan::new(kernel, has_file.then(|| file(&initrd)), overlay.clone(), &line, ram) else {
        return input.end("a plan refused");
    };

    let (footprint, memory) =
        (plan.footprint(), GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), ram as usize)]));
    let (memory, slots) = (memory.unwrap(), Vec::from_iter(VirtioSlot::all().take(input.index(20))));
    let topology = Topology::new(input.pick(&[1, 2, 2, 2, 2, 2, 256, 1024]), false).unwrap();
    let entry = match plan.load(&memory, Machine { topology, virtio: &slots, has_pci: slots.is_empty() }) {
        Ok(entry) => entry,
        Err(BootError::Kernel(_)) => return input.end("a load refused"),
        Err(error) => panic!("a plan that fits has failed: {error:?}"),
    };
    let mut bytes = vec![0; ram as usize];
    memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
    check_memory(&bytes, &footprint);

    // Where the kernel looks for them, by its protocol.
    let word = |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let (at, [initrd_at, initrd_len, line_at]) = match entry {
        Entry::Pvh(at) => (at, [word(word(0x6010)), word(word(0x6010) + 8), word(0x6018)]),
        Entry::Linux64(at) => (at, [word(0x6218), word(0x621c), word(0x6228)]),
        _ => unreachable!("there are two protocols"),
    };
    assert!(at.0 >= MIB && footprint.iter().any(|it| it.contains(&at.0)), "{entry:x?} is outside {footprint:x?}");
    let padding = if overlay.is_empty() { 0 } else { initrd.len().next_multiple_of(4) - initrd.len() };
    let whole = [initrd, vec![0; padding], overlay].concat();
    assert!(bytes.get(initrd_at..initrd_at + initrd_len) == Some(&whole), "the kernel is given another initrd");
    assert_eq!(bytes[line_at..][..=line.len()], *format!("{line}\0").as_bytes());
    input.reach(match entry {
        Entry::Pvh(_) => "a PVH entry",
        _ if image.starts_with(b"\x7fELF") => "an ELF entry",
        _ => "a bzImage",
    });
    input.reached
}
