//! The ports through which a guest ends itself.

use std::sync::Arc;

use bellows_devices::Registers;

use super::Exit;
use super::control::Control;

/// A port that reads as zero, and ends the VM when `command` is written to it.
pub(super) struct Switch {
    pub(super) command: u8,
    pub(super) exit: fn() -> Exit,
    pub(super) control: Arc<Control>,
}

impl Registers for Switch {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, data: &[u8]) {
        if data == [self.command] {
            self.control.end((self.exit)());
        }
    }
}
