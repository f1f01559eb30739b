//! The numbers of KVM's ioctls that a filter names. `kvm-ioctls` keeps its own private.

use kvm_bindings::*;
use rustix::ioctl::opcode::{none, read, read_write, write};

const KVM: u8 = KVMIO as u8;

pub(super) const KVM_GET_DIRTY_LOG: u32 = write::<kvm_dirty_log>(KVM, 0x42);
pub(super) const KVM_SET_USER_MEMORY_REGION: u32 = write::<kvm_userspace_memory_region>(KVM, 0x46);
pub(super) const KVM_IRQ_LINE: u32 = write::<kvm_irq_level>(KVM, 0x61);
pub(super) const KVM_GET_IRQCHIP: u32 = read_write::<kvm_irqchip>(KVM, 0x62);
pub(super) const KVM_GET_CLOCK: u32 = read::<kvm_clock_data>(KVM, 0x7c);
pub(super) const KVM_RUN: u32 = none(KVM, 0x80);
pub(super) const KVM_GET_REGS: u32 = read::<kvm_regs>(KVM, 0x81);
pub(super) const KVM_GET_SREGS: u32 = read::<kvm_sregs>(KVM, 0x83);
pub(super) const KVM_GET_MSRS: u32 = read_write::<kvm_msrs>(KVM, 0x88);
pub(super) const KVM_GET_LAPIC: u32 = read::<kvm_lapic_state>(KVM, 0x8e);
pub(super) const KVM_GET_MP_STATE: u32 = read::<kvm_mp_state>(KVM, 0x98);
pub(super) const KVM_SET_GUEST_DEBUG: u32 = write::<kvm_guest_debug>(KVM, 0x9b);
pub(super) const KVM_GET_VCPU_EVENTS: u32 = read::<kvm_vcpu_events>(KVM, 0x9f);
pub(super) const KVM_GET_PIT2: u32 = read::<kvm_pit_state2>(KVM, 0x9f);
pub(super) const KVM_GET_DEBUGREGS: u32 = read::<kvm_debugregs>(KVM, 0xa1);
pub(super) const KVM_GET_TSC_KHZ: u32 = none(KVM, 0xa3);
pub(super) const KVM_GET_XSAVE: u32 = read::<kvm_xsave>(KVM, 0xa4);
pub(super) const KVM_GET_XCRS: u32 = read::<kvm_xcrs>(KVM, 0xa6);
pub(super) const KVM_KVMCLOCK_CTRL: u32 = none(KVM, 0xad);
pub(super) const KVM_GET_XSAVE2: u32 = read::<kvm_xsave>(KVM, 0xcf);
const _: () = assert!(KVM_GET_DIRTY_LOG == 0x4010ae42);
const _: () = assert!(KVM_SET_USER_MEMORY_REGION == 0x4020ae46);
const _: () = assert!(KVM_IRQ_LINE == 0x4008ae61);
const _: () = assert!(KVM_GET_IRQCHIP == 0xc208ae62);
const _: () = assert!(KVM_GET_CLOCK == 0x8030ae7c);
const _: () = assert!(KVM_RUN == 0xae80);
const _: () = assert!(KVM_GET_REGS == 0x8090ae81);
const _: () = assert!(KVM_GET_SREGS == 0x8138ae83);
const _: () = assert!(KVM_GET_MSRS == 0xc008ae88);
const _: () = assert!(KVM_GET_LAPIC == 0x8400ae8e);
const _: () = assert!(KVM_GET_MP_STATE == 0x8004ae98);
const _: () = assert!(KVM_SET_GUEST_DEBUG == 0x4048ae9b);
const _: () = assert!(KVM_GET_VCPU_EVENTS == 0x8040ae9f);
const _: () = assert!(KVM_GET_PIT2 == 0x8070ae9f);
const _: () = assert!(KVM_GET_DEBUGREGS == 0x8080aea1);
const _: () = assert!(KVM_GET_TSC_KHZ == 0xaea3);
const _: () = assert!(KVM_GET_XSAVE == 0x9000aea4);
const _: () = assert!(KVM_GET_XCRS == 0x8188aea6);
const _: () = assert!(KVM_KVMCLOCK_CTRL == 0xaead);
const _: () = assert!(KVM_GET_XSAVE2 == 0x9000aecf);
