//! The host's NUMA nodes, and keeping threads on them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::mapping::{Mapping, PAGE};
use crate::Error;

/// Those of each node that the process could use when it first asked. A node without any is left out, and so are all without `/sys`.
pub(super) static PROCESSORS: LazyLock<BTreeMap<u16, CpuSet>> = LazyLock::new(|| {
    let Ok(allowed) = sched_getaffinity(Some(rustix::process::getpid())) else { return BTreeMap::new() };
    let nodes = Path::new("/sys/devices/system/node");
    let with_processors = |node| {
        let (mut set, all) = (CpuSet::new(), numbered(&nodes.join(format!("node{node}")), "cpu").map(usize::from));
        all.filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)).for_each(|cpu| set.set(cpu));
        (set.count() > 0).then_some((node, set))
    };
    numbered(nodes, "node").filter_map(with_processors).collect()
});

/// The numbers in those names in `folder` that are `stem` and a number.
fn numbered(folder: &Path, stem: &'static str) -> impl Iterator<Item = u16> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(move |entry| entry.file_name().to_str()?.strip_prefix(stem)?.parse().ok())
}

/// A NUMA node of the host from which this process may take memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostNode(pub(super) u16);

impl HostNode {
    /// By Linux's number.
    pub fn new(number: u16) -> Result<Self, Error> {
        let trial = Mapping::closed(PAGE).and_then(|trial| trial.all().bind(Self(number)));
        trial.map(|()| Self(number)).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => Error::NoNode(number),
            _ => Error::NoNuma(error),
        })
    }

    /// Whether the process may use one of its processors, as far as `/sys` tells.
    pub fn has_processors(self) -> bool {
        PROCESSORS.contains_key(&self.0)
    }

    /// Does `work` on the node's processors, if it has any. Threads that `work` starts stay there.
    pub fn visit<T>(self, work: impl FnOnce() -> T) -> T {
        // A failure only costs time.
        let go = |there| sched_getaffinity(None).and_then(|home| sched_setaffinity(None, there).map(|()| home)).ok();
        let (home, result) = (PROCESSORS.get(&self.0).and_then(go), work());
        home.inspect(|home| _ = sched_setaffinity(None, home));
        result
    }
}

/// The same where there may be no node.
pub(crate) fn on_node<T>(node: Option<HostNode>, work: impl FnOnce() -> T) -> T {
    match node {
        Some(node) => node.visit(work),
        None => work(),
    }
}
