//! Which of the things that KVM supports a new guest is shown.
//!
//! Only what is listed here or named in the table of flags gets through. So a feature that a later processor or kernel
//! brings stays hidden until somebody has made sure that its state is saved.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

use crate::features::{registers, vendor};
use crate::flags::{EAX, EBX, Flags, XSAVE_LEAF, register_of};

const ALL: u32 = u32::MAX;
const BRAND_LEAVES: [u32; 3] = [0x8000_0002, 0x8000_0003, 0x8000_0004];
const AMX_LEAVES: [u32; 2] = [0x1d, 0x1e];
/// The configuration of the tiles, and their data. XSETBV takes both or neither.
const AMX_COMPONENTS: u32 = 0b11 << 17;
/// The x87 and SSE registers, and the header.
const XSAVE_LEGACY_BYTES: u32 = 576;

/// The bits of a leaf that describe the processor and enable nothing, if the leaf is known.
fn description(function: u32, index: u32) -> Option<[u32; 4]> {
    Some(match (function, index) {
        // Vendors and topology; caches, TLBs and tuning hints; the shapes of AMX's tiles.
        (0 | 0x4000_0000 | 0x8000_0000 | 0xb | 0x1f | 0x8000_001e, _) => [ALL; 4],
        (2 | 4 | 0x8000_0005 | 0x8000_0006 | 0x8000_0019 | 0x8000_001a | 0x8000_001d, _) => [ALL; 4],
        (0x1d, 0 | 1) => [ALL; 4],
        (0x1e, 0) => [0, ALL, 0, 0],
        // The model.
        (1 | 0x8000_0001, 0) => [ALL, ALL, 0, 0],
        // The last subleaf.
        (7, 0) => [ALL, 0, 0, 0],
        // The size of the XSAVE area, and the places in it.
        (XSAVE_LEAF, 0 | 1) => [0, ALL, 0, 0],
        (XSAVE_LEAF, _) => [ALL, ALL, ALL, 0],
        // AVX10's version and vector lengths.
        (0x24, 0) => [0, 0x7_00ff, 0, 0],
        // The widths of addresses, and the number of threads.
        (0x8000_0008, 0) => [0xff_ffff, 0, 0xf0ff, 0],
        _ => return None,
    })
}

/// The bits of a leaf that a template may set at will.
pub(crate) fn described(function: u32, index: u32) -> [u32; 4] {
    if BRAND_LEAVES.contains(&function) { [ALL; 4] } else { description(function, index).unwrap_or_default() }
}

/// What is known of a leaf, if anything is.
fn known(leaf: Leaf) -> Option<Leaf> {
    let mut masks = description(leaf.function, leaf.index);
    for flags in Flags::all().filter(|flags| (flags.function, flags.index) == (leaf.function, leaf.index)) {
        masks.get_or_insert_default()[flags.register] |= flags.offered();
    }
    let [eax, ebx, ecx, edx] = masks?;
    let mut leaf = Leaf { eax: leaf.eax & eax, ebx: leaf.ebx & ebx, ecx: leaf.ecx & ecx, edx: leaf.edx & edx, ..leaf };
    match (leaf.function, leaf.index) {
        (0, _) => leaf.eax = leaf.eax.min(0x24),
        (7, 0) => leaf.eax = leaf.eax.min(2),
        (0x1d, 0) => leaf.eax = leaf.eax.min(1),
        (0x24, 0) => leaf.ebx = leaf.ebx & !0xff | (leaf.ebx & 0xff).min(2),
        (0x4000_0000, _) => leaf.eax = leaf.eax.min(0x4000_0001),
        (0x8000_0000, _) => leaf.eax = leaf.eax.min(0x8000_0021),
        _ => {}
    }
    Some(leaf)
}

/// Without the permission for the tiles' data, KVM still lists AMX's instructions, and before Linux 6.4 their
/// configuration too.
fn hide_amx(leaves: &mut Vec<Leaf>) {
    leaves.retain(|leaf| !AMX_LEAVES.contains(&leaf.function));
    for flags in Flags::all() {
        for leaf in leaves.iter_mut().filter(|leaf| (leaf.function, leaf.index) == (flags.function, flags.index)) {
            *register_of(leaf, flags.register) &= !flags.mask(|word| word.starts_with("amx_"));
        }
    }
}

/// Leaves only the offered components in the XSAVE area.
fn fit_xsave_area(leaves: &mut Vec<Leaf>) {
    let components = registers(leaves, XSAVE_LEAF, 0)[EAX];
    leaves
        .retain(|leaf| leaf.function != XSAVE_LEAF || leaf.index < 2 || components.unbounded_shr(leaf.index) & 1 != 0);
    let places = (2..32).map(|index| registers(leaves, XSAVE_LEAF, index));
    let size = places.map(|place| place[EBX] + place[EAX]).fold(XSAVE_LEGACY_BYTES, u32::max);
    if let Some(area) = leaves.iter_mut().find(|leaf| (leaf.function, leaf.index) == (XSAVE_LEAF, 0)) {
        (area.ebx, area.ecx) = (size, size);
    }
}

/// Hides what depends on the XSAVE components that are hidden.
pub(crate) fn make_consistent(leaves: &mut Vec<Leaf>) {
    if registers(leaves, XSAVE_LEAF, 0)[EAX] & AMX_COMPONENTS != AMX_COMPONENTS {
        hide_amx(leaves);
    }
    fit_xsave_area(leaves);
}

/// Firecracker's names, which tell of no particular model. Intel's keeps the host's frequency.
fn brand(vendor: &str, host_brand: &str) -> String {
    const XEON: &str = "Intel(R) Xeon(R) Processor";
    let is_frequency = |word: &&str| ["MHz", "GHz", "THz"].iter().any(|unit| word.ends_with(unit));
    match (vendor, host_brand.split(' ').find(is_frequency)) {
        ("GenuineIntel", Some(frequency)) => format!("{XEON} @ {frequency}"),
        ("GenuineIntel", None) => XEON.into(),
        ("AuthenticAMD", _) => "AMD EPYC".into(),
        _ => String::new(),
    }
}

fn brand_leaves(brand: &str) -> [Leaf; 3] {
    let mut bytes = brand.bytes().take(47);
    let mut word = || u32::from_le_bytes([(); 4].map(|()| bytes.next().unwrap_or(0)));
    BRAND_LEAVES.map(|function| Leaf {
        function,
        eax: word(),
        ebx: word(),
        ecx: word(),
        edx: word(),
        ..Leaf::default()
    })
}

/// The part of what KVM has `supported` that a snapshot can hold, under a brand that follows from the host's.
pub fn offered(supported: &[Leaf], host_brand: &str) -> Vec<Leaf> {
    let mut leaves = Vec::from_iter(supported.iter().copied().filter_map(known));
    make_consistent(&mut leaves);
    leaves.extend(brand_leaves(&brand(&vendor(supported), host_brand)));
    leaves
}
