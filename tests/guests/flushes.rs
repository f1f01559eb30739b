//! What an inflate costs by KVM's own counts, and what it frees by the cgroup's.

use std::fs;
use std::path::{Path, PathBuf};

use std::time::{Duration, Instant};

use crate::lab::{Cgroup, Guest, MIB, config, with_balloon};

// Spans need write protection.
crate::tests![a_contiguous_inflate_costs_few_flushes, a_fragmented_inflate_costs_few_flushes[Userfaultfd]];

/// Only a drain that the target sets off, or the one-second deadline, can meet this.
const FREED_WITHIN: Duration = Duration::from_secs(3);
/// The monitor's own memory, page tables, and KVM's.
const OVERHEAD: u64 = 12 * MIB;

fn number(path: &Path) -> u64 {
    fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

struct Watched {
    guest: Guest,
    cgroup: Cgroup,
    kvm: PathBuf,
}

impl Watched {
    /// A stock guest of 512 MiB, in a cgroup of its own from its first instruction.
    fn boot(name: &str) -> Self {
        let cgroup = Cgroup::new(name);
        let guest = Guest::boot_with(&with_balloon(config(2, 512)), |command| cgroup.holding(command));
        let folders = fs::read_dir("/sys/kernel/debug/kvm").unwrap().map(|entry| entry.unwrap().path());
        let mut ours = folders.filter(|path| path.to_string_lossy().contains(&format!("/{}-", guest.console.id())));
        Self { kvm: ours.next().unwrap(), guest, cgroup }
    }

    /// Inflates, has the guest `check` what it keeps, and returns the flushes per GiB freed.
    fn inflate(&mut self, mib: u64, check: &str) -> u64 {
        let charged = || self.cgroup.figure("memory.current");
        let counts = || ["remote_tlb_flush_requests", "pf_fixed"].map(|name| number(&self.kvm.join(name)));
        self.guest.shell(check);
        let (held, [flushes_before, faults_before]) = (charged(), counts());
        self.guest.ask_balloon(mib);
        self.guest.reach_target();
        let (reached, most) = (Instant::now(), (512 - mib) * MIB + OVERHEAD);
        while charged() > most || self.guest.api.figure("pending_bytes") > 0 {
            assert!(reached.elapsed() < FREED_WITHIN, "the cgroup still holds {} MiB", charged() / MIB);
            std::thread::sleep(Duration::from_millis(20));
        }
        let (waited, freed, [flushes, faults]) = (reached.elapsed(), held - charged(), counts());
        assert!(freed > mib * MIB * 3 / 4, "the balloon took mostly untouched memory: {} MiB were freed", freed / MIB);
        assert!(self.guest.api.get("/memory")["kvm"]["remote_tlb_flush_requests"].as_u64().unwrap() >= flushes);
        self.guest.shell(check);
        let (flushes, refaults) =
            (flushes - flushes_before, [faults, counts()[1]].map(|faults| faults - faults_before));
        let per_gib = (flushes << 30).div_ceil(freed);
        print!(
            "[emulated: {} MiB freed {waited:.1?} after the target; {flushes} flushes, {per_gib} per GiB; \
             {} EPT refaults, {} once all live data was read] ",
            freed / MIB,
            refaults[0],
            refaults[1]
        );
        per_gib
    }
}

fn a_contiguous_inflate_costs_few_flushes() {
    let mut vm = Watched::boot("contiguous");
    vm.guest.shell("pattern fill /tmp/kept 8 && pattern fill /tmp/scratch 400 && rm /tmp/scratch");
    let per_gib = vm.inflate(384, "pattern check /tmp/kept 8");
    assert!((1..=275).contains(&per_gib));
}

fn a_fragmented_inflate_costs_few_flushes() {
    let mut vm = Watched::boot("fragmented");
    vm.guest.shell("pattern fill /tmp/data 400 && pattern thin /tmp/data 400");
    let per_gib = vm.inflate(288, "pattern check-thin /tmp/data 400");
    assert!((1..=2300).contains(&per_gib));
}
