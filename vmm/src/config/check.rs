//! The rules for values.

use std::num::NonZeroUsize;

use bellows_arch::Topology;
use guest_mm::ByteSize;

use super::{ConfigError, HotplugConfig, HugePages, VmConfig};

/// For boot memory, hotplug memory and the pool, each. One KVM memory slot holds less than twice this.
pub(crate) const MAX_MIB: u64 = 4 << 20;
const MAX_HOTPLUG_DEVICES: usize = 8;
/// Linux adds memory in pieces of at most this size, and a region is aligned to no more.
const MAX_BLOCK_MIB: u64 = bellows_arch::layout::HOTPLUG_ALIGNMENT >> 20;

macro_rules! require {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(ConfigError::Value(format!($($message)*)));
        }
    };
}

fn check_size(name: &str, mib: u64) -> Result<(), ConfigError> {
    require!((1..=MAX_MIB).contains(&mib), "{name} cannot be {mib} MiB: choose 1 to {MAX_MIB}");
    Ok(())
}

impl VmConfig {
    /// Checks every value, and opens no file.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.topology()?;
        check_size("boot memory (mem_size_mib)", self.machine.mem_size_mib)?;
        self.memory.pool_mib.map_or(Ok(()), |mib| check_size("the pool (pool_mib)", mib))?;
        let unsupported = [
            (self.machine.track_dirty_pages, "track_dirty_pages"),
            (self.machine.huge_pages != HugePages::None, "huge_pages"),
            (self.machine.cpu_template.as_ref().is_some_and(|name| name != "None"), "cpu_template"),
            (self.balloon.is_some_and(|balloon| balloon.free_page_hinting), "free_page_hinting"),
        ];
        if let Some((_, feature)) = unsupported.into_iter().find(|(asked, _)| *asked) {
            return Err(ConfigError::Unsupported(feature));
        }
        let (threads, most) = (self.memory.pager_threads.map_or(1, NonZeroUsize::get), Topology::MAX_VCPUS as usize);
        require!(threads <= most, "pager_threads cannot be {threads}: choose 1 to {most}");
        let devices = self.hotplug_devices().get();
        require!(
            devices <= MAX_HOTPLUG_DEVICES,
            "hotplug_devices cannot be {devices}: choose 1 to {MAX_HOTPLUG_DEVICES}"
        );
        self.hotplug.map_or(Ok(()), |hotplug| hotplug.check(devices as u64))?;
        let (amount, most) = (self.balloon.map_or(0, |balloon| balloon.amount_mib), self.max_size().mib());
        require!(
            amount <= most,
            "a balloon of {amount} MiB is larger than the guest's memory of {most} MiB: lower amount_mib"
        );
        Ok(())
    }

    pub(crate) fn topology(&self) -> Result<Topology, ConfigError> {
        Ok(Topology::new(self.machine.vcpu_count, self.machine.smt)?)
    }

    pub(crate) fn hotplug_devices(&self) -> NonZeroUsize {
        self.memory.hotplug_devices.unwrap_or(NonZeroUsize::MIN)
    }
}

impl HotplugConfig {
    fn check(self, devices: u64) -> Result<(), ConfigError> {
        let Self { total_size_mib: total, block_size_mib: block, slot_size_mib: slot } = self;
        check_size("hotplug memory (total_size_mib)", total)?;
        require!(
            block.is_power_of_two() && (Self::MIN_BLOCK_MIB..=MAX_BLOCK_MIB).contains(&block),
            "block_size_mib cannot be {block}: choose a power of two from {} to {MAX_BLOCK_MIB}",
            Self::MIN_BLOCK_MIB
        );
        require!(
            slot >= Self::MIN_SLOT_MIB && slot.is_multiple_of(block),
            "slot_size_mib cannot be {slot}: choose a multiple of the block size, {block}, that is at least {}",
            Self::MIN_SLOT_MIB
        );
        require!(
            total.is_multiple_of(slot),
            "total_size_mib cannot be {total}: choose a multiple of the slot size, {slot}"
        );
        require!(
            devices <= total / slot,
            "{total} MiB of hotplug memory cannot give {devices} devices a slot of {slot} MiB each: use fewer devices"
        );
        Ok(())
    }

    pub(crate) fn check_request(self, size: ByteSize) -> Result<(), ConfigError> {
        let (total, block) = (ByteSize::from_mib(self.total_size_mib), ByteSize::from_mib(self.block_size_mib));
        require!(
            size <= total && size.bytes().is_multiple_of(block.bytes()),
            "requested_size_mib cannot be {}: choose a multiple of {} up to {}",
            size.mib(),
            block.mib(),
            total.mib()
        );
        Ok(())
    }
}
