//! Reaching KVM, and reading its own figures.

mod counts;
mod gate;

pub(crate) use counts::Counters;
pub use counts::KvmCounts;
pub(crate) use gate::{DEVICE, has_hardware_virtualization};
pub use gate::{GateError, Host};
