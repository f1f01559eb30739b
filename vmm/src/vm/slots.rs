//! KVM's memory slots.

#![allow(unsafe_code)] // KVM trusts the host addresses that it is given.

use guest_mm::{AddressSpace, ByteSize, Gpa, PageRange};
use kvm_bindings::{KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP};
use kvm_bindings::{kvm_guest_debug, kvm_userspace_memory_region};
use kvm_ioctls::{VcpuExit, VmFd};
use vm_memory::GuestMemoryBackend;

use super::kick::Interruptible;

/// Maps `size` at `at`, which lie in one region. A size of zero deletes the slot.
fn set(vm: &VmFd, space: &AddressSpace, slot: u32, at: Gpa, size: ByteSize) -> Result<(), kvm_ioctls::Error> {
    let host = space.host_memory().get_host_address(at.into()).expect("the address lies in a region");
    let slot = kvm_userspace_memory_region {
        slot,
        flags: 0,
        guest_phys_addr: at.get(),
        memory_size: size.bytes(),
        userspace_addr: host as u64,
    };
    // SAFETY: the range is mapped, and no Rust reference covers it. Only a running vCPU makes KVM
    // write there, and each one's thread keeps the space alive.
    unsafe { vm.set_user_memory_region(slot) }
}

fn regions(space: &AddressSpace) -> impl Iterator<Item = (u32, PageRange)> {
    (0..).zip(space.host_memory().iter().map(|region| region.range()))
}

/// One slot for each region, plugged or not: deleting a slot would empty the whole EPT.
pub(super) fn map_all(vm: &VmFd, space: &AddressSpace) -> Result<(), kvm_ioctls::Error> {
    regions(space).try_for_each(|(slot, range)| set(vm, space, slot, range.start(), range.size()))
}

/// Finds the unplugged address behind a bare `EFAULT`. The VM must have been stopped for good.
///
/// KVM names only an address that has no slot. So this leaves slots under plugged memory alone,
/// and has the vCPU try its instruction once more.
pub(super) fn locate_fault(vm: &VmFd, space: &AddressSpace, vcpu: &mut Interruptible) -> Option<Gpa> {
    regions(space).try_for_each(|(slot, range)| set(vm, space, slot, range.start(), ByteSize::ZERO)).ok()?;
    (0..)
        .zip(space.extents())
        .try_for_each(|(slot, (range, _))| set(vm, space, slot, range.start(), range.size()))
        .ok()?;
    let control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | KVM_GUESTDBG_BLOCKIRQ;
    vcpu.fd().set_guest_debug(&kvm_guest_debug { control, ..Default::default() }).ok()?;
    vcpu.acknowledge();
    match vcpu.run().ok()? {
        VcpuExit::MmioRead(address, _) | VcpuExit::MmioWrite(address, _) => Some(Gpa::new(address)),
        _ => None,
    }
}
