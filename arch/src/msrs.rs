//! Which model-specific registers a snapshot holds, and how they are written back.

use std::ops::RangeInclusive;

/// An index and a value.
pub type Msr = (u32, u64);

const TSC: u32 = 0x10;
const TSC_ADJUST: u32 = 0x3b;
const TSC_DEADLINE: u32 = 0x6e0;
const ASYNC_FAULTS_ENABLE: u32 = 0x4b56_4d02;
/// The memory type ranges, which KVM has but does not list.
const MTRRS: [RangeInclusive<u32>; 5] = [0x200..=0x20f, 0x250..=0x250, 0x258..=0x259, 0x268..=0x26f, 0x2ff..=0x2ff];
/// No guest has ever been offered these, and their values would tie a snapshot to its host.
const UNOFFERED: [RangeInclusive<u32>; 6] = [
    0x345..=0x345,             // PERF_CAPABILITIES, which KVM fills with those of the host's model
    0x480..=0x493,             // VMX
    0x4000_0000..=0x4000_01ff, // Hyper-V
    0xc000_0104..=0xc000_0104, // SVM's TSC ratio
    0xc000_0300..=0xc000_0303, // AMD's global control of counters
    0xc001_0114..=0xc001_0117, // SVM
];

fn is_offered(index: u32) -> bool {
    !UNOFFERED.iter().any(|range| range.contains(&index))
}

/// The registers to save, of a KVM that has `listed` these. One that is unknown here is saved, which can lose nothing.
pub fn to_save(listed: &[u32]) -> Vec<u32> {
    let mut indexes = Vec::from_iter(listed.iter().copied().filter(|&index| is_offered(index)));
    indexes.extend(MTRRS.into_iter().flatten());
    indexes.sort_unstable();
    indexes.dedup();
    indexes
}

/// `saved` with the TSC of the `first` vCPU, unless the guest has set the two apart. A save reads each in its own time, and KVM keeps
/// only those in step that come within a second of each other.
pub fn in_step_with(first: &[Msr], saved: &[Msr]) -> Vec<Msr> {
    let find = |msrs: &[Msr], index| msrs.iter().copied().find(|msr| msr.0 == index);
    let tsc = find(first, TSC).filter(|_| find(first, TSC_ADJUST) == find(saved, TSC_ADJUST));
    saved.iter().map(|&msr| tsc.filter(|_| msr.0 == TSC).unwrap_or(msr)).collect()
}

/// The writes that restore `saved`, in their order. `is_first` says that no other vCPU has had its own yet.
pub fn to_restore(saved: &[Msr], is_first: bool) -> Vec<Msr> {
    /// Hours of ticks at any rate.
    const FAR: u64 = 1 << 48;
    let mut writes = Vec::from_iter(saved.iter().copied().filter(|msr| is_offered(msr.0)));
    // A deadline is measured against the TSC. Enabling asynchronous faults wakes every task that waited
    // for one, by an interrupt whose vector is in another MSR.
    writes.sort_by_key(|&(index, _)| matches!(index, TSC_DEADLINE | ASYNC_FAULTS_ENABLE));
    let Some(at) = writes.iter().position(|msr| msr.0 == TSC) else { return writes };
    let now = writes[at].1;
    // A deadline that passes during a save reads as zero, and its interrupt may have missed the saved
    // APIC. The guest would wait for ever, whereas one tick too many does no harm.
    writes.iter_mut().filter(|msr| **msr == (TSC_DEADLINE, 0)).for_each(|msr| msr.1 = now);
    // KVM takes a TSC within a second of the last one for a request to keep in step with that, which is right for the
    // other vCPUs. Before Linux 6.7 the zero of a new vCPU counts as the last one, so a young guest's TSC would start
    // again. A distant value in between prevents that, also on hosts that lack `KVM_VCPU_TSC_OFFSET`.
    if is_first {
        writes.insert(at, (TSC, now.wrapping_add(FAR)));
    }
    writes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_and_asynchronous_faults_follow_what_they_depend_on() {
        const VECTOR: u32 = 0x4b56_4d06;
        let saved = |deadline| [(TSC_DEADLINE, deadline), (ASYNC_FAULTS_ENABLE, 9), (TSC, 77), (VECTOR, 0xf3)];
        let written = |deadline| [(TSC, 77), (VECTOR, 0xf3), (TSC_DEADLINE, deadline), (ASYNC_FAULTS_ENABLE, 9)];
        assert_eq!(to_restore(&saved(99), false), written(99));
        assert_eq!(to_restore(&saved(0), false), written(77));
    }

    #[test]
    fn vcpus_that_were_in_step_get_one_tsc() {
        let first = [(TSC, 5), (TSC_ADJUST, 0)];
        assert_eq!(in_step_with(&first, &[(TSC, 9), (TSC_ADJUST, 0)]), first);
        assert_eq!(in_step_with(&first, &[(TSC, 9), (TSC_ADJUST, 4)]), [(TSC, 9), (TSC_ADJUST, 4)]);
    }

    #[test]
    fn what_describes_the_hosts_counters_is_neither_saved_nor_restored() {
        const PERF_CAPABILITIES: u32 = 0x345;
        const XFD: u32 = 0x1c4;
        const UNKNOWN: u32 = 0x1234;
        let saved = to_save(&[PERF_CAPABILITIES, XFD, 0x480, 0xc000_0301, UNKNOWN]);
        assert_eq!(Vec::from_iter(saved.into_iter().filter(|index| !(0x200..0x300).contains(index))), [XFD, UNKNOWN]);
        assert_eq!(to_restore(&[(PERF_CAPABILITIES, 0x24c5), (XFD, 1 << 18)], true), [(XFD, 1 << 18)]);
    }

    /// The TSC of each vCPU after its writes, by the rule of `kvm_synchronize_tsc` in Linux 6.1, with no time passing.
    fn restored_by_an_old_kvm(tscs: &[u64]) -> Vec<u64> {
        const SECOND: u64 = 3_000_000_000;
        let (mut last_written, mut running) = (0, 0);
        let restore = |(number, &tsc): (usize, &u64)| {
            for (_, value) in to_restore(&[(TSC, tsc)], number == 0) {
                if value != 0 && value.abs_diff(last_written) >= SECOND {
                    running = value;
                }
                last_written = value;
            }
            running
        };
        tscs.iter().enumerate().map(restore).collect()
    }

    #[test]
    fn the_tscs_of_a_guest_of_any_age_go_on_in_step() {
        for tsc in [1, 1_000_000, 2_999_999_999, 1 << 40, 1 << 48, u64::MAX - 100] {
            assert_eq!(restored_by_an_old_kvm(&[tsc, tsc + 50, tsc + 90]), [tsc; 3]);
        }
    }
}
