//! The sections for the machine and its memory, field by field.

use std::num::NonZeroUsize;
use std::path::PathBuf;

pub use guest_mm::index::Design as Index;
use serde::{Deserialize, Serialize};

use super::file::{lossy, lossy_if_any};

/// What the guest boots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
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
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MachineConfig {
    /// From 1 to 256.
    pub vcpu_count: u32,
    /// Boot memory.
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
    /// Must be absent, or `None` by name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_template: Option<String>,
}

impl Default for MachineConfig {
    fn default() -> Self {
        let (smt, track_dirty_pages, huge_pages, cpu_template) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, track_dirty_pages, huge_pages, cpu_template }
    }
}

/// Firecracker's choice of backing pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[non_exhaustive]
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct BalloonConfig {
    /// The target size.
    pub amount_mib: u64,
    /// Lets the guest take pages back rather than kill a process.
    pub deflate_on_oom: bool,
    /// Zero turns statistics off.
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    /// Must be off.
    #[serde(default)]
    pub free_page_hinting: bool,
    /// Lets the guest return free memory unasked.
    #[serde(default)]
    pub free_page_reporting: bool,
}

/// Memory that can be plugged after boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct HotplugConfig {
    /// A multiple of the slot size.
    pub total_size_mib: u64,
    /// The unit of plugging: a power of two, and at least 2.
    #[serde(default = "constant::<{ HotplugConfig::MIN_BLOCK_MIB }>")]
    pub block_size_mib: u64,
    /// The unit in which memory is dealt to devices: a multiple of the block size, and at least 128.
    #[serde(default = "constant::<{ HotplugConfig::MIN_SLOT_MIB }>")]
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
}

/// Who fills a page on first touch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Paging {
    /// Managed where the host allows it, and kernel elsewhere
    #[default]
    Auto,
    /// Bellows' pager threads, through userfaultfd
    Managed,
    /// The host kernel
    Kernel,
    /// Only reported: the pager threads of a clone, on its fork's image
    #[value(skip)]
    SharedImage,
    /// Only reported: the host kernel, on a restore's memory file
    #[value(skip)]
    File,
    /// Only reported: a restore's handler
    #[value(skip)]
    External,
}
