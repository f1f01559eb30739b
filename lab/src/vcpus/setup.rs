//! Which design a vCPU set's address space has.

use guest_mm::index::Design;
use serde::{Deserialize, Serialize};

/// The design without one of its mechanisms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Variant {
    NoArenas,
    NoSeparators,
    NoScalableCounter,
    NoLockFreeFaults,
    NoLazyShootdowns,
    NoDelegation,
    /// One reader-writer lock around the whole space, which faults take too.
    GlobalLock,
}

impl Variant {
    /// Every one.
    pub const ALL: [Self; 7] = [
        Self::NoArenas,
        Self::NoSeparators,
        Self::NoScalableCounter,
        Self::NoLockFreeFaults,
        Self::NoLazyShootdowns,
        Self::NoDelegation,
        Self::GlobalLock,
    ];

    /// What follows the slash in a row's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoArenas => "no-arenas",
            Self::NoSeparators => "no-separators",
            Self::NoScalableCounter => "no-scalable-counter",
            Self::NoLockFreeFaults => "no-lock-free-faults",
            Self::NoLazyShootdowns => "no-lazy-shootdowns",
            Self::NoDelegation => "no-delegation",
            Self::GlobalLock => "global-lock",
        }
    }
}

/// An index, with all mechanisms or without one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Setup {
    pub index: Design,
    pub variant: Option<Variant>,
}

impl Setup {
    /// The baseline where the host kernel can be none.
    pub(crate) const GLOBAL_LOCK: Self = Self { index: Design::Skiplist, variant: Some(Variant::GlobalLock) };

    /// Puts it into the settings of an address space.
    pub fn apply(self, config: &mut guest_mm::Config) {
        super::native::apply(self, config);
    }

    /// The name of its row in a benchmark.
    pub(crate) fn row_name(self, benchmark: &str) -> String {
        self.variant.map_or(benchmark.into(), |variant| format!("{benchmark}/{}", variant.name()))
    }
}

impl From<Design> for Setup {
    fn from(index: Design) -> Self {
        Self { index, variant: None }
    }
}
