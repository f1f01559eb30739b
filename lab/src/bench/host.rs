//! The machine that a run is on, and binding threads to its processors.

use std::collections::BTreeSet;
use std::fs::read_to_string;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::Settings;

/// A processor that this process may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Processor {
    /// Its position among the threads of its core.
    sibling: usize,
    socket: usize,
    core: usize,
    number: usize,
}

/// In the order in which threads take them: socket by socket, and second threads of a core last.
fn order(places: impl IntoIterator<Item = (usize, usize, usize)>) -> Vec<Processor> {
    let mut all = Vec::<Processor>::new();
    for (number, socket, core) in places {
        let sibling = all.iter().filter(|other| (other.socket, other.core) == (socket, core)).count();
        all.push(Processor { sibling, socket, core, number });
    }
    all.sort();
    all
}

/// The same processors, with each socket's first before any socket's second.
fn across_sockets(within: &[Processor]) -> Vec<Processor> {
    let rank = |cpu: &Processor| {
        within.iter().filter(|other| (other.sibling, other.socket) == (cpu.sibling, cpu.socket) && *other < cpu).count()
    };
    let mut all = within.to_vec();
    all.sort_by_cached_key(|cpu| (cpu.sibling, rank(cpu), cpu.socket));
    all
}

static ACROSS_SOCKETS: LazyLock<Vec<Processor>> = LazyLock::new(|| across_sockets(&PROCESSORS));

static PROCESSORS: LazyLock<Vec<Processor>> = LazyLock::new(|| {
    // The main thread's, which is never bound.
    let main = rustix::thread::Pid::from_raw(std::process::id() as i32);
    let allowed = sched_getaffinity(main).expect("a process may ask about itself");
    let read = |cpu, name| {
        read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}")).ok()?.trim().parse().ok()
    };
    let place = |cpu| (cpu, read(cpu, "physical_package_id").unwrap_or(0), read(cpu, "core_id").unwrap_or(cpu));
    order((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(place))
});

/// Binds the calling thread, if the settings say so.
pub(super) fn pin(settings: &Settings, thread: usize) -> Result<()> {
    if !settings.pin {
        return Ok(());
    }
    let order = if settings.across_sockets { &ACROSS_SOCKETS } else { &PROCESSORS };
    let (mut set, cpu) = (CpuSet::new(), order[thread % order.len()].number);
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot bind a thread to processor {cpu}"))
}

/// A field of a file such as `/proc/cpuinfo`.
pub(super) fn field(file: &str, name: &str) -> Option<String> {
    let text = read_to_string(file).ok()?;
    text.lines().find_map(|line| Some(line.split_once(':').filter(|(key, _)| key.trim() == name)?.1.trim().into()))
}

/// The host's topology, as far as this process may use it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Machine {
    pub processor: String,
    pub sockets: usize,
    pub numa_nodes: usize,
    pub cores: usize,
    pub threads: usize,
    /// The order in which `--pin` hands processors out.
    pub pin_order: Vec<usize>,
    pub memory_mib: u64,
    pub kernel: String,
    /// Whether it is a virtual machine itself.
    pub virtual_machine: bool,
    /// The policy for transparent huge pages, which decides the page size of `mmap` baselines.
    pub transparent_hugepage: String,
    /// The optional kernel features that guest-mm found.
    pub features: String,
}

impl Machine {
    /// This one.
    pub fn describe() -> Self {
        let (system, cpu) = (rustix::system::sysinfo(), |name| field("/proc/cpuinfo", name).unwrap_or_default());
        let nodes = std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
        let policy = read_to_string("/sys/kernel/mm/transparent_hugepage/enabled").unwrap_or_default();
        let features = format!("{:?}", guest_mm::Features::probe());
        Self {
            processor: cpu("model name"),
            sockets: PROCESSORS.iter().map(|cpu| cpu.socket).collect::<BTreeSet<_>>().len(),
            numa_nodes: nodes.filter(|entry| entry.path().join("cpulist").exists()).count().max(1),
            cores: PROCESSORS.iter().filter(|cpu| cpu.sibling == 0).count(),
            threads: PROCESSORS.len(),
            pin_order: PROCESSORS.iter().map(|cpu| cpu.number).collect(),
            memory_mib: (system.totalram * u64::from(system.mem_unit)) >> 20,
            kernel: rustix::system::uname().release().to_string_lossy().into(),
            virtual_machine: cpu("flags").split(' ').any(|flag| flag == "hypervisor"),
            transparent_hugepage: policy.split(['[', ']']).nth(1).unwrap_or("never").into(),
            features: features.trim_start_matches("Features { ").trim_end_matches(" }").into(),
        }
    }
}

impl std::fmt::Display for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { processor, sockets, numa_nodes, cores, threads, memory_mib, kernel, .. } = self;
        let inside = if self.virtual_machine { ", in a virtual machine" } else { "" };
        write!(f, "{processor} (sockets: {sockets}, NUMA nodes: {numa_nodes}, cores: {cores}, threads: {threads}), ")?;
        write!(f, "{} GiB, Linux {kernel}{inside}", memory_mib >> 10)
    }
}

/// All that this process has taken, whoever has served them.
pub(super) fn page_faults() -> Result<u64> {
    let figures = std::fs::read_to_string("/proc/self/stat")?;
    // The minor and the major ones, counted from the end of the program's name.
    let counts = figures.rsplit_once(") ").unwrap_or_default().1.split(' ').skip(7).step_by(2).take(2);
    counts.map(|count| count.parse::<u64>().context("cannot read /proc/self/stat")).sum()
}
#[cfg(test)]
mod tests {
    #[test]
    fn threads_fill_a_socket_before_the_next_or_take_them_in_turn_and_share_cores_last() {
        // Numbers alternate between two sockets, and neighbours in a socket are siblings.
        let order = super::order((0..8).map(|cpu| (cpu, cpu % 2, cpu / 4)));
        assert_eq!(order.iter().map(|cpu| cpu.number).collect::<Vec<_>>(), [0, 4, 1, 5, 2, 6, 3, 7]);
        let across = super::across_sockets(&order);
        assert_eq!(across.iter().map(|cpu| cpu.number).collect::<Vec<_>>(), [0, 1, 4, 5, 2, 3, 6, 7]);
    }
}
