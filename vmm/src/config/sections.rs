//! The sections for the machine and its memory, field by field.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use guest_mm::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::{lossy, lossy_if_any};
use super::{ConfigError, MAX_MIB, schema};

pub use guest_mm::index::Design as Index;

/// What the guest boots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BootSource {
    /// An ELF kernel or a bzImage.
    #[serde(serialize_with = "lossy")]
    pub kernel_image_path: PathBuf,
    /// The initrd, if any.
    #[serde(serialize_with = "lossy_if_any")]
    pub initrd_path: Option<PathBuf>,
    /// The kernel's command line. Firecracker's default applies without it, and has no console.
    pub boot_args: Option<String>,
}

/// Processors and boot memory.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Machine")]
pub struct MachineConfig {
    /// From 1 to 256.
    #[schemars(range(min = 1, max = bellows_arch::Topology::MAX_VCPUS))]
    pub vcpu_count: u32,
    /// Boot memory.
    #[schemars(range(min = 1, max = MAX_MIB))]
    pub mem_size_mib: u64,
    /// Shows the vCPUs as pairs of sibling threads.
    #[serde(default)]
    pub smt: bool,
    /// Keeps diff snapshots small, and costs the guest its huge EPT entries.
    #[serde(default)]
    pub track_dirty_pages: bool,
    /// The host pages that back the guest.
    #[serde(default)]
    pub huge_pages: HugePages,
    /// A CPU template, by its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("enum" = ["None", "C3", "T2", "T2S", "T2CL", "T2A", null], "deprecated" = true))]
    pub cpu_template: Option<String>,
}

impl Default for MachineConfig {
    fn default() -> Self {
        let (smt, track_dirty_pages, huge_pages, cpu_template) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, track_dirty_pages, huge_pages, cpu_template }
    }
}

/// A change to the processors or boot memory, of at least one field. What is left out stays as it is.
#[derive(Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct MachineUpdate {
    #[schemars(range(min = 1, max = bellows_arch::Topology::MAX_VCPUS))]
    vcpu_count: Option<u32>,
    #[schemars(range(min = 1, max = MAX_MIB))]
    mem_size_mib: Option<u64>,
    smt: Option<bool>,
    track_dirty_pages: Option<bool>,
    huge_pages: Option<HugePages>,
    #[schemars(extend("enum" = ["None", "C3", "T2", "T2S", "T2CL", "T2A", null], "deprecated" = true))]
    cpu_template: Option<String>,
}

impl MachineUpdate {
    /// The section to put in the place of `machine`.
    pub(crate) fn over(self, machine: &MachineConfig) -> Result<MachineConfig, ConfigError> {
        if self == Self::default() {
            return Err(ConfigError::Value("the body names nothing to change".into()));
        }
        Ok(MachineConfig {
            vcpu_count: self.vcpu_count.unwrap_or(machine.vcpu_count),
            mem_size_mib: self.mem_size_mib.unwrap_or(machine.mem_size_mib),
            smt: self.smt.unwrap_or(machine.smt),
            track_dirty_pages: self.track_dirty_pages.unwrap_or(machine.track_dirty_pages),
            huge_pages: self.huge_pages.unwrap_or(machine.huge_pages),
            cpu_template: self.cpu_template,
        })
    }
}

/// Firecracker's choice of backing pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[non_exhaustive]
#[schemars(inline)]
pub enum HugePages {
    /// No demand. Managed paging still uses huge pages where memory is dense.
    #[default]
    None,
    /// Transparent huge pages throughout.
    Transparent,
    /// Pages from the host's hugetlb pool.
    #[serde(rename = "2M")]
    Hugetlb,
}

/// The balloon device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Balloon")]
pub struct BalloonConfig {
    /// The target size.
    pub amount_mib: u64,
    /// Lets the guest take pages back rather than kill a process.
    pub deflate_on_oom: bool,
    /// Zero turns statistics off.
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    /// Lets the owner ask the guest for its free memory.
    #[serde(default)]
    pub free_page_hinting: bool,
    /// Lets the guest return free memory unasked.
    #[serde(default)]
    pub free_page_reporting: bool,
}

/// Room for vCPUs that come and go after boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "VcpuHotplug")]
pub struct VcpuHotplugConfig {
    /// The most that the guest can have.
    #[schemars(range(min = 1, max = bellows_arch::Topology::MAX_VCPUS))]
    pub max_vcpu_count: u32,
}

impl VcpuHotplugConfig {
    /// With room for so many.
    pub fn new(max_vcpu_count: u32) -> Self {
        Self { max_vcpu_count }
    }
}

/// Memory that can be plugged after boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "Hotplug")]
pub struct HotplugConfig {
    /// A multiple of the slot size.
    #[schemars(range(min = HotplugConfig::MIN_SLOT_MIB, max = MAX_MIB))]
    pub total_size_mib: u64,
    /// The unit of plugging: a power of two, and at least 2.
    #[serde(default = "constant::<{ HotplugConfig::MIN_BLOCK_MIB }>")]
    #[schemars(range(min = HotplugConfig::MIN_BLOCK_MIB, max = 2048))]
    pub block_size_mib: u64,
    /// The unit in which memory is dealt to devices: a multiple of the block size, and at least 128.
    #[serde(default = "constant::<{ HotplugConfig::MIN_SLOT_MIB }>")]
    #[schemars(range(min = HotplugConfig::MIN_SLOT_MIB))]
    pub slot_size_mib: u64,
}

fn constant<const VALUE: u64>() -> u64 {
    VALUE
}

impl HotplugConfig {
    pub(crate) const MIN_BLOCK_MIB: u64 = 2;
    pub(crate) const MIN_SLOT_MIB: u64 = 128;

    /// With the smallest blocks and slots, which are the defaults.
    pub fn new(total_size_mib: u64) -> Self {
        Self { total_size_mib, block_size_mib: Self::MIN_BLOCK_MIB, slot_size_mib: Self::MIN_SLOT_MIB }
    }
}

/// How guest memory is managed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MemoryConfig {
    /// The structure that maps guest-physical ranges.
    pub index: Index,
    /// Who fills a page on first touch.
    pub paging: Paging,
    /// Pager shards. By default one per vCPU, and at most one per host core.
    pub pager_threads: Option<NonZeroUsize>,
    /// How many virtio-mem devices share the hotplug memory. By default one.
    pub hotplug_devices: Option<NonZeroUsize>,
    /// The size of the pool from which arena calls allocate. Without it there is no such device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_mib: Option<u64>,
    /// The most host memory that the guest's pages may take. Zero means no limit, also where a snapshot has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_mib: Option<u64>,
    /// Sizes the guest between its boot size and its maximum, by its balloon statistics.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub auto_size: bool,
    /// Has cold pages leave while there is room, for as long as the guest hardly stalls.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub evict_ahead: bool,
    /// Only the API watches for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hibernate_after_s: Option<u32>,
    /// A pool's limit. No snapshot has it.
    #[serde(skip)]
    pub(crate) share_mib: Option<u64>,
}

impl MemoryConfig {
    /// The limit, if there is one.
    pub fn limit(&self) -> Option<ByteSize> {
        self.own_limit().into_iter().chain(self.share()).min()
    }

    pub(crate) fn own_limit(&self) -> Option<ByteSize> {
        self.limit_mib.filter(|&mib| mib > 0).map(ByteSize::from_mib)
    }

    pub(crate) fn share(&self) -> Option<ByteSize> {
        self.share_mib.filter(|&mib| mib > 0).map(ByteSize::from_mib)
    }

    pub(crate) fn evicts_ahead(&self) -> bool {
        self.evict_ahead || self.share().is_some()
    }

    pub(crate) fn needs_a_cold_store(&self) -> bool {
        self.limit().is_some() || self.evict_ahead
    }
}

/// The section as JSON has it. Its path is [`VmConfig::cold_path`](super::VmConfig::cold_path), so that the rest can be copied freely.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Memory", description = "How guest memory is managed.")]
pub(crate) struct MemorySection {
    /// The structure that maps guest-physical ranges.
    #[schemars(schema_with = "schema::index")]
    index: Index,
    /// Who fills a page on first touch.
    #[schemars(schema_with = "schema::chosen_paging")]
    paging: Paging,
    /// By default one per vCPU, and at most one per host core.
    #[schemars(range(max = 256))]
    pager_threads: Option<NonZeroUsize>,
    /// How many devices share the hotplug memory. By default one.
    #[schemars(range(max = 8))]
    hotplug_devices: Option<NonZeroUsize>,
    /// Adds arena calls, with a pool of this size.
    #[schemars(range(min = 1, max = MAX_MIB))]
    pool_mib: Option<u64>,
    /// A limit on host memory from 2 on, or 0 for none.
    limit_mib: Option<u64>,
    /// The cold store's file or folder.
    cold_path: Option<PathBuf>,
    /// Lets the VM size itself.
    auto_size: Option<bool>,
    /// Has cold pages leave while there is room.
    evict_ahead: Option<bool>,
    /// Hibernates the guest after so long without input or work, or never with 0.
    hibernate_after_s: Option<u32>,
}

impl MemorySection {
    pub(crate) fn split(self) -> (MemoryConfig, Option<PathBuf>) {
        let Self { index, paging, pager_threads, hotplug_devices, pool_mib, limit_mib, hibernate_after_s, .. } = self;
        let [auto_size, evict_ahead] = [self.auto_size, self.evict_ahead].map(Option::unwrap_or_default);
        let config = MemoryConfig {
            index,
            paging,
            pager_threads,
            hotplug_devices,
            pool_mib,
            limit_mib,
            auto_size,
            evict_ahead,
            hibernate_after_s,
            share_mib: None,
        };
        (config, self.cold_path)
    }
}

/// What can be changed of that while the VM runs. A field that is absent stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[schemars(description = "At least one field. What is left out stays as it is.")]
pub struct MemoryUpdate {
    /// Zero lifts the limit.
    pub limit_mib: Option<u64>,
    /// When it is switched off, the guest keeps the size that it has.
    pub auto_size: Option<bool>,
    /// Has cold pages leave while there is room.
    pub evict_ahead: Option<bool>,
    /// Hibernates the guest after so long without input or work, or never with 0.
    pub(crate) hibernate_after_s: Option<u32>,
    /// A pool's limit, beside the VM's own. Zero has the VM leave its pool.
    pub(crate) share_mib: Option<u64>,
}

impl MemoryUpdate {
    /// The one that turns `before` into `after`, if they differ in what it can change.
    pub(crate) fn between(before: MemoryConfig, after: MemoryConfig) -> Option<Self> {
        fn changed<T: PartialEq>(before: T, after: T) -> Option<T> {
            (before != after).then_some(after)
        }
        let update = Self {
            limit_mib: changed(before.limit_mib, after.limit_mib).map(Option::unwrap_or_default),
            auto_size: changed(before.auto_size, after.auto_size),
            evict_ahead: changed(before.evict_ahead, after.evict_ahead),
            hibernate_after_s: changed(before.hibernate_after_s, after.hibernate_after_s)
                .map(Option::unwrap_or_default),
            share_mib: changed(before.share_mib, after.share_mib).map(Option::unwrap_or_default),
        };
        changed(Self::default(), update)
    }

    pub(crate) fn apply(self, memory: &mut MemoryConfig) -> Result<(), ConfigError> {
        if self == Self::default() {
            return Err(ConfigError::Value(
                "the body names nothing to change: set limit_mib (0 lifts it), auto_size, evict_ahead or hibernate_after_s".into(),
            ));
        }
        (memory.limit_mib, memory.auto_size) =
            (self.limit_mib.or(memory.limit_mib), self.auto_size.unwrap_or(memory.auto_size));
        memory.evict_ahead = self.evict_ahead.unwrap_or(memory.evict_ahead);
        memory.hibernate_after_s = self.hibernate_after_s.or(memory.hibernate_after_s);
        memory.share_mib = self.share_mib.or(memory.share_mib);
        Ok(())
    }
}

/// Who fills a page on first touch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
#[schemars(inline)]
pub enum Paging {
    /// Managed where the host allows it, and kernel elsewhere
    #[default]
    Auto,
    /// Bellows' pager threads, through userfaultfd
    Managed,
    /// The host kernel
    Kernel,
    /// Only reported: pager threads, on a fork's image or on a memory file that lies in memory
    #[value(skip)]
    SharedImage,
    /// Only reported: the host kernel, on a restore's memory file
    #[value(skip)]
    File,
    /// Only reported: a restore's handler
    #[value(skip)]
    External,
}
