//! One vCPU.

use std::time::Instant;

use bellows_arch::features;
use bellows_arch::msrs::{Msr, in_step_with};
use kvm_bindings::*;
use kvm_ioctls::{Cap, VcpuFd};
use serde::{Deserialize, Serialize};

use super::{Processors, msrs, raw};
use crate::Error;
use crate::error::host_call;
use crate::vm::machine::{Leaves, Machine};

/// KVM takes two rates for the same if they differ by no more than one part in so many.
const TSC_TOLERANCE: u32 = 4000;

#[derive(Serialize, Deserialize)]
pub(super) struct VcpuState {
    #[serde(with = "raw::list")]
    pub(super) cpuid: Leaves,
    pub(super) tsc_khz: u32,
    mp_state: u32,
    #[serde(with = "raw")]
    events: kvm_vcpu_events,
    #[serde(with = "raw")]
    regs: kvm_regs,
    #[serde(with = "raw")]
    sregs: kvm_sregs,
    #[serde(with = "raw")]
    debug_regs: kvm_debugregs,
    #[serde(with = "raw")]
    xcrs: kvm_xcrs,
    #[serde(with = "hex")]
    xsave: Vec<u8>,
    #[serde(with = "raw")]
    lapic: kvm_lapic_state,
    msrs: Vec<Msr>,
}

impl VcpuState {
    /// No vCPU may be running. Also returns when the TSC was read.
    pub(super) fn save(number: u32, fd: &VcpuFd, processors: &Processors) -> Result<(Self, Instant), Error> {
        // These two come first. One has KVM act on a pending INIT or start-up, and the other has it put a
        // pending exception's address or cause into CR2 or DR6.
        let mp_state = fd.get_mp_state().map_err(host_call("save a vCPU's run state"))?.mp_state;
        let events = fd.get_vcpu_events().map_err(host_call("save a vCPU's events"))?;
        // Before the MSRs: a deadline that passes in between then reads as zero, which a restore makes up for.
        let lapic = fd.get_lapic().map_err(host_call("save a vCPU's APIC"))?;
        let tsc_read = Instant::now();
        let msrs = msrs::save(fd, &processors.msrs).map_err(host_call("save a vCPU's MSRs"))?;
        let state = Self {
            cpuid: processors.leaves[number as usize].clone(),
            tsc_khz: fd.get_tsc_khz().map_err(host_call("read a vCPU's TSC rate"))?,
            mp_state,
            events,
            regs: fd.get_regs().map_err(host_call("save a vCPU's registers"))?,
            sregs: fd.get_sregs().map_err(host_call("save a vCPU's special registers"))?,
            debug_regs: fd.get_debug_regs().map_err(host_call("save a vCPU's debug registers"))?,
            xcrs: fd.get_xcrs().map_err(host_call("save a vCPU's XCRs"))?,
            xsave: processors.xsave.save(fd).map_err(host_call("save a vCPU's XSAVE area"))?,
            lapic,
            msrs,
        };
        Ok((state, tsc_read))
    }

    /// A vCPU of the saved kind and speed.
    pub(super) fn create(&self, number: u32, machine: &Machine) -> Result<VcpuFd, Error> {
        let fd = machine.bare_vcpu(number, &self.cpuid).map_err(host_call("create a vCPU with the saved CPUID"))?;
        let (saved, here) = (self.tsc_khz, fd.get_tsc_khz().map_err(host_call("read a vCPU's TSC rate"))?);
        // Without scaling KVM would accept a higher rate, and make up for it in leaps.
        let is_possible = saved.abs_diff(here) <= here / TSC_TOLERANCE || machine.fd.check_extension(Cap::TscControl);
        if saved == here || is_possible && fd.set_tsc_khz(saved).is_ok() {
            return Ok(fd);
        }
        let flaw = format!("it needs a TSC of {saved} kHz, and this host cannot scale its {here} kHz to that");
        Err(Error::Unrestorable(flaw))
    }

    /// An AMD processor keeps the task register's type as available, and KVM reports it as busy. Given back
    /// so, it makes QEMU's processor refuse every port that a program has been granted.
    fn special_registers(&self) -> kvm_sregs {
        const BUSY: u8 = 2;
        let mut special = self.sregs;
        if features::vendor(&self.cpuid) == "AuthenticAMD" {
            special.tr.type_ &= !BUSY;
        }
        special
    }

    /// Returns when the TSC was written.
    pub(super) fn restore(
        &self,
        number: u32,
        fd: &VcpuFd,
        first: &Self,
        processors: &Processors,
    ) -> Result<Instant, Error> {
        fd.set_regs(&self.regs).map_err(host_call("restore a vCPU's registers"))?;
        // They hold the APIC's mode, which decides how its state is read.
        fd.set_sregs(&self.special_registers()).map_err(host_call("restore a vCPU's special registers"))?;
        fd.set_debug_regs(&self.debug_regs).map_err(host_call("restore a vCPU's debug registers"))?;
        fd.set_xcrs(&self.xcrs).map_err(host_call("restore a vCPU's XCRs"))?;
        processors.xsave.restore(fd, &self.xsave).map_err(host_call("restore a vCPU's XSAVE area"))?;
        fd.set_mp_state(kvm_mp_state { mp_state: self.mp_state }).map_err(host_call("restore a vCPU's run state"))?;
        fd.set_lapic(&self.lapic).map_err(host_call("restore a vCPU's APIC"))?;
        let tsc_written = Instant::now();
        msrs::restore(fd, &in_step_with(&first.msrs, &self.msrs), number == 0)?;
        // Last, since setting registers drops a pending exception.
        fd.set_vcpu_events(&self.events).map_err(host_call("restore a vCPU's events"))?;
        // The guest's watchdog is told of the gap. That fails while it has no clock to be told by.
        let _ = fd.kvmclock_ctrl();
        Ok(tsc_written)
    }
}
