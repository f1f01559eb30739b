//! The rules for values.

use std::collections::HashSet;
use std::num::NonZeroUsize;

use bellows_arch::Topology;
use bellows_arch::layout::VirtioSlot;
use bellows_devices::block::VhostBlock;
use bellows_devices::net::Tap;
use bellows_devices::virtio::pci::SLOTS;
use guest_mm::{AddressSpace, ByteSize};

use super::{
    ConfigError, HotplugConfig, HugePages, IoEngine, MachineConfig, MmdsConfig, NumaConfig, Paging, PmemConfig,
    VmConfig,
};

/// For boot memory, hotplug memory and the pool, each. One KVM memory slot holds less than twice this.
pub(crate) const MAX_MIB: u64 = 4 << 20;
pub(crate) const MAX_PAGER_THREADS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MAX_HOTPLUG_DEVICES: usize = 8;
/// Linux adds memory in pieces of at most this size, and a region is aligned to no more.
const MAX_BLOCK_MIB: u64 = bellows_arch::layout::HOTPLUG_ALIGNMENT >> 20;

/// The vsock addresses that mean the host and anybody. A guest that had one could not tell itself from them.
const RESERVED_CIDS: [u32; 2] = [2, u32::MAX];
/// What IPv4 needs.
const LEAST_MTU: u16 = 68;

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

/// For a VM's id. The error says what would do.
pub(crate) fn check_name(text: &str) -> Result<String, &'static str> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let valid = (1..=64).contains(&text.len()) && text.bytes().all(allowed);
    if valid { Ok(text.into()) } else { Err("use 1 to 64 letters, digits, hyphens and underscores") }
}

/// Firecracker's API takes letters, digits and underscores, and its config file anything.
fn check_id<'a>(field: &str, id: &str, mut earlier: impl Iterator<Item = &'a String>) -> Result<(), ConfigError> {
    require!(
        !id.is_empty() && !id.contains(char::is_control),
        "{field} cannot be {id:?}: use letters, digits and underscores"
    );
    require!(earlier.all(|other| other != id), "two devices have the {field} {id}: give each its own");
    Ok(())
}

impl VmConfig {
    /// Checks every value, and opens no file.
    pub fn check(&self) -> Result<(), ConfigError> {
        self.processors()?;
        self.numa.iter().try_for_each(NumaConfig::check)?;
        self.machine.named_template()?;
        check_size("boot memory (mem_size_mib)", self.machine.mem_size_mib)?;
        require!(
            self.machine.huge_pages != HugePages::Hugetlb || self.machine.mem_size_mib.is_multiple_of(2),
            "mem_size_mib cannot be {} with 2M pages: choose a multiple of 2 MiB",
            self.machine.mem_size_mib
        );
        self.memory.pool_mib.map_or(Ok(()), |mib| check_size("the pool (pool_mib)", mib))?;
        self.check_shared_memory()?;
        require!(
            matches!(self.memory.paging, Paging::Auto | Paging::Managed | Paging::Kernel),
            "that paging follows from a restore or a fork: choose auto, managed or kernel"
        );
        self.check_limit()?;
        let (threads, most) = (self.memory.pager_threads.unwrap_or(NonZeroUsize::MIN), MAX_PAGER_THREADS);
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
        let (count, most) = (self.virtio_count(), self.most_virtio_devices());
        require!(
            count <= most,
            "a guest cannot have {count} virtio devices: leave some out, so that there are at most {most}"
        );
        if let Some(cid) = self.vsock.as_ref().map(|vsock| vsock.guest_cid) {
            require!(
                !RESERVED_CIDS.contains(&cid),
                "guest_cid cannot be {cid}, which vsock reserves: choose 3 to {}",
                u32::MAX - 1
            );
        }
        self.check_drives().and_then(|()| self.check_pmem()).and_then(|()| self.check_interfaces())
    }

    /// Nothing sees what a vhost-user back end writes to guest memory, so nothing may rely on that.
    fn check_shared_memory(&self) -> Result<(), ConfigError> {
        if self.vhost_sockets().next().is_none() {
            return Ok(());
        }
        require!(
            !self.memory.needs_a_cold_store() && self.memory.hibernate_after_s.unwrap_or(0) == 0,
            "a guest with a vhost-user drive can have no limit, pool or hibernation: leave one of them out"
        );
        require!(self.memory.paging != Paging::Managed, "a vhost-user drive needs kernel paging: leave paging out");
        require!(
            !self.balloon.is_some_and(|balloon| balloon.free_page_hinting),
            "a guest with a vhost-user drive cannot have free_page_hinting: use free_page_reporting"
        );
        let regions =
            bellows_arch::layout::ram(self.boot_size().bytes()).len() + usize::from(self.memory.pool_mib.is_some());
        let most = VhostBlock::MOST_REGIONS - regions;
        require!(
            self.hotplug_devices().get() <= most,
            "a vhost-user drive leaves room for {most} hotplug_devices: use fewer"
        );
        Ok(())
    }

    /// For a clone, which chooses its own paging, before anything is copied for it.
    pub(crate) fn check_clones_limit(&self, limit_mib: Option<u64>) -> Result<(), ConfigError> {
        let mut clone = self.clone();
        (clone.memory.limit_mib, clone.memory.paging) = (limit_mib, Paging::Auto);
        clone.check_limit()
    }

    fn check_limit(&self) -> Result<(), ConfigError> {
        let is_empty = self.cold_path.as_ref().is_some_and(|path| path.as_os_str().is_empty());
        require!(!is_empty, "cold_path is empty: name a file or a folder, or leave it out");
        let (least, most) = (AddressSpace::MIN_LIMIT.mib(), 3 * MAX_MIB);
        for (name, mib) in [("limit (limit_mib)", self.memory.limit_mib), ("share (share_mib)", self.memory.share_mib)]
        {
            let mib = mib.filter(|&mib| mib > 0).unwrap_or(least);
            require!(
                (least..=most).contains(&mib),
                "the {name} cannot be {mib} MiB: choose {least} to {most}, or 0 for none"
            );
        }
        if !self.memory.needs_a_cold_store() && self.memory.hibernate_after_s.unwrap_or(0) == 0 {
            return Ok(());
        }
        require!(
            self.memory.paging != Paging::Kernel,
            "a limit needs managed paging, and paging is kernel: leave one of them out"
        );
        require!(
            self.machine.huge_pages != HugePages::Hugetlb,
            "a limit cannot evict pages of the hugetlb pool: set huge_pages to None or Transparent"
        );
        Ok(())
    }

    /// [`Self::check`], and what holds only once all sections are there, which may come in any order.
    pub(crate) fn check_whole(&self) -> Result<(), ConfigError> {
        self.check()?;
        self.check_nodes()?;
        let is_off = !self.memory.auto_size;
        require!(
            is_off || self.hotplug.is_some(),
            "auto size needs memory to plug: give the VM a --max-memory above its --memory, or hotplug memory"
        );
        require!(
            is_off || self.has_statistics(),
            "auto size needs the guest's statistics: give the VM a balloon with a stats_polling_interval_s"
        );
        Ok(())
    }

    fn check_nodes(&self) -> Result<(), ConfigError> {
        let (nodes, mib) = (self.topology()?.nodes().get(), self.machine.mem_size_mib);
        let least = u64::from(nodes) * NumaConfig::LEAST_MIB;
        require!(
            nodes == 1 || mib >= least,
            "{mib} MiB of boot memory are too little for {nodes} NUMA nodes: give the guest at least {least}"
        );
        let devices = self.hotplug_devices().get();
        require!(
            devices.is_multiple_of(nodes as usize),
            "hotplug_devices cannot be {devices} with {nodes} NUMA nodes: choose a multiple of {nodes}, or leave it out"
        );
        Ok(())
    }

    pub(crate) fn has_statistics(&self) -> bool {
        self.balloon.is_some_and(|balloon| balloon.stats_polling_interval_s > 0)
    }

    fn check_drives(&self) -> Result<(), ConfigError> {
        for (place, drive) in self.drives.iter().enumerate() {
            let (id, earlier) = (&drive.drive_id, &self.drives[..place]);
            check_id("drive_id", id, earlier.iter().map(|other| &other.drive_id))?;
            let has_image = !drive.path_on_host.as_os_str().is_empty();
            require!(has_image || drive.socket.is_some(), "the drive {id} has no path_on_host: name its image");
            let is_ours =
                has_image || drive.is_read_only || drive.rate_limiter.is_some() || drive.io_engine != IoEngine::Sync;
            require!(
                drive.socket.is_none() || !is_ours,
                "the drive {id} is its vhost-user back end's to serve: leave path_on_host, is_read_only, io_engine and rate_limiter out"
            );
            require!(
                drive.socket.is_none() || earlier.iter().all(|other| other.socket != drive.socket),
                "the socket of {id} is another drive's too: give each its own"
            );
            let root = earlier.iter().find(|other| other.is_root_device && drive.is_root_device);
            require!(
                root.is_none(),
                "the drive {id} would be a second root device: set is_root_device on one drive only"
            );
            let is_word =
                |uuid: &String| !uuid.is_empty() && uuid.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"');
            require!(
                !drive.is_root_device || drive.partuuid.as_ref().is_none_or(is_word),
                "the partuuid of {id} is no single word: use what blkid shows"
            );
        }
        Ok(())
    }

    fn check_pmem(&self) -> Result<(), ConfigError> {
        let mut has_root = self.drives.iter().any(|drive| drive.is_root_device);
        for (place, PmemConfig { id, path_on_host, root_device, .. }) in self.pmem.iter().enumerate() {
            check_id("id", id, self.pmem[..place].iter().map(|other| &other.id))?;
            require!(!path_on_host.as_os_str().is_empty(), "the pmem device {id} has no path_on_host: name its image");
            require!(
                !(*root_device && has_root),
                "the pmem device {id} would be a second root device: leave root_device out"
            );
            has_root |= root_device;
        }
        Ok(())
    }

    fn check_mmds(&self, mmds: &MmdsConfig) -> Result<(), ConfigError> {
        let address = mmds.options().address;
        require!(
            matches!(address.octets(), [169, 254, 1..=254, _]),
            "the ipv4_address of MMDS cannot be {address}: choose 169.254.1.0 to 169.254.254.255"
        );
        require!(!mmds.network_interfaces.is_empty(), "MMDS has no network_interfaces: name at least one");
        for id in &mmds.network_interfaces {
            let exists = self.network_interfaces.iter().any(|interface| interface.iface_id == *id);
            require!(exists, "there is no network interface {id:?} for MMDS: add it first");
        }
        Ok(())
    }

    fn check_interfaces(&self) -> Result<(), ConfigError> {
        self.mmds.iter().try_for_each(|mmds| self.check_mmds(mmds))?;
        for (place, interface) in self.network_interfaces.iter().enumerate() {
            let (id, tap, earlier) = (&interface.iface_id, &interface.host_dev_name, &self.network_interfaces[..place]);
            check_id("iface_id", id, earlier.iter().map(|other| &other.iface_id))?;
            let most = Tap::LONGEST_NAME;
            require!(
                (1..=most).contains(&tap.len()),
                "host_dev_name cannot be {tap:?}: a tap's name has 1 to {most} bytes"
            );
            require!(
                earlier.iter().all(|other| other.host_dev_name != *tap),
                "two interfaces use the tap {tap}: give each its own"
            );
            require!(
                interface.publish.is_empty() || interface.is_on_passt(),
                "the interface {id} is on a tap, and only passt publishes ports: leave publish out"
            );
            let mut ports = HashSet::new();
            if let Some(twice) = interface.publish.iter().find(|port| !ports.insert(port.host_port)) {
                return Err(ConfigError::Value(format!("the host's port {} is published twice", twice.host_port)));
            }
            let mac = interface.guest_mac.filter(|&mac| earlier.iter().any(|other| other.guest_mac == Some(mac)));
            require!(mac.is_none(), "the guest_mac of {id} is in use already: choose another");
            let mtu = interface.mtu.unwrap_or(LEAST_MTU);
            require!(mtu >= LEAST_MTU, "mtu cannot be {mtu}: choose {LEAST_MTU} to 65535");
        }
        Ok(())
    }

    pub(crate) fn most_virtio_devices(&self) -> usize {
        if self.pci { SLOTS - 1 } else { VirtioSlot::all().count() }
    }

    pub(crate) fn virtio_count(&self) -> usize {
        let single = [self.balloon.is_some(), self.has_vsock_device(), self.entropy.is_some()].map(usize::from);
        let several = [
            self.drives.len(),
            self.pmem.len(),
            self.network_interfaces.len(),
            self.hotplug.map_or(0, |_| self.hotplug_devices().get()),
        ];
        single.into_iter().chain(several).sum()
    }

    pub(crate) fn topology(&self) -> Result<Topology, ConfigError> {
        Ok(self.processors()?.with_nodes(self.nodes())?)
    }

    /// As if there were one node.
    fn processors(&self) -> Result<Topology, ConfigError> {
        let MachineConfig { vcpu_count, smt, .. } = self.machine;
        Ok(match self.vcpu_hotplug {
            Some(hotplug) => Topology::with_hotplug(vcpu_count, hotplug.max_vcpu_count, smt)?,
            None => Topology::new(vcpu_count, smt)?,
        })
    }

    pub(crate) fn hotplug_devices(&self) -> NonZeroUsize {
        self.memory.hotplug_devices.unwrap_or(self.nodes().try_into().expect("the host has 64 bits"))
    }
}

impl NumaConfig {
    fn check(&self) -> Result<(), ConfigError> {
        let (count, bound, most) = (self.stated_count().unwrap_or(1), self.host_nodes.len(), Self::MAX_NODES);
        require!((1..=most).contains(&count), "a guest cannot have {count} NUMA nodes: choose 1 to {most}");
        require!(
            bound == 0 || bound == count as usize,
            "the guest's NUMA nodes number {count}, and its host nodes {bound}: name one for each, or none"
        );
        Ok(())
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
