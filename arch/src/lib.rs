//! The x86_64 machine that a Bellows guest sees. Everything here computes bytes and register
//! values; nothing holds a KVM handle.

mod acpi;
mod boot;
pub mod cpuid;
pub mod features;
mod flags;
mod kernel;
pub mod layout;
mod mptable;
pub mod msrs;
mod offer;
pub mod registers;
pub mod template;
mod topology;
pub mod vmclock;

pub use acpi::Machine;
pub use boot::{BootError, BootPlan, COMMAND_LINE_LIMIT};
pub use kernel::{Kernel, KernelError};
pub use registers::Entry;
pub use topology::{Topology, TopologyError, VcpuId};
