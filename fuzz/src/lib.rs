//! What a hostile guest, a damaged file or a migration's source can do to the monitor (I9), as functions over bytes.
//!
//! Each target panics if one of its oracles fails, and otherwise returns the states that it has reached.
//! `targets/` runs them under libFuzzer, and `tests/seeded.rs` on seeded noise. None opens `/dev/kvm` or a
//! path that its input names.

mod arena;
mod guest;
mod input;
mod json;
mod kernel;
#[cfg(feature = "monitor")]
mod migration;
mod mmds;
#[cfg(feature = "monitor")]
mod monitor;
mod ports;
mod virtio;

use std::collections::BTreeSet;

pub use arena::arena;
pub use kernel::kernel;
#[cfg(feature = "monitor")]
pub use migration::migration;
pub use mmds::mmds;
#[cfg(feature = "monitor")]
pub use monitor::{api, config, state};
pub use ports::ports;
pub use virtio::{balloon, block, entropy, mem, mmio, net, pmem, vsock};

/// The names of the deep states that a run has reached.
pub type Reached = BTreeSet<&'static str>;
