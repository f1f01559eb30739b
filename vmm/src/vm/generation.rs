//! The VM generation ID, by which a guest learns that it may be one of several copies.

use std::io;

use bellows_arch::layout::{GENERATION_ID, GENERATION_IRQ};
use guest_mm::{AddressSpace, ArenaId};
use kvm_ioctls::VmFd;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::Bytes;

/// Writes a random one.
pub(super) fn renew(space: &AddressSpace) -> io::Result<()> {
    let mut id = [0; 16];
    // So few bytes are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut id, GetRandomFlags::empty()))?;
    space.arena(ArenaId(0)).access().write_slice(&id, GENERATION_ID).map_err(io::Error::other)
}

/// The interrupt is pending when this returns, so the guest gets it as soon as it runs.
pub(super) fn announce(machine: &VmFd) -> io::Result<()> {
    Ok([true, false].into_iter().try_for_each(|level| machine.set_irq_line(GENERATION_IRQ.get(), level))?)
}
