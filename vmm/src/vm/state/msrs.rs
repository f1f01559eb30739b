//! A vCPU's model-specific registers.

use std::io;
use std::ops::RangeInclusive;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::Error;
use crate::error::host_call;

/// An index and a value.
pub(super) type Msr = (u32, u64);

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
const ASYNC_FAULTS_ENABLE: u32 = 0x4b56_4d02;
/// The memory type ranges, which KVM has but does not list.
const MTRRS: [RangeInclusive<u32>; 5] = [0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];
/// Those of VMX, Hyper-V and SVM. No guest is offered these, and their values would tie a snapshot to its host.
const UNOFFERED: [RangeInclusive<u32>; 4] =
    [0x480..=0x493, 0x4000_0000..=0x4000_01ff, 0xc000_0104..=0xc000_0104, 0xc001_0114..=0xc001_0117];
/// KVM takes fewer than 256 in a call.
const BATCH: usize = 255;

pub(super) fn worth_saving(kvm: &Kvm) -> io::Result<Vec<u32>> {
    let mut indexes = kvm.get_msr_index_list()?.as_slice().to_vec();
    indexes.retain(|index| !UNOFFERED.iter().any(|range| range.contains(index)));
    indexes.extend(MTRRS.into_iter().flatten());
    indexes.sort_unstable();
    indexes.dedup();
    Ok(indexes)
}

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

/// The writes that restore `saved`, in their order.
fn writes(saved: &[Msr]) -> Vec<Msr> {
    let mut writes = saved.to_vec();
    // A deadline is measured against the TSC. Enabling asynchronous faults wakes every task that waited
    // for one, by an interrupt whose vector is in another MSR.
    writes.sort_by_key(|&(index, _)| matches!(index, TSC_DEADLINE | ASYNC_FAULTS_ENABLE));
    // A deadline that passes during a save reads as zero, and its interrupt may have missed the saved
    // APIC. The guest would wait for ever, whereas one tick too many does no harm.
    let now = saved.iter().find(|msr| msr.0 == TSC).map_or(0, |msr| msr.1);
    writes.iter_mut().filter(|msr| **msr == (TSC_DEADLINE, 0)).for_each(|msr| msr.1 = now);
    writes
}

/// The APIC must have its state already, or the deadline is ignored.
pub(super) fn restore(vcpu: &VcpuFd, saved: &[Msr]) -> Result<(), Error> {
    let writes = writes(saved);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_and_asynchronous_faults_follow_what_they_depend_on() {
        const VECTOR: u32 = 0x4b56_4d06;
        let saved = |deadline| [(TSC_DEADLINE, deadline), (ASYNC_FAULTS_ENABLE, 9), (TSC, 77), (VECTOR, 0xf3)];
        let written = |deadline| [(TSC, 77), (VECTOR, 0xf3), (TSC_DEADLINE, deadline), (ASYNC_FAULTS_ENABLE, 9)];
        assert_eq!(writes(&saved(99)), written(99));
        assert_eq!(writes(&saved(0)), written(77));
    }
}
