//! CPU templates: changes to what a new guest is shown, so that it can be restored on a range of processors.

mod named;

use std::fmt;
use std::str::FromStr;

use kvm_bindings::kvm_cpuid_entry2 as Leaf;

pub use named::Named;

use crate::features::{self, Mismatch};
use crate::flags::{EAX, Flags, XSAVE_LEAF, register_of};
use crate::offer;

const ADDRESS_WIDTHS: (u32, usize) = (0x8000_0008, EAX);

/// Each byte is a width.
fn no_wider(wanted: u32, offered: u32) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|at| wanted.to_le_bytes()[at].min(offered.to_le_bytes()[at])))
}

/// Why a template does not fit the host.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unfit {
    /// It was made for other processors.
    #[error("{template} is for {models}, and this host has {here}: give a template of your own as cpu-config")]
    Processor {
        /// Its name.
        template: Named,
        /// Those that it was made for.
        models: String,
        /// The host's vendor and model.
        here: String,
    },
    /// KVM does not list this leaf and subleaf.
    #[error("it changes leaf {0:#x}.{1} of CPUID, which this host lacks")]
    Leaf(u32, u32),
    /// It changes the vendor, say.
    #[error("this host would refuse the guest's snapshot, since {0}")]
    Unrestorable(#[from] Mismatch),
    /// KVM does not list this register, or it describes the host.
    #[error("it changes MSR {0:#x}, which no snapshot of this host holds")]
    Msr(u32),
}

/// Some bits of a register that has `WIDTH`, and their new values. It is written as `0b10xx`, where `x` leaves a bit as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bitmap<const WIDTH: usize> {
    cleared: u64,
    set: u64,
}

impl<const WIDTH: usize> Bitmap<WIDTH> {
    /// What becomes of a register.
    pub fn applied_to(self, value: u64) -> u64 {
        value & !self.cleared | self.set
    }
}

impl<const WIDTH: usize> FromStr for Bitmap<WIDTH> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = || text.strip_prefix("0b").unwrap_or(text).chars().filter(|&digit| digit != '_');
        if digits().count() > WIDTH || digits().any(|digit| !"01x".contains(digit)) {
            return Err(format!("{text:?} is no bitmap, which is 0b and up to {WIDTH} of 0, 1 and x"));
        }
        let [cleared, set] =
            ['0', '1'].map(|wanted| digits().fold(0, |bits, digit| bits << 1 | u64::from(digit == wanted)));
        Ok(Self { cleared, set })
    }
}

impl<const WIDTH: usize> fmt::Display for Bitmap<WIDTH> {
    fn fmt(&self, to: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |bit: usize| match (self.cleared >> bit & 1, self.set >> bit & 1) {
            (_, 1) => '1',
            (1, _) => '0',
            _ => 'x',
        };
        write!(to, "0b{}", String::from_iter((0..WIDTH).rev().map(digit)))
    }
}

/// A change to one register of one leaf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeafChange {
    /// The leaf.
    pub function: u32,
    /// The subleaf.
    pub index: u32,
    /// From 0 for EAX to 3 for EDX.
    pub register: usize,
    /// What changes.
    pub bitmap: Bitmap<32>,
}

/// The changes take effect in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Template {
    /// To CPUID.
    pub leaves: Vec<LeafChange>,
    /// To the values with which model-specific registers start, by their index.
    pub msrs: Vec<(u32, Bitmap<64>)>,
}

impl Template {
    /// Changes what is `offered` of what KVM has `supported`. It turns on no feature that is not offered, since the host lacks that or
    /// a snapshot would lose its state, and returns the names of those that it has left off.
    ///
    /// # Errors
    /// If it changes a leaf that the host lacks, or the vendor.
    pub fn apply(&self, offered: &mut Vec<Leaf>, supported: &[Leaf]) -> Result<Vec<String>, Unfit> {
        let (unchanged, mut left_off) = (offered.clone(), Vec::new());
        for &LeafChange { function, index, register, bitmap } in &self.leaves {
            let is_it = |leaf: &Leaf| (leaf.function, leaf.index) == (function, index);
            if !supported.iter().chain(&unchanged).any(is_it) {
                return Err(Unfit::Leaf(function, index));
            }
            let mut possible = offer::described(function, index)[register];
            if let Some(flags) =
                Flags::all().find(|it| (it.function, it.index, it.register) == (function, index, register))
            {
                possible |= features::registers(&unchanged, function, index)[register] | flags.hints();
                let impossible = bitmap.set as u32 & !possible;
                left_off.extend((0..32).filter(|bit| impossible >> bit & 1 != 0).map(|bit| flags.describe(bit)));
            }
            // The processor decides where XSAVE puts a component.
            let keeps_its_layout = function == XSAVE_LEAF && index >= 2;
            if !keeps_its_layout
                && let Some(value) = offered.iter_mut().find(|leaf| is_it(leaf)).map(|leaf| register_of(leaf, register))
            {
                let changed = bitmap.applied_to((*value).into()) as u32 & (possible | *value);
                *value = if (function, register) == ADDRESS_WIDTHS { no_wider(changed, *value) } else { changed };
            }
        }
        offer::make_consistent(offered);
        features::check(offered, &unchanged)?;
        Ok(left_off)
    }

    /// Checks that the registers that it changes are among those that are `saved`.
    ///
    /// # Errors
    /// If a restored guest would find one changed back.
    pub fn check_msrs(&self, saved: &[u32]) -> Result<(), Unfit> {
        self.msrs.iter().find(|(index, _)| !saved.contains(index)).map_or(Ok(()), |&(index, _)| Err(Unfit::Msr(index)))
    }
}
