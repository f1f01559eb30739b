//! How many vCPUs there are, and how they are grouped.

use std::num::{NonZeroU32, NonZeroUsize};
use std::ops::Range;

/// A vCPU's number, which is also its APIC id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VcpuId(u32);

impl VcpuId {
    /// The vCPU that enters the kernel. The guest starts the others.
    pub const BOOT: Self = Self(0);

    /// The number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// Why a vCPU count is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// None, or too many.
    #[error("a guest cannot have {0} vCPUs: choose 1 to {max}", max = Topology::MAX_VCPUS)]
    Count(u32),
    /// Sibling threads come in pairs.
    #[error("{0} vCPUs cannot be paired for smt: choose 1 or an even number")]
    Unpaired(u32),
    /// Each node has as many whole cores as the others.
    #[error("{vcpus} vCPUs cannot be dealt evenly to {nodes} NUMA nodes: choose a multiple of {step}")]
    Uneven {
        /// Those that there is room for.
        vcpus: u32,
        /// How many nodes there were to be.
        nodes: u32,
        /// The least that would do.
        step: u32,
    },
    /// More than there is room for.
    #[error(
        "a guest with room for {most} vCPUs cannot have {count}: choose fewer, or start it with a higher --max-cpus (max_vcpu_count)"
    )]
    NoRoom {
        /// What it was to have.
        count: u32,
        /// What it can have.
        most: u32,
    },
}

/// Equal NUMA nodes of cores, each with one or two threads. Some of the places may be empty at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    vcpus: u32,
    threads_per_core: u32,
    nodes: NonZeroU32,
    /// With hotplug, how many of the first are there from the start.
    plugged: Option<u32>,
}

impl Topology {
    /// KVM's own limit, unless Linux was built for more.
    pub const MAX_VCPUS: u32 = 1024;
    /// In xAPIC mode this id means "all", so only an x2APIC can have it.
    pub(crate) const BROADCAST_ID: u32 = 0xff;

    /// `smt` pairs the vCPUs as sibling threads.
    pub fn new(vcpus: u32, smt: bool) -> Result<Self, TopologyError> {
        let threads_per_core = if smt && vcpus > 1 { 2 } else { 1 };
        if !(1..=Self::MAX_VCPUS).contains(&vcpus) {
            Err(TopologyError::Count(vcpus))
        } else if !vcpus.is_multiple_of(threads_per_core) {
            Err(TopologyError::Unpaired(vcpus))
        } else {
            Ok(Self { vcpus, threads_per_core, nodes: NonZeroU32::MIN, plugged: None })
        }
    }

    /// The same for a guest that starts with `count` vCPUs, which can come and go up to `most`.
    pub fn with_hotplug(count: u32, most: u32, smt: bool) -> Result<Self, TopologyError> {
        let whole = Self::new(count, smt).and(Self::new(most, smt))?;
        if count <= most {
            Ok(Self { plugged: Some(count), ..whole })
        } else {
            Err(TopologyError::NoRoom { count, most })
        }
    }

    /// Deals the vCPUs out to so many nodes, each of which gets neighbouring ids.
    pub fn with_nodes(self, nodes: NonZeroU32) -> Result<Self, TopologyError> {
        match nodes.get().saturating_mul(self.threads_per_core) {
            step if self.vcpus.is_multiple_of(step) => Ok(Self { nodes, ..self }),
            step => Err(TopologyError::Uneven { vcpus: self.vcpus, nodes: nodes.get(), step }),
        }
    }

    /// How many NUMA nodes there are.
    pub fn nodes(self) -> NonZeroU32 {
        self.nodes
    }

    /// The numbers of a node's vCPUs.
    pub fn vcpus_of(self, node: u32) -> Range<u32> {
        let each = self.vcpus / self.nodes;
        node * each..(node + 1) * each
    }

    pub(crate) fn node_of(self, vcpu: VcpuId) -> u32 {
        vcpu.0 / (self.vcpus / self.nodes)
    }

    /// The most vCPUs that the guest can have.
    pub fn count(self) -> NonZeroUsize {
        NonZeroUsize::new(self.vcpus as usize).expect("checked when built")
    }

    /// Each of those in turn.
    pub fn vcpus(self) -> impl Iterator<Item = VcpuId> {
        (0..self.vcpus).map(VcpuId)
    }

    /// Whether the APICs must be in x2APIC mode before the guest starts.
    pub fn needs_x2apic(self) -> bool {
        self.vcpus > Self::BROADCAST_ID
    }

    /// Whether an id has more than the eight bits that KVM's I/O APIC can address.
    pub fn has_wide_ids(self) -> bool {
        self.vcpus > Self::BROADCAST_ID + 1
    }

    pub(crate) fn has_hotplug(self) -> bool {
        self.plugged.is_some()
    }

    pub(crate) fn starts_with(self, vcpu: VcpuId) -> bool {
        self.plugged.is_none_or(|count| vcpu.0 < count)
    }

    pub(crate) fn threads(self) -> u32 {
        self.vcpus
    }

    /// A socket's ids start at a multiple of a power of two, and no socket may lie on two nodes. So a node has several
    /// unless its count is a power of two.
    pub(crate) fn threads_per_socket(self) -> u32 {
        if self.nodes == NonZeroU32::MIN { self.vcpus } else { 1 << (self.vcpus / self.nodes).trailing_zeros() }
    }

    pub(crate) fn threads_per_core(self) -> u32 {
        self.threads_per_core
    }

    /// The APIC id bits that tell the threads of a socket apart.
    pub(crate) fn id_bits(self) -> u32 {
        self.threads_per_socket().next_power_of_two().ilog2()
    }
}
