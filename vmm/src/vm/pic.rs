//! Keeps the legacy interrupt controller quiet until the guest has programmed it.
//!
//! KVM's starts with every line open and on vector 0, and wired to the first vCPU. Any interrupt would reach the guest
//! as one of the processor's exceptions: line 3 as a breakpoint. Linux with ACPI never programs it, and cuts that wire
//! only some way into its boot, or with `noapic` never. Programming it sets the mask anew.

use kvm_bindings::{KVM_IRQCHIP_PIC_MASTER, kvm_irqchip, kvm_pic_state};
use kvm_ioctls::VmFd;
use zerocopy::IntoBytes;

/// The vectors below this are exceptions.
const FIRST_INTERRUPT: u8 = 32;

/// For the first controller, through which the second's interrupts pass.
pub(super) fn masked_unless_programmed(mut chip: kvm_irqchip) -> kvm_irqchip {
    let state = &mut chip.as_mut_bytes()[std::mem::offset_of!(kvm_irqchip, chip)..];
    if state[std::mem::offset_of!(kvm_pic_state, irq_base)] < FIRST_INTERRUPT {
        state[std::mem::offset_of!(kvm_pic_state, imr)] = u8::MAX;
    }
    chip
}

pub(super) fn mask_at_reset(machine: &VmFd) -> Result<(), kvm_ioctls::Error> {
    let mut chip = kvm_irqchip { chip_id: KVM_IRQCHIP_PIC_MASTER, ..Default::default() };
    machine.get_irqchip(&mut chip)?;
    machine.set_irqchip(&masked_unless_programmed(chip))
}

#[cfg(test)]
mod tests {
    use kvm_bindings::kvm_irqchip__bindgen_ty_1 as Chip;

    use super::*;

    #[test]
    fn i13_only_a_controller_that_would_raise_exceptions_is_masked() {
        let chip = |irq_base, imr| {
            let mut chip = kvm_irqchip { chip: Chip { dummy: [0; 512] }, ..Default::default() };
            chip.chip.pic = kvm_pic_state { irq_base, imr, irr: 1 << 3, ..Default::default() };
            chip
        };
        assert_eq!(masked_unless_programmed(chip(0, 0)).as_bytes(), chip(0, 0xff).as_bytes());
        assert_eq!(masked_unless_programmed(chip(0x30, 0xe0)).as_bytes(), chip(0x30, 0xe0).as_bytes());
    }
}
