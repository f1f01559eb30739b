//! A vCPU's model-specific registers.

use std::io;

use bellows_arch::msrs::{Msr, to_restore};
use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

use crate::Error;
use crate::error::host_call;

/// KVM takes fewer than 256 in a call.
const BATCH: usize = 255;

fn batch(msrs: impl Iterator<Item = Msr>) -> Msrs {
    let entries = msrs.take(BATCH).map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() });
    Msrs::from_entries(&Vec::from_iter(entries)).expect("a batch fits")
}

/// Leaves out those that this vCPU does not have. KVM stops at each of them.
pub(super) fn save(vcpu: &VcpuFd, mut indexes: &[u32]) -> io::Result<Vec<Msr>> {
    let mut saved = Vec::with_capacity(indexes.len());
    while !indexes.is_empty() {
        let mut msrs = batch(indexes.iter().map(|&index| (index, 0)));
        let read = vcpu.get_msrs(&mut msrs)?;
        saved.extend(msrs.as_slice()[..read].iter().map(|msr| (msr.index, msr.data)));
        indexes = &indexes[msrs.as_slice().len().min(read + 1)..];
    }
    Ok(saved)
}

/// The APIC must have its state already, or the deadline is ignored.
pub(super) fn restore(vcpu: &VcpuFd, saved: &[Msr], is_first: bool) -> Result<(), Error> {
    let writes = to_restore(saved, is_first);
    let mut rest = writes.as_slice();
    while !rest.is_empty() {
        let written = vcpu.set_msrs(&batch(rest.iter().copied())).map_err(host_call("restore a vCPU's MSRs"))?;
        rest = &rest[written..];
        if written < BATCH
            && let Some(&(index, value)) = rest.split_off_first()
        {
            // A refusal is no loss if the register has that value anyway, or is absent and was unused.
            let present = save(vcpu, &[index]).map_err(host_call("read an MSR"))?;
            if present.first().map_or(0, |msr| msr.1) != value {
                let flaw = format!("it needs MSR {index:#x} to be {value:#x}, which this host refuses");
                return Err(Error::Unrestorable(flaw));
            }
        }
    }
    Ok(())
}
