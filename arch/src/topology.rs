//! How many vCPUs there are, and how they are grouped.

use std::num::NonZeroUsize;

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

/// One socket of cores, each with one or two threads. Some of its places may be empty at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topology {
    vcpus: u32,
    threads_per_core: u32,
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
            Ok(Self { vcpus, threads_per_core, plugged: None })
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

    pub(crate) fn threads_per_core(self) -> u32 {
        self.threads_per_core
    }

    /// The APIC id bits that tell the threads of the socket apart.
    pub(crate) fn id_bits(self) -> u32 {
        self.vcpus.next_power_of_two().ilog2()
    }
}
