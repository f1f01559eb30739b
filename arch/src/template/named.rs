//! The templates that have a name. Their bits and their processors are those of Firecracker 1.17, which models them on EC2's instances.

use std::fmt;

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

use super::{Bitmap, LeafChange, Template, Unfit};
use crate::features::{model, vendor};
use crate::flags::{EAX, EBX, ECX, EDX, XSAVE_LEAF};

/// A name, a vendor, and the family, model and stepping.
type Processor = (&'static str, &'static str, [u32; 3]);

const SKYLAKE: Processor = ("Skylake", "GenuineIntel", [6, 0x55, 4]);
const CASCADE_LAKE: Processor = ("Cascade Lake", "GenuineIntel", [6, 0x55, 7]);
const ICE_LAKE: Processor = ("Ice Lake", "GenuineIntel", [6, 0x6a, 6]);
const MILAN: Processor = ("Milan", "AuthenticAMD", [0x19, 1, 1]);

const ARCH_CAPABILITIES: u32 = 0x10a;
const EXTENDED: u32 = 0x8000_0001;
const MORE_EXTENDED: u32 = 0x8000_0008;

/// Leaf, subleaf and register, the bits that are cleared, and those that are set.
type Row = (u32, u32, usize, u32, u32);

/// No state of MPX, AVX-512 or protection keys, and only the first forms of XSAVE.
const OLD_XSAVE: [Row; 2] = [(XSAVE_LEAF, 0, EAX, 0x2f8, 0), (XSAVE_LEAF, 1, EAX, 0xe, 0)];
const IVY_BRIDGE: [Row; 8] = [
    (1, 0, EAX, 0x0ffc_391b, 0x3_06e4),
    (1, 0, ECX, 0x0040_dd3c, 0),
    (1, 0, EDX, 0xa864_0000, 0x1080),
    (7, 0, EBX, 0xffaf_dd3c, 0),
    (7, 0, ECX, 0x4041_481e, 0),
    (7, 0, EDX, 0xc, 0),
    (EXTENDED, 0, ECX, 0x120, 0),
    (EXTENDED, 0, EDX, 0x0400_0000, 0),
];
const HASWELL: [Row; 9] = [
    (1, 0, EAX, 0x0ffc_390d, 0x3_06f2),
    (1, 0, ECX, 0x0004_cdfc, 0),
    (1, 0, EDX, 0xe864_0000, 0x1080),
    (7, 0, EBX, 0xffef_d814, 0x200),
    (7, 0, ECX, 0x4041_5f5e, 0),
    (7, 0, EDX, 0x11c, 0),
    (EXTENDED, 0, ECX, 0x2000_0100, 0),
    (EXTENDED, 0, EDX, 0x0400_0000, 0),
    (MORE_EXTENDED, 0, EBX, 0x200, 0),
];
/// These two give both vendors the same instructions.
const INTEL_LIKE_AMD: [Row; 2] = [(EXTENDED, 0, ECX, 0xc0, 0), (EXTENDED, 0, EDX, 0x03c0_0000, 0)];
const AMD_LIKE_INTEL: [Row; 3] =
    [(EXTENDED, 0, ECX, 0xc4, 0), (EXTENDED, 0, EDX, 0x0240_0000, 0), (MORE_EXTENDED, 0, EBX, 1, 0x1c_0004)];

/// A template's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Named {
    /// Ivy Bridge's instructions.
    C3,
    /// Haswell's.
    T2,
    /// The same, with Skylake's weaknesses, so that the guest keeps its mitigations on either host.
    T2S,
    /// The instructions of `T2A`, on Intel.
    T2CL,
    /// The instructions of `T2CL`, on AMD.
    T2A,
}

impl fmt::Display for Named {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, to)
    }
}

impl Named {
    /// Every one.
    pub const ALL: [Self; 5] = [Self::C3, Self::T2, Self::T2S, Self::T2CL, Self::T2A];

    /// Its changes, for a host whose KVM has `supported` these leaves.
    ///
    /// # Errors
    /// On a processor that it was not made for, whose newer features it would let through.
    pub fn template(self, supported: &[Leaf]) -> Result<Template, Unfit> {
        let weaknesses = |cleared, set| vec![(ARCH_CAPABILITIES, Bitmap { cleared, set })];
        let (processors, base, more, msrs): (&[_], &[Row], &[Row], _) = match self {
            Self::C3 => (&[SKYLAKE, CASCADE_LAKE, ICE_LAKE], &IVY_BRIDGE, &[], Vec::new()),
            Self::T2 => (&[SKYLAKE, CASCADE_LAKE, ICE_LAKE], &HASWELL, &[], Vec::new()),
            Self::T2S => (&[SKYLAKE, CASCADE_LAKE], &HASWELL, &[], weaknesses(!0x0c0a_0c4c, 0x0c0a_0c4c)),
            Self::T2CL => (&[CASCADE_LAKE, ICE_LAKE], &HASWELL, &INTEL_LIKE_AMD, weaknesses(!0x1d0a_e1ff, 0)),
            Self::T2A => (&[MILAN], &HASWELL, &AMD_LIKE_INTEL, Vec::new()),
        };
        let (vendor, found @ [family, model, stepping]) = (vendor(supported), model(supported));
        if !processors.iter().any(|processor| processor.1 == vendor && processor.2 == found) {
            return Err(Unfit::Processor {
                template: self,
                models: Vec::from_iter(processors.iter().map(|processor| processor.0)).join(" or "),
                here: format!("{vendor} family {family}, model {model}, stepping {stepping}"),
            });
        }
        let change = |&(function, index, register, cleared, set): &Row| LeafChange {
            function,
            index,
            register,
            bitmap: Bitmap { cleared: cleared.into(), set: set.into() },
        };
        Ok(Template { leaves: base.iter().chain(&OLD_XSAVE).chain(more).map(change).collect(), msrs })
    }
}
