//! A vCPU's thread.

use std::sync::Arc;
use std::time::Duration;

use bellows_devices::{Bus, Count, Counts};
use guest_mm::{AddressSpace, Gpa};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::control::Control;
use super::generation::Generation;
use super::kick::{Interruptible, Kicker};
use super::{Exit, slots};
use crate::Error;
use crate::error::host_call;

/// A thread of an API call may soon make room for KVM's, so a vCPU tries so often, with this pause.
const THREAD_TRIES: u32 = 100;
const THREAD_PAUSE: Duration = Duration::from_millis(10);

/// What all vCPUs share.
pub(super) struct SharedByVcpus {
    pub(super) generation: Arc<Generation>,
    pub(super) control: Arc<Control>,
    pub(super) machine: Arc<VmFd>,
    pub(super) space: Arc<AddressSpace>,
}

/// One vCPU's exits to a device, on cache lines of their own (I8).
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Exits {
    io_in: Count,
    io_out: Count,
    mmio_read: Count,
    mmio_write: Count,
}

impl Exits {
    fn note(&self, exit: &VcpuExit<'_>) {
        match exit {
            VcpuExit::IoIn(..) => self.io_in.add(1),
            VcpuExit::IoOut(..) => self.io_out.add(1),
            VcpuExit::MmioRead(..) => self.mmio_read.add(1),
            VcpuExit::MmioWrite(..) => self.mmio_write.add(1),
            _ => {}
        }
    }

    pub(super) fn counts(&self) -> Counts {
        let names = ["exit_io_in", "exit_io_out", "exit_mmio_read", "exit_mmio_write"];
        names.into_iter().zip([&self.io_in, &self.io_out, &self.mmio_read, &self.mmio_write].map(Count::get)).collect()
    }
}

/// A vCPU, before and after it is bound to a thread.
pub(crate) struct Vcpu<Fd = VcpuFd> {
    pub(super) number: u32,
    pub(super) fd: Fd,
    /// Its own, since it does some devices' work in its own arena.
    pub(super) ports: Bus,
    pub(super) mmio: Bus,
    pub(super) exits: Arc<Exits>,
    pub(super) shared: Arc<SharedByVcpus>,
}

pub(crate) struct Bound(Interruptible, Kicker);

/// Why a vCPU has left the guest for more than a device.
enum Pause {
    Kicked,
    Ended(Exit),
    /// It wrote this byte to the port that the caller watches.
    Signalled(u8),
}

impl Vcpu {
    pub(crate) fn bind(self) -> Vcpu<Bound> {
        let Self { number, fd, ports, mmio, exits, shared } = self;
        let (fd, kicker) = Interruptible::new(fd);
        Vcpu { number, fd: Bound(fd, kicker), ports, mmio, exits, shared }
    }
}

impl Vcpu<Bound> {
    pub(super) fn run(mut self) {
        if self.wait_while_paused() {
            self.run_until(None);
        }
    }

    /// Whether the VM runs. Once that was so, a stop kicks this thread.
    pub(crate) fn wait_while_paused(&self) -> bool {
        let control = &self.shared.control;
        let wait_while_paused = || control.wait_while_paused(self.number, self.fd.1, self.fd.0.fd());
        // A check that fails changes the order.
        wait_while_paused() && (control.check_precondition().is_ok() || wait_while_paused())
    }

    /// Runs the guest until it writes a byte to `port`, or until the VM ends.
    pub(crate) fn run_until(&mut self, port: Option<u16>) -> Option<u8> {
        loop {
            match self.enter(port) {
                Pause::Signalled(byte) => return Some(byte),
                Pause::Ended(exit) => self.shared.control.end(exit),
                Pause::Kicked => {}
            }
            if !self.wait_while_paused() {
                return None;
            }
        }
    }

    fn enter(&mut self, watched: Option<u16>) -> Pause {
        let (shared, number, vcpu) = (&*self.shared, self.number, &mut self.fd.0);
        let is_memory = |address| shared.space.host_memory().address_in_range(GuestAddress(address));
        let (kicker, mut refusals, mut has_retried) = (self.fd.1, 0, false);
        let error = loop {
            match vcpu.run().inspect(|exit| self.exits.note(exit)).inspect(|_| shared.generation.remind()) {
                Ok(VcpuExit::IoOut(port, &[byte])) if Some(port) == watched => return Pause::Signalled(byte),
                Ok(VcpuExit::IoIn(port, data)) => self.ports.read(port.into(), data),
                Ok(VcpuExit::IoOut(port, data)) => self.ports.write(port.into(), data),
                // KVM emulates an access that it cannot map, and then takes the page for a device.
                Ok(VcpuExit::MmioRead(address, _)) | Ok(VcpuExit::MmioWrite(address, _)) if is_memory(address) => {
                    break Error::Forbidden(Gpa::new(address));
                }
                Ok(VcpuExit::MmioRead(address, data)) => self.mmio.read(address, data),
                Ok(VcpuExit::MmioWrite(address, data)) => self.mmio.write(address, data),
                Ok(VcpuExit::Shutdown) => return Pause::Ended(Exit::Reboot),
                Ok(VcpuExit::MemoryFault { gpa, .. }) => break Error::Forbidden(Gpa::new(gpa)),
                Ok(exit) => {
                    let exit = format!("{exit:x?}");
                    let at = vcpu.fd().get_regs().map(|registers| format!(" at instruction {:#x}", registers.rip));
                    break Error::Vcpu(number, exit + &at.unwrap_or_default());
                }
                // Another vCPU has started this one, or KVM cannot make the thread that it adds to the process on the
                // first run. After a kick, only the second comes again.
                Err(error) if error.errno() == libc::EAGAIN => {
                    match refusals {
                        0 => kicker.kick(),
                        THREAD_TRIES => break host_call("start KVM's own thread")(error),
                        _ => std::thread::sleep(THREAD_PAUSE),
                    }
                    refusals += 1;
                }
                Err(error) if error.errno() == libc::EINTR => {
                    let Some(address) = vcpu.acknowledge() else { return Pause::Kicked };
                    let failed = || Error::Vcpu(number, format!("a memory error at host address {address:#x}"));
                    break shared.space.guest_address(address).map_or_else(failed, Error::Forbidden);
                }
                Err(error) if error.errno() == libc::EFAULT => {
                    let shortage = shared.space.check_hugetlb_pool();
                    // A look at the hugetlb pool may have had the last page for a moment.
                    if shortage.is_ok() && !std::mem::replace(&mut has_retried, true) {
                        continue;
                    }
                    let Some(on_exit) = shared.control.stop() else { return Pause::Kicked };
                    let address = slots::locate_fault(&shared.machine, &shared.space, vcpu);
                    if let (None, Err(shortage)) = (address, shortage) {
                        on_exit(Exit::Failed(shortage.into()));
                        return Pause::Kicked;
                    }
                    let address = address.or(shared.space.last_refused());
                    let unknown = || {
                        host_call(
                            "map memory that the guest touched, which may be unplugged, or past the end of a pmem image",
                        )(error)
                    };
                    on_exit(Exit::Failed(address.map_or_else(unknown, Error::Forbidden)));
                    return Pause::Kicked;
                }
                Err(error) => break host_call("run a vCPU")(error),
            }
        };
        Pause::Ended(Exit::Failed(error))
    }
}
