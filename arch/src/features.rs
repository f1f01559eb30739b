//! Whether a guest that has seen one processor can go on with another.

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

use crate::flags::{EAX, EBX, Flags, XSAVE_LEAF};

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
pub(crate) fn registers(leaves: &[Leaf], function: u32, index: u32) -> [u32; 4] {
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

/// Such as `AMD EPYC`.
pub fn brand(leaves: &[Leaf]) -> String {
    text([2, 3, 4].map(|leaf| registers(leaves, 0x8000_0000 + leaf, 0)).as_flattened())
}

/// The family, the model and the stepping.
pub fn model(leaves: &[Leaf]) -> [u32; 3] {
    let signature = registers(leaves, 1, 0)[EAX];
    let nibble = |index: u32| signature >> (4 * index) & 0xf;
    [nibble(2) + (signature >> 20 & 0xff), nibble(4) << 4 | nibble(1), nibble(0)]
}

/// Checks that all that a vCPU was shown in `saved` is also in what it can be shown `here`.
pub fn check(saved: &[Leaf], here: &[Leaf]) -> Result<(), Mismatch> {
    if vendor(saved) != vendor(here) {
        return Err(Mismatch::Vendor { saved: vendor(saved), here: vendor(here) });
    }
    let mut lacking = Vec::new();
    for flags in Flags::all() {
        let shown = |leaves| registers(leaves, flags.function, flags.index)[flags.register];
        let bits = shown(saved) & !shown(here) & !flags.hints();
        lacking.extend((0..32).filter(|bit| bits >> bit & 1 != 0).map(|bit| flags.describe(bit)));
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
