//! What there is to save of a VM's vCPUs on this host.

use bellows_arch::{features, msrs};
use kvm_ioctls::Kvm;

use super::{MachineState, xsave};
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
        let msrs = msrs::to_save(kvm.get_msr_index_list().map_err(host_call("list KVM's MSRs"))?.as_slice());
        Ok(Self { leaves: machine.leaves(), msrs, xsave: xsave::Area::of(machine) })
    }

    /// Shows the guest the processors that it knows, if this host can stand in for them. They may have features that a
    /// new guest is not offered.
    pub(in crate::vm) fn adopt(&mut self, state: &MachineState, machine: &Machine) -> Result<(), Error> {
        for (possible, saved) in machine.possible_leaves().iter().zip(&state.vcpus) {
            features::check(&saved.cpuid, possible).map_err(|mismatch| Error::Unrestorable(mismatch.to_string()))?;
        }
        self.leaves = state.vcpus.iter().map(|saved| saved.cpuid.clone()).collect();
        Ok(())
    }
}
