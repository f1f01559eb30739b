//! Sets of vCPUs that run the [`program`].

mod builtin;
pub(crate) mod handler;
pub(crate) mod kernel;
pub(crate) mod mapped;
pub(crate) mod native;
mod setup;
pub(crate) mod traced;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use guest_mm::{AddressSpace, ByteSize};

pub use builtin::{BUILT_IN_GUEST, Guest};
pub use setup::{Setup, Variant};

use crate::program::{self, Cpu, Order, OrderError, PAGE, PART, Reply, Span};

/// A vCPU that is bound to the current thread.
pub trait Vcpu {
    /// Carries an order out. An error means that the VM has ended.
    fn execute(&mut self, order: Order) -> Result<Reply>;
}

impl<C: Cpu> Vcpu for C {
    fn execute(&mut self, order: Order) -> Result<Reply> {
        Ok(program::execute(self, order))
    }
}

/// A vCPU that waits for a thread.
pub type UnboundVcpu = Box<dyn FnOnce() -> Box<dyn Vcpu> + Send>;

/// The vCPUs of one machine, whose pool has [`pool_size`].
pub struct VcpuSet {
    /// In the order of their numbers.
    pub unbound: Vec<UnboundVcpu>,
    /// Their memory, unless that is the host kernel's business alone.
    pub space: Option<Arc<AddressSpace>>,
    /// Reads KVM's counts of shootdowns and of EPT faults, for a guest.
    pub kvm_counts: Option<Box<dyn Fn() -> [u64; 2] + Send + Sync>>,
}

/// The size of pool that gives each of so many arenas a part of [`PART`].
pub fn pool_size(arenas: usize) -> ByteSize {
    ByteSize::new(2 * PART * arenas as u64)
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.start, self.start + self.pages * PAGE)
    }
}

impl fmt::Display for OrderError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(call, span, status) => write!(f, "{call:?} of {span} was refused with status {}", status.0),
            Self::Changed { address, expected, found } => {
                write!(f, "the word at {address:#x} is {found:#x}, and should be {expected:#x}")
            }
            Self::Abandoned => f.write_str("another vCPU has failed"),
        }
    }
}

impl std::error::Error for OrderError {}
