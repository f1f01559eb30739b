//! What a VM needs from the host's own processor.

#![allow(unsafe_code)] // `arch_prctl` has no wrapper.

use std::arch::x86_64::__cpuid;

use bellows_arch::features;
use kvm_bindings::kvm_cpuid_entry2 as Leaf;

/// Lets this process's guests have AMX's tile data. It must come before KVM is asked what it supports, and before the
/// first vCPU exists. Where it fails, as on a host without AMX, KVM leaves that component out, and no AMX is offered.
pub(super) fn request_amx() {
    const ARCH_REQ_XCOMP_GUEST_PERM: libc::c_ulong = 0x1025;
    const TILE_DATA: libc::c_ulong = 18;
    // SAFETY: the call takes two numbers, and touches no memory of ours.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_GUEST_PERM, TILE_DATA) };
}

/// The name of its model, which KVM does not pass on.
pub(super) fn brand() -> String {
    let read = |function| {
        let found = __cpuid(function);
        Leaf { function, eax: found.eax, ebx: found.ebx, ecx: found.ecx, edx: found.edx, ..Leaf::default() }
    };
    features::brand(&[0x8000_0002, 0x8000_0003, 0x8000_0004].map(read))
}
