//! The port through which a guest switches itself off.

use std::sync::Arc;

use bellows_arch::layout::POWER_OFF_COMMAND;
use bellows_devices::Registers;

use super::Exit;
use super::control::Control;

/// ACPI's sleep register, which reads as zero.
pub(super) struct Switch(pub(super) Arc<Control>);

impl Registers for Switch {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, data: &[u8]) {
        if data == [POWER_OFF_COMMAND] {
            self.0.end(Exit::PowerOff);
        }
    }
}
