//! The clock, and the interrupt controllers and the timer where KVM has those.
//!
//! Linux stops trusting a TSC that drifts from the clock. So the clock is saved as it was when the first
//! vCPU's TSC was read, and counts again from when that was written.

use std::time::{Duration, Instant, UNIX_EPOCH};

use kvm_bindings::*;
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

use super::raw;
use crate::Error;
use crate::error::host_call;
use crate::vm::machine::Machine;
use crate::vm::pic;

#[derive(Serialize, Deserialize)]
pub(super) struct ChipsetState {
    #[serde(default, with = "raw::optional", skip_serializing_if = "Option::is_none")]
    first_pic: Option<kvm_irqchip>,
    #[serde(default, with = "raw::optional", skip_serializing_if = "Option::is_none")]
    second_pic: Option<kvm_irqchip>,
    #[serde(default, with = "raw::optional", skip_serializing_if = "Option::is_none")]
    io_apic: Option<kvm_irqchip>,
    #[serde(default, with = "raw::optional", skip_serializing_if = "Option::is_none")]
    pit: Option<kvm_pit_state2>,
    kvmclock_ns: u64,
    /// The host's time of day at that reading. KVM's own record of it exists only on some hosts.
    realtime_ns: u64,
}

fn realtime_ns() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

fn ns_since(then: Instant) -> u64 {
    then.elapsed().as_nanos() as u64
}

impl ChipsetState {
    pub(super) fn save(machine: &VmFd, has_kvms_chipset: bool, tsc_read: Instant) -> Result<Self, Error> {
        let clock = machine.get_clock().map_err(host_call("save the guest's clock"))?.clock;
        let (late, now) = (ns_since(tsc_read), realtime_ns());
        let controller = |chip_id| {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            let read = has_kvms_chipset.then(|| machine.get_irqchip(&mut chip).map(|()| chip));
            read.transpose().map_err(host_call("save an interrupt controller"))
        };
        Ok(Self {
            first_pic: controller(KVM_IRQCHIP_PIC_MASTER)?,
            second_pic: controller(KVM_IRQCHIP_PIC_SLAVE)?,
            io_apic: controller(KVM_IRQCHIP_IOAPIC)?,
            pit: has_kvms_chipset.then(|| machine.get_pit2()).transpose().map_err(host_call("save the timer"))?,
            kvmclock_ns: clock.saturating_sub(late),
            realtime_ns: now.saturating_sub(late),
        })
    }

    pub(super) fn clock(&self) -> Duration {
        Duration::from_nanos(self.kvmclock_ns)
    }

    pub(super) fn restore(&self, machine: &Machine, tsc_written: Instant, clock_realtime: bool) -> Result<(), Error> {
        let leap = if clock_realtime { realtime_ns().saturating_sub(self.realtime_ns) } else { ns_since(tsc_written) };
        let clock = kvm_clock_data { clock: self.kvmclock_ns.saturating_add(leap), ..Default::default() };
        machine.fd.set_clock(&clock).map_err(host_call("restore the guest's clock"))?;
        if !machine.has_kvms_chipset() {
            return Ok(());
        }
        let Self {
            first_pic: Some(first_pic),
            second_pic: Some(second_pic),
            io_apic: Some(io_apic),
            pit: Some(pit),
            ..
        } = self
        else {
            return Err(Error::Unrestorable("it lacks the state of an interrupt controller, or of the timer".into()));
        };
        for chip in [&pic::masked_unless_programmed(*first_pic), second_pic, io_apic] {
            machine.fd.set_irqchip(chip).map_err(host_call("restore an interrupt controller"))?;
        }
        machine.fd.set_pit2(pit).map_err(host_call("restore the timer"))
    }
}
