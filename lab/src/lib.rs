//! What `bellows stress` and `bellows bench` run. Nothing here holds a KVM handle.
//!
//! | Module | Job |
//! |---|---|
//! | [`program`] | What a vCPU does. The same source is the built-in guest and runs on host threads. |
//! | [`vcpus`] | Sets of vCPUs that run it: native, traced, on the host kernel alone, or in a guest |
//! | [`stress`] | Random races, with checks |
//! | [`bench`](mod@bench) | Measurements beside their baselines |
//! | [`linux`] | Both of those on Linux guests |
//!
//! This crate serves the `bellows` command and its criterion benchmarks, and promises no stable API.

pub mod bench;
pub mod linux;
pub mod program;
pub mod stress;
pub mod vcpus;

use bellows_confine::relay;
use serde::{Deserialize, Serialize};

/// Where a figure comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Host threads on the real memory manager.
    Native,
    /// A real guest on the emulated host. Counts are real, and times an emulator's.
    Emulated,
    /// The real code on instrumented atomics, for simulated vCPUs.
    Traced,
    /// A real guest on a real processor.
    HardwareKvm,
    /// Calculated from times on fewer cores.
    Model,
}

impl Kind {
    /// What the figures of a guest that runs here are.
    pub fn of_guests() -> Self {
        if relay::is_inside() { Self::Emulated } else { Self::HardwareKvm }
    }

    /// What those of host threads are.
    pub fn of_threads() -> Self {
        if relay::is_inside() { Self::Emulated } else { Self::Native }
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Emulated => "emulated",
            Self::Traced => "traced",
            Self::HardwareKvm => "hardware KVM",
            Self::Model => "model",
        })
    }
}

/// The processors that this process may use.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
