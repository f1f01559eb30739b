//! The virtio-pci transport, and the one bus that its functions lie on.
//!
//! A function has one BAR, which the guest may move, and interrupts by MSI-X alone. It has no window onto that BAR in its
//! configuration space, which only firmware uses.

mod bus;
mod function;
mod header;
mod msix;
mod slots;

use std::fmt::Debug;

use vmm_sys_util::eventfd::EventFd;

use crate::bus::{read_part, with_part};
pub use bus::PciBus;
pub use function::Function;
pub use slots::Slots;

/// The places on the bus. The first is the host bridge's.
pub const SLOTS: usize = 32;

/// What a function needs of the machine around it. A guest can make any call fail, and only loses by that.
pub trait Chipset: Debug + Send + Sync {
    /// Interrupts the guest as a write of `data` to `address` would.
    fn send_message(&self, address: u64, data: u32);
    /// Has the guest's writes to `address` ring `doorbell`, and not reach the bus.
    fn connect(&self, doorbell: &EventFd, address: u64);
    /// Undoes that.
    fn disconnect(&self, doorbell: &EventFd, address: u64);
}
