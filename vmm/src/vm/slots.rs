//! KVM's memory slots.

#![allow(unsafe_code)] // KVM trusts the host addresses that it is given.

use std::io;
use std::ops::Range;

use bellows_devices::virtio::pci::SLOTS;
use guest_mm::{AddressSpace, ByteSize, FileRegion, Gpa, PageRange, PageSet};
use kvm_bindings::{KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, KVM_MEM_LOG_DIRTY_PAGES};
use kvm_bindings::{KVM_MEM_READONLY, KVMIO, kvm_guest_debug, kvm_pre_fault_memory, kvm_userspace_memory_region};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::ioctl::ioctl_with_mut_ref;

use super::kick::Interruptible;
use crate::Error;
use crate::error::host_call;

vmm_sys_util::ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// The first slots are for files, of which no bus has room for more.
pub(super) const FOR_FILES: Range<u32> = 0..SLOTS as u32;

/// Maps `size` at `at`, which lie in one region. A size of zero deletes the slot.
fn set(
    vm: &VmFd,
    space: &AddressSpace,
    slot: u32,
    at: Gpa,
    size: ByteSize,
    flags: u32,
) -> Result<(), kvm_ioctls::Error> {
    let host = space.host_memory().get_host_address(at.into()).expect("the address lies in a region");
    give(vm, slot, (at, host), size, flags)
}

/// Has the `space` map a file, and gives that to the guest in a free `slot`.
pub(super) fn add_file(vm: &VmFd, space: &AddressSpace, slot: u32, file: &FileRegion) -> Result<(), Error> {
    let (at, flags) =
        ((file.range.start(), space.add_file(file)?), if file.is_writable { 0 } else { KVM_MEM_READONLY });
    let given = give(vm, slot, at, file.range.size(), flags).inspect_err(|_| _ = space.remove_file(file.range));
    given.map_err(host_call("give KVM a pmem image"))
}

/// Undoes that, which empties the whole EPT. The VM is at rest.
pub(super) fn remove_file(vm: &VmFd, space: &AddressSpace, slot: u32, range: PageRange) -> Result<(), Error> {
    give(vm, slot, (range.start(), std::ptr::null_mut()), ByteSize::ZERO, 0)
        .map_err(host_call("take a pmem image from KVM"))?;
    Ok(space.remove_file(range)?)
}

/// `host` lies in a mapping that lasts as long as the address space.
fn give(vm: &VmFd, slot: u32, (at, host): (Gpa, *mut u8), size: ByteSize, flags: u32) -> Result<(), kvm_ioctls::Error> {
    let slot = kvm_userspace_memory_region {
        slot,
        flags,
        guest_phys_addr: at.get(),
        memory_size: size.bytes(),
        userspace_addr: host as u64,
    };
    // SAFETY: the range is mapped, and no Rust reference covers it. Only a running vCPU makes KVM
    // write there, and each one's thread keeps the space alive.
    unsafe { vm.set_user_memory_region(slot) }
}

fn regions(space: &AddressSpace) -> impl Iterator<Item = (u32, PageRange)> {
    (FOR_FILES.end..).zip(space.host_memory().iter().map(|region| region.range()))
}

/// One slot for each region, plugged or not: deleting a slot would empty the whole EPT. A later call
/// changes only whether writes are logged.
pub(super) fn map_all(vm: &VmFd, space: &AddressSpace, logs_writes: bool) -> Result<(), kvm_ioctls::Error> {
    let flags = if logs_writes { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
    regions(space).try_for_each(|(slot, range)| set(vm, space, slot, range.start(), range.size(), flags))
}

/// Puts resident `pages` into the EPT, which spares the guest an exit for each. All vCPUs gain by it.
///
/// It is only a head start, so it ends at the first refusal, such as that of a host before Linux 6.11.
pub(super) fn pre_fault(vcpu: &VcpuFd, pages: &PageSet) {
    for run in pages.ranges() {
        let mut rest = kvm_pre_fault_memory { gpa: run.start().get(), size: run.size().bytes(), ..Default::default() };
        while rest.size > 0 {
            // SAFETY: KVM writes only to the request, whose size is part of the ioctl's number.
            let status = unsafe { ioctl_with_mut_ref(vcpu, KVM_PRE_FAULT_MEMORY(), &mut rest) };
            if status != 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                return;
            }
        }
    }
}

/// Visits the pages that KVM has seen written since the last call. The slots must log writes.
pub(super) fn take_dirty_log(
    vm: &VmFd,
    space: &AddressSpace,
    mut mark: impl FnMut(PageRange),
) -> Result<(), kvm_ioctls::Error> {
    for (slot, region) in regions(space) {
        for run in runs(&vm.get_dirty_log(slot, region.size().bytes() as usize)?) {
            let at = Gpa::new(region.start().get() + ByteSize::from_pages(run.start).bytes());
            mark(PageRange::new(at, ByteSize::from_pages(run.end - run.start)).expect("it lies in the region"));
        }
    }
    Ok(())
}

/// The runs of set bits.
fn runs(bitmap: &[u64]) -> Vec<Range<u64>> {
    let mut runs = Vec::<Range<u64>>::new();
    for (first, mut word) in (0..).step_by(64).zip(bitmap.iter().copied()) {
        while word != 0 {
            let start = word.trailing_zeros();
            let end = start + (word >> start).trailing_ones();
            word &= u64::MAX.unbounded_shl(end);
            let run = first + u64::from(start)..first + u64::from(end);
            match runs.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => runs.push(run),
            }
        }
    }
    runs
}

/// Finds the unplugged address behind a bare `EFAULT`. The VM must have been stopped for good.
///
/// KVM names only an address that has no slot. So this leaves slots under plugged memory alone,
/// and has the vCPU try its instruction once more.
pub(super) fn locate_fault(vm: &VmFd, space: &AddressSpace, vcpu: &mut Interruptible) -> Option<Gpa> {
    regions(space).try_for_each(|(slot, range)| set(vm, space, slot, range.start(), ByteSize::ZERO, 0)).ok()?;
    (FOR_FILES.end..)
        .zip(space.extents())
        .try_for_each(|(slot, (range, _))| set(vm, space, slot, range.start(), range.size(), 0))
        .ok()?;
    let control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP | KVM_GUESTDBG_BLOCKIRQ;
    vcpu.fd().set_guest_debug(&kvm_guest_debug { control, ..Default::default() }).ok()?;
    vcpu.acknowledge();
    match vcpu.run().ok()? {
        VcpuExit::MmioRead(address, _) | VcpuExit::MmioWrite(address, _) => Some(Gpa::new(address)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_run_of_dirty_pages_goes_on_across_words() {
        assert_eq!(super::runs(&[0b1101 | 1 << 63, u64::MAX, 1, 0, 2]), [0..1, 2..4, 63..129, 257..258]);
    }
}
