//! The host's end of the built-in guest.

use std::sync::Arc;

use anyhow::{Context, Result};
use guest_mm::AddressSpace;
use vm_memory::{Bytes, GuestAddress};

use super::Vcpu;
use crate::program::{Order, Reply, Station, WAITING};

/// The program in `guest/`: an ELF kernel at whose 64-bit entry every vCPU must start.
pub const BUILT_IN_GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// A vCPU that runs it.
pub struct Guest<F> {
    /// The VM's memory.
    pub space: Arc<AddressSpace>,
    /// The vCPU's own pages.
    pub station: Station,
    /// Runs the vCPU until it writes to [`SIGNAL_PORT`](crate::program::SIGNAL_PORT), and returns the byte.
    pub resume: F,
}

impl<F: FnMut() -> Result<u8>> Vcpu for Guest<F> {
    fn execute(&mut self, order: Order) -> Result<Reply> {
        let (memory, mailbox) = (self.space.host_memory(), GuestAddress(self.station.mailbox()));
        memory.write_obj(order.to_words(), mailbox)?;
        while (self.resume)()? == WAITING {
            std::thread::yield_now();
        }
        Order::reply_from_words(memory.read_obj(mailbox)?).context("the built-in guest's reply is damaged")
    }
}
