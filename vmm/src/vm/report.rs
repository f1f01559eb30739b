//! The figures of `GET /memory`.

use std::num::NonZeroUsize;

use guest_mm::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Vm;
use crate::config::{Index, Paging};
use crate::{Error, KvmCounts};

/// A reading of a VM's memory. The figures agree with each other only at rest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
#[schemars(!default, inline)]
pub struct MemoryReport {
    /// The structure that maps guest-physical ranges.
    #[schemars(schema_with = "crate::config::schema::index")]
    pub index: Index,
    /// The mode in use, which is `Auto` only before boot.
    pub paging: Paging,
    /// The pager shards, if there are any.
    pub pager_threads: Option<NonZeroUsize>,
    /// The virtio-mem devices, if there are any.
    pub hotplug_devices: Option<NonZeroUsize>,
    /// The pool of arena calls, if there is one.
    pub pool_mib: Option<u64>,
    /// The bound on `private_bytes`, if there is one. In a pool it is the lower of the VM's own limit and its share.
    pub limit_mib: Option<u64>,
    /// What its pool has given it, if it is in one.
    pub share_mib: Option<u64>,
    /// Whether the guest has had no input since it was hibernated.
    pub hibernating: bool,
    /// Whether the VM sizes itself.
    pub auto_size: bool,
    /// Whether the cold store has paused it. [`Vm::stall`] says why.
    #[schemars(description = "Whether the cold store has paused the VM.")]
    pub stalled: bool,
    /// Whether the guest drives its balloon and every hotplug device.
    pub drivers_ready: bool,
    /// What the guest can use: plugged memory without the balloon.
    pub guest_bytes: u64,
    /// What that will be when the guest has done what it was asked.
    pub target_bytes: u64,
    /// Boot memory, plugged hotplug memory, and what is allocated of the pool.
    pub plugged_bytes: u64,
    /// The balloon's size, as the guest states it.
    pub ballooned_bytes: u64,
    /// How old the guest's balloon statistics are, if it has sent any.
    pub statistics_age_ms: Option<u64>,
    /// Up to so much may count as used in them only because the guest was reporting it as free.
    pub reporting_bytes: u64,
    /// Guest memory that the host backs.
    pub resident_bytes: u64,
    /// The part of that which other guests may have too.
    pub shared_bytes: u64,
    /// The rest of it, with what is stocked and staged.
    pub private_bytes: u64,
    /// How long faults have waited for cold pages and for room.
    pub stall_us: u64,
    /// Given back and acknowledged, but not yet freed.
    pub pending_bytes: u64,
    /// Zeroed huge frames that the pagers keep ready.
    pub stocked_bytes: u64,
    /// Guest memory in the cold store.
    pub cold_bytes: u64,
    /// What that takes there, compressed.
    pub stored_bytes: u64,
    /// The part of the cold store that is in memory.
    pub staged_bytes: u64,
    /// The length of its file.
    pub store_file_bytes: u64,
    /// All that has gone there.
    pub evicted_bytes: u64,
    /// All that has come back, read-ahead included.
    pub refaulted_bytes: u64,
    /// Faults on cold pages.
    pub refaults: u64,
    /// Faults that waited for room under the limit.
    pub starved_faults: u64,
    /// All that discards have given back to the host.
    pub freed_bytes: u64,
    /// Faults that reached a pager.
    pub faults: u64,
    /// Faults on unplugged or protected memory.
    pub refused_faults: u64,
    /// Huge frames moved in.
    pub huge_frames: u64,
    /// Runs of backed pages given back: the shootdowns that discarding at once would have cost.
    pub shootdowns_asked: u64,
    /// Runs that were taken back before their discard.
    pub shootdowns_cancelled: u64,
    /// Teardowns of the host mapping that may have cost a shootdown.
    pub shootdowns_issued: u64,
    /// Live EPT entries that were dropped to save shootdowns.
    pub span_refaults: u64,
    /// KVM's own counts, where the host has them.
    pub kvm: Option<KvmCounts>,
}

impl Vm {
    /// Reads the memory figures.
    pub fn memory(&self) -> Result<MemoryReport, Error> {
        let (config, stats) = (self.config(), self.space.stats()?);
        let (balloon, hotplug) = (self.balloon().ok(), self.hotplug().ok());
        let (ballooned, balloon_target) = balloon.map(|balloon| (balloon.actual(), balloon.goal())).unwrap_or_default();
        let requested = hotplug.map_or(ByteSize::ZERO, |hotplug| hotplug.requested());
        let others = config.boot_size().saturating_add(hotplug.map_or(ByteSize::ZERO, |hotplug| hotplug.plugged()));
        let allocated = config.memory.pool_mib.map_or(ByteSize::ZERO, |_| stats.plugged.saturating_sub(others));
        let wanted: ByteSize = [config.boot_size(), requested, allocated].into_iter().sum();
        Ok(MemoryReport {
            index: self.space.index(),
            paging: match self.space.paging() {
                guest_mm::Paging::Kernel => Paging::Kernel,
                guest_mm::Paging::SharedImage => Paging::SharedImage,
                guest_mm::Paging::File => Paging::File,
                guest_mm::Paging::External => Paging::External,
                _ => Paging::Managed,
            },
            pager_threads: NonZeroUsize::new(self.space.pager_threads()),
            hotplug_devices: hotplug.map(|_| config.hotplug_devices()),
            pool_mib: config.memory.pool_mib,
            limit_mib: stats.limit.map(ByteSize::mib),
            auto_size: config.memory.auto_size,
            stalled: self.stall().is_some(),
            drivers_ready: balloon.is_none_or(|it| it.is_driven()) && hotplug.is_none_or(|it| it.is_driven()),
            guest_bytes: stats.plugged.saturating_sub(ballooned).bytes(),
            target_bytes: wanted.saturating_sub(balloon_target).bytes(),
            plugged_bytes: stats.plugged.bytes(),
            ballooned_bytes: ballooned.bytes(),
            statistics_age_ms: balloon.and_then(|it| it.statistics().age()).map(|age| age.as_millis() as u64),
            reporting_bytes: balloon.map_or(0, |it| it.largest_report().bytes()),
            resident_bytes: stats.resident.bytes(),
            shared_bytes: stats.shared.bytes(),
            private_bytes: stats.private().bytes(),
            stall_us: stats.stalled_for.as_micros() as u64,
            share_mib: config.memory.share().map(ByteSize::mib),
            hibernating: self.space.is_hibernating(),
            pending_bytes: stats.pending.bytes(),
            stocked_bytes: stats.stocked.bytes(),
            cold_bytes: stats.cold.bytes(),
            stored_bytes: stats.stored.bytes(),
            staged_bytes: stats.staged.bytes(),
            store_file_bytes: stats.store_file.bytes(),
            evicted_bytes: stats.evicted.bytes(),
            refaulted_bytes: stats.refaulted.bytes(),
            refaults: stats.refaults,
            starved_faults: stats.starved_faults,
            freed_bytes: stats.freed.bytes(),
            faults: stats.faults,
            refused_faults: stats.refused_faults,
            huge_frames: stats.huge_frames,
            shootdowns_asked: stats.shootdowns_asked,
            shootdowns_cancelled: stats.shootdowns_cancelled,
            shootdowns_issued: stats.shootdowns_issued,
            span_refaults: stats.span_refaults,
            kvm: self.counters.as_ref().and_then(|counters| counters.read()),
        })
    }
}
