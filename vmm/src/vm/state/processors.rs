//! What there is to save of a VM's vCPUs on this host.

use bellows_arch::features;
use kvm_ioctls::Kvm;

use super::{MachineState, msrs, xsave};
use crate::Error;
use crate::error::host_call;
use crate::vm::machine::{Leaves, Machine};

pub(in crate::vm) struct Processors {
    /// Each vCPU's, as they were given to KVM, which shows the guest's own doings in its copy.
    pub(in crate::vm) leaves: Vec<Leaves>,
    pub(super) msrs: Vec<u32>,
    pub(super) xsave: xsave::Area,
}

impl Processors {
    pub(in crate::vm) fn new(kvm: &Kvm, machine: &Machine) -> Result<Self, Error> {
        let msrs = msrs::worth_saving(kvm).map_err(host_call("list KVM's MSRs"))?;
        Ok(Self { leaves: machine.leaves(), msrs, xsave: xsave::Area::of(machine) })
    }

    /// Shows the guest the processors that it knows, if this host can stand in for them.
    pub(in crate::vm) fn adopt(&mut self, state: &MachineState) -> Result<(), Error> {
        for (leaves, saved) in self.leaves.iter_mut().zip(&state.vcpus) {
            features::check(&saved.cpuid, leaves).map_err(|mismatch| Error::Unrestorable(mismatch.to_string()))?;
            leaves.clone_from(&saved.cpuid);
        }
        Ok(())
    }
}
