//! What there is to save of a VM's vCPUs on this host.

use bellows_arch::template::Template;
use bellows_arch::{features, msrs};
use kvm_ioctls::Kvm;

use super::{MachineState, xsave};
use crate::Error;
use crate::error::host_call;
use crate::vm::machine::{Leaves, Machine, unfit};

pub(in crate::vm) struct Processors {
    /// Each vCPU's, as they were given to KVM, which shows the guest's own doings in its copy.
    pub(in crate::vm) leaves: Vec<Leaves>,
    pub(super) msrs: Vec<u32>,
    pub(super) xsave: xsave::Area,
}

impl Processors {
    /// Those of a guest that boots.
    pub(in crate::vm) fn new(kvm: &Kvm, machine: &Machine, template: &Template) -> Result<Self, Error> {
        let processors = Self::with(machine.leaves(template)?, kvm, machine)?;
        template.check_msrs(&processors.msrs).map(|()| processors).map_err(unfit)
    }

    /// Shows the guest the processors that it knows, if this host can stand in for them. They may have features that a
    /// new guest is not offered, and its template need not fit this host.
    pub(in crate::vm) fn saved(kvm: &Kvm, machine: &Machine, state: &MachineState) -> Result<Self, Error> {
        for (possible, saved) in machine.possible_leaves().iter().zip(&state.vcpus) {
            features::check(&saved.cpuid, possible).map_err(|mismatch| Error::Unrestorable(mismatch.to_string()))?;
        }
        Self::with(state.vcpus.iter().map(|saved| saved.cpuid.clone()).collect(), kvm, machine)
    }

    fn with(leaves: Vec<Leaves>, kvm: &Kvm, machine: &Machine) -> Result<Self, Error> {
        let msrs = msrs::to_save(kvm.get_msr_index_list().map_err(host_call("list KVM's MSRs"))?.as_slice());
        Ok(Self { leaves, msrs, xsave: xsave::Area::of(machine) })
    }
}
