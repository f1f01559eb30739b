//! Whether a guest that has seen one processor can go on with another.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

const XSAVE_LEAF: u32 = 0xd;
const EAX: usize = 0;
const EBX: usize = 1;
const ECX: usize = 2;
const EDX: usize = 3;

/// Each register of flags as leaf, subleaf and register, and the names of its bits from the lowest.
/// `?` has no name here. No guest depends on a `!`: it says that something is absent, or only that
/// a string instruction is fast (ERMS, FSRM, FZRM, FSRS and FSRC).
const FLAGS: [(u32, u32, usize, &str); 20] = [
    (
        1,
        0,
        ECX,
        "sse3 pclmulqdq dtes64 monitor ds_cpl vmx smx est tm2 ssse3 cid sdbg fma cx16 xtpr pdcm ? pcid dca sse4_1 \
         sse4_2 x2apic movbe popcnt tsc_deadline_timer aes xsave osxsave avx f16c rdrand",
    ),
    (
        1,
        0,
        EDX,
        "fpu vme de pse tsc msr pae mce cx8 apic ? sep mtrr pge mca cmov pat pse36 pn clflush ? dts acpi mmx fxsr sse \
         sse2 ss ht",
    ),
    (6, 0, EAX, "? ? arat"),
    (
        7,
        0,
        EBX,
        "fsgsbase tsc_adjust sgx bmi1 hle avx2 ! smep bmi2 ! invpcid rtm cqm ! mpx rdt_a avx512f avx512dq rdseed \
         adx smap avx512ifma ? clflushopt clwb intel_pt avx512pf avx512er avx512cd sha_ni avx512bw avx512vl",
    ),
    (
        7,
        0,
        ECX,
        "? avx512vbmi umip pku ospke waitpkg avx512_vbmi2 shstk gfni vaes vpclmulqdq avx512_vnni avx512_bitalg tme \
         avx512_vpopcntdq ? la57 ? ? ? ? ? rdpid ? bus_lock_detect cldemote ? movdiri movdir64b",
    ),
    (
        7,
        0,
        EDX,
        "? ? avx512_4vnniw avx512_4fmaps ! ? ? ? avx512_vp2intersect ? md_clear ? ? ? serialize ? tsxldtrk ? ? ? \
         ibt ? amx_bf16 avx512_fp16 amx_tile amx_int8 spec_ctrl intel_stibp flush_l1d arch_capabilities ? ssbd",
    ),
    (7, 1, EAX, "sha512 sm3 sm4 ? avx_vnni avx512_bf16 ? ? ? ? ! ! !"),
    (7, 1, ECX, ""),
    (7, 1, EDX, ""),
    (7, 2, EDX, ""),
    (
        XSAVE_LEAF,
        0,
        EAX,
        "x87_state sse_state avx_state mpx_bounds_state mpx_control_state avx512_mask_state avx512_upper_state \
         avx512_high_state ? pkru_state ? ? ? ? ? ? ? amx_config_state amx_data_state apx_state",
    ),
    (XSAVE_LEAF, 0, EDX, ""),
    (XSAVE_LEAF, 1, EAX, "xsaveopt xsavec xgetbv1 xsaves xfd"),
    (XSAVE_LEAF, 1, ECX, ""),
    (0x4000_0001, 0, EAX, "kvmclock ? ? kvmclock2 kvm_async_pf kvm_steal_time kvm_pv_eoi kvm_pv_unhalt"),
    (0x8000_0001, 0, ECX, "lahf_lm cmp_legacy svm extapic cr8_legacy abm sse4a misalignsse 3dnowprefetch osvw ibs xop"),
    (0x8000_0001, 0, EDX, "? ? ? ? ? ? ? ? ? ? ? syscall ? ? ? ? ? ? ? ? nx ? mmxext ? ? fxsr_opt pdpe1gb rdtscp ? lm"),
    (0x8000_0007, 0, EDX, "? ? ? ? ? ? ? ? invariant_tsc"),
    (0x8000_0008, 0, EBX, "clzero ? xsaveerptr ? ? ? ? ? ? wbnoinvd ? ? amd_ibpb ? amd_ibrs amd_stibp"),
    (0x8000_0021, 0, EAX, ""),
];

/// Why a guest cannot go on with this processor.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Mismatch {
    /// The vendors differ.
    #[error("it was taken on a processor of {saved:?}, and this host has one of {here:?}")]
    Vendor {
        /// The one that the guest knows.
        saved: String,
        /// This host's.
        here: String,
    },
    /// The guest was shown these features.
    #[error("it needs CPU features that this host lacks: {}", .0.join(", "))]
    Features(Vec<String>),
    /// The guest's saved registers would be misread.
    #[error("this host's processor keeps XSAVE component {0} in another place or size")]
    XsaveLayout(u32),
}

/// A leaf that is not listed reads as zeros.
fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index));
    leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes());
    String::from_iter(bytes.filter(|byte| matches!(byte, b' '..=b'~')).map(char::from)).trim().into()
}

/// Such as `GenuineIntel`.
pub fn vendor(leaves: &[Leaf]) -> String {
    let [_, ebx, ecx, edx] = registers(leaves, 0, 0);
    text(&[ebx, edx, ecx])
}

/// The family, the model and the stepping.
pub fn model(leaves: &[Leaf]) -> [u32; 3] {
    let signature = registers(leaves, 1, 0)[EAX];
    let nibble = |index: u32| signature >> (4 * index) & 0xf;
    [nibble(2) + (signature >> 20 & 0xff), nibble(4) << 4 | nibble(1), nibble(0)]
}

/// Checks that all that a vCPU was shown in `saved` is also in what it would be shown `here`.
pub fn check(saved: &[Leaf], here: &[Leaf]) -> Result<(), Mismatch> {
    if vendor(saved) != vendor(here) {
        return Err(Mismatch::Vendor { saved: vendor(saved), here: vendor(here) });
    }
    let mut lacking = Vec::new();
    for (function, index, register, names) in FLAGS {
        let bits = registers(saved, function, index)[register] & !registers(here, function, index)[register];
        for bit in (0..32).filter(|bit| bits >> bit & 1 != 0) {
            let place = format!("leaf {function:#x}.{index} {} bit {bit}", ["eax", "ebx", "ecx", "edx"][register]);
            match names.split_whitespace().nth(bit) {
                Some("!") => {}
                Some("?") | None => lacking.push(place),
                Some(name) => lacking.push(format!("{name} ({place})")),
            }
        }
    }
    if !lacking.is_empty() {
        return Err(Mismatch::Features(lacking));
    }
    let (components, place) =
        (registers(saved, XSAVE_LEAF, 0)[EAX], |leaves, index| registers(leaves, XSAVE_LEAF, index)[..=EBX].to_vec());
    let moved = (2..32).find(|&index| components >> index & 1 != 0 && place(saved, index) != place(here, index));
    moved.map_or(Ok(()), |index| Err(Mismatch::XsaveLayout(index)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn processor(vendor: &[u8; 12], leaf_7: u32, components: u32, pkru_at: u32) -> [Leaf; 4] {
        let [ebx, edx, ecx] = std::array::from_fn(|index| u32::from_le_bytes(vendor.as_chunks().0[index]));
        [
            Leaf { ebx, ecx, edx, ..Leaf::default() },
            Leaf { function: 7, ebx: leaf_7, ..Leaf::default() },
            Leaf { function: XSAVE_LEAF, eax: components, ..Leaf::default() },
            Leaf { function: XSAVE_LEAF, index: 9, eax: 8, ebx: pkru_at, ..Leaf::default() },
        ]
    }

    #[test]
    fn a_host_may_have_more_features_and_each_one_that_it_lacks_is_named() {
        let old = processor(b"GenuineIntel", 1, 3, 0);
        let new = processor(b"GenuineIntel", 1 | 1 << 5 | 1 << 13 | 1 << 22 | 1 << 31, 7, 0);
        assert_eq!((check(&old, &old), check(&old, &new)), (Ok(()), Ok(())));
        assert_eq!(
            check(&new, &old).unwrap_err().to_string(),
            "it needs CPU features that this host lacks: avx2 (leaf 0x7.0 ebx bit 5), leaf 0x7.0 ebx bit 22, \
             avx512vl (leaf 0x7.0 ebx bit 31), avx_state (leaf 0xd.0 eax bit 2)"
        );
        assert!(matches!(check(&old, &old[..1]), Err(Mismatch::Features(lacking)) if lacking.len() == 3));
    }

    #[test]
    fn a_host_may_lack_the_hints_at_fast_string_instructions() {
        let hinting = |more: u32| {
            [
                Leaf { function: 7, ebx: 1 << 9, edx: 1 << 4, ..Leaf::default() },
                Leaf { function: 7, index: 1, eax: 0b111 << 10 | more, ..Leaf::default() },
            ]
        };
        assert_eq!(check(&hinting(0), &[]), Ok(()));
        assert!(
            matches!(check(&hinting(1 << 9 | 1 << 13), &[]), Err(Mismatch::Features(lacking)) if lacking.len() == 2)
        );
    }

    #[test]
    fn another_vendor_or_xsave_layout_is_refused() {
        let saved = processor(b"AuthenticAMD", 0, 0x203, 0x980);
        let vendors = Mismatch::Vendor { saved: "AuthenticAMD".into(), here: "GenuineIntel".into() };
        assert_eq!(check(&saved, &processor(b"GenuineIntel", 0, 0x203, 0x980)), Err(vendors));
        assert_eq!(check(&saved, &processor(b"AuthenticAMD", 0, 0x203, 0x340)), Err(Mismatch::XsaveLayout(9)));
    }
}
