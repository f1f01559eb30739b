//! How interrupts reach the vCPUs: as messages, and as the lines of our own I/O APIC.

use std::sync::Arc;

use bellows_devices::io_apic::{LINES, Message, Router};
use kvm_bindings::*;
use kvm_ioctls::VmFd;

/// The low and the high word. A guest has bits 8 to 14 of a wide APIC id in the first, and KVM wants them in the second.
fn for_kvm(address: u64) -> (u32, u32) {
    const WIDE: u32 = 0xfe0;
    (address as u32 & !WIDE, (address >> 32) as u32 | (address as u32 & WIDE) << 3)
}

pub(super) fn send(machine: &VmFd, Message { address, data }: Message) {
    let (address_lo, address_hi) = for_kvm(address);
    // That fails only for an address at which no vCPU answers.
    let _ = machine.signal_msi(kvm_msi { address_lo, address_hi, data, ..Default::default() });
}

pub(super) struct Routes(pub(super) Arc<VmFd>);

impl Router for Routes {
    fn route(&self, lines: [Option<Message>; LINES]) {
        let entry = |(gsi, message): (u32, Option<Message>)| {
            let ((address_lo, address_hi), data) = message.map(|it| (for_kvm(it.address), it.data))?;
            let mut entry = kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_MSI, ..Default::default() };
            entry.u.msi = kvm_irq_routing_msi { address_lo, address_hi, data, ..Default::default() };
            Some(entry)
        };
        let table = KvmIrqRouting::from_entries(&Vec::from_iter((0..).zip(lines).filter_map(entry)));
        if let Err(error) = self.0.set_gsi_routing(&table.expect("so few entries fit")) {
            tracing::error!(
                "the guest's interrupts keep their earlier routes, since KVM refuses the new ones: {error}"
            );
        }
    }

    fn send(&self, message: Message) {
        send(&self.0, message);
    }
}
