//! A vCPU's thread.

use std::sync::Arc;

use bellows_devices::Bus;
use guest_mm::{AddressSpace, Gpa};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::control::Control;
use super::kick::Interruptible;
use super::{Exit, slots};
use crate::Error;
use crate::error::host_call;

/// What all vCPUs share.
pub(super) struct Board {
    pub(super) ports: Bus,
    pub(super) mmio: Bus,
    pub(super) control: Arc<Control>,
    pub(super) machine: Arc<VmFd>,
    pub(super) space: Arc<AddressSpace>,
}

impl Board {
    pub(super) fn run(&self, number: u32, fd: VcpuFd) {
        let (mut vcpu, kicker) = Interruptible::new(fd);
        // The guest's watchdog is told of a pause. That fails while it has no clock to be told by.
        while self.control.obey(number, kicker, || _ = vcpu.fd().kvmclock_ctrl()) {
            if let Some(exit) = self.run_until_kicked(number, &mut vcpu) {
                self.control.end(exit);
            }
        }
    }

    fn is_memory(&self, address: u64) -> bool {
        self.space.host_memory().address_in_range(GuestAddress(address))
    }

    fn run_until_kicked(&self, number: u32, vcpu: &mut Interruptible) -> Option<Exit> {
        let error = loop {
            match vcpu.run() {
                Ok(VcpuExit::IoIn(port, data)) => self.ports.read(port.into(), data),
                Ok(VcpuExit::IoOut(port, data)) => self.ports.write(port.into(), data),
                // KVM emulates an access that it cannot map, and then takes the page for a device.
                Ok(VcpuExit::MmioRead(address, _)) | Ok(VcpuExit::MmioWrite(address, _)) if self.is_memory(address) => {
                    break Error::Forbidden(Gpa::new(address));
                }
                Ok(VcpuExit::MmioRead(address, data)) => self.mmio.read(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => self.mmio.write(address, data),
                Ok(VcpuExit::Shutdown) => return Some(Exit::Reboot),
                Ok(VcpuExit::MemoryFault { gpa, .. }) => break Error::Forbidden(Gpa::new(gpa)),
                Ok(exit) => {
                    let exit = format!("{exit:x?}");
                    let at = vcpu.fd().get_regs().map(|registers| format!(" at instruction {:#x}", registers.rip));
                    break Error::Vcpu(number, exit + &at.unwrap_or_default());
                }
                // The vCPU has been started by another.
                Err(error) if error.errno() == libc::EAGAIN => {}
                Err(error) if error.errno() == libc::EINTR => {
                    let address = vcpu.acknowledge()?;
                    let failed = || Error::Vcpu(number, format!("a memory error at host address {address:#x}"));
                    break self.space.guest_address(address).map_or_else(failed, Error::Forbidden);
                }
                Err(error) if error.errno() == libc::EFAULT => {
                    let on_exit = self.control.stop()?;
                    let address = slots::locate_fault(&self.machine, &self.space, vcpu).or(self.space.last_refused());
                    let unknown = || host_call("map memory that the guest touched, which may be unplugged")(error);
                    on_exit(Exit::Failed(address.map_or_else(unknown, Error::Forbidden)));
                    return None;
                }
                Err(error) => break host_call("run a vCPU")(error),
            }
        };
        Some(Exit::Failed(error))
    }
}
