//! Lays a configuration's memory out, and builds the address space.

use std::num::NonZeroUsize;
use std::sync::Arc;

use bellows_arch::layout;
use bellows_confine::roles::{self, Role};
use bellows_devices::Observer;
use bellows_devices::arena_calls::ArenaCalls;
use bellows_devices::mem::split;
use bellows_devices::virtio::Memory;
use guest_mm::{AddressSpace, ArenaId, ByteSize, Gpa, PageRange, PageSize, Region, RegionKind};

use super::Exit;
use super::control::Control;
use crate::Error;
use crate::config::{HugePages, MAX_PAGER_THREADS, Paging, VmConfig};

/// Boot memory, and above it one region for each hotplug device, and then the pool. The config must
/// have been checked.
pub(crate) fn regions(config: &VmConfig) -> Vec<Region> {
    let range = |at, size| PageRange::new(Gpa::new(at), size).expect("the sizes were checked");
    let ram = layout::ram(config.boot_size().bytes());
    let mut next = ram.iter().map(|ram| ram.end).fold(layout::DEVICE_GAP.end, u64::max);
    let mut regions: Vec<_> = ram
        .into_iter()
        .map(|ram| Region { range: range(ram.start, ByteSize::new(ram.end - ram.start)), kind: RegionKind::Ram })
        .collect();
    if let Some(hotplug) = config.hotplug {
        let slot = ByteSize::from_mib(hotplug.slot_size_mib);
        for size in split(ByteSize::from_mib(hotplug.total_size_mib), slot, config.hotplug_devices()) {
            let range = range(next.next_multiple_of(layout::HOTPLUG_ALIGNMENT), size);
            regions.push(Region { range, kind: RegionKind::Hotplug { slot } });
            next = range.end().get();
        }
    }
    if let Some(mib) = config.memory.pool_mib {
        let range = range(next.next_multiple_of(layout::HOTPLUG_ALIGNMENT), ByteSize::from_mib(mib));
        regions.push(Region { range, kind: RegionKind::Pool });
    }
    regions
}

/// As first found, since a confined process cannot read its cgroup's limit.
pub(crate) fn host_cores() -> NonZeroUsize {
    guest_mm::Config::default_pager_threads(NonZeroUsize::MAX)
}

type Adjustment = Box<dyn FnOnce(&mut guest_mm::Config) + Send>;

/// What a stress run or a benchmark changes about a VM's memory.
#[derive(Default)]
pub(crate) struct Instruments {
    pub(crate) adjust: Option<Adjustment>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

/// The address space, and the arenas that are left for device threads after the vCPUs' own.
pub(super) struct Arenas {
    pub(super) space: Arc<AddressSpace>,
    pub(super) regions: Vec<Region>,
    /// Of the arenas that have been handed out.
    pub(super) names: Vec<String>,
    count: NonZeroUsize,
    control: Arc<Control>,
    observer: Option<Arc<dyn Observer>>,
}

fn stop_on_failure(control: &Arc<Control>) -> impl Fn(guest_mm::Error) + Send + Sync + 'static {
    let control = control.clone();
    move |error| control.end(Exit::Failed(error.into()))
}

impl Arenas {
    pub(super) fn new(
        config: &VmConfig,
        regions: Vec<Region>,
        file_window: Option<PageRange>,
        instruments: Instruments,
        control: &Arc<Control>,
    ) -> Result<Self, Error> {
        let topology = config.topology()?;
        // Each virtio device has one, and so have free page reports, and with PCI each queue's number.
        let reports = config.balloon.is_some_and(|balloon| balloon.free_page_reporting);
        let lanes = if config.pci { config.lanes() } else { 0 };
        let arenas = topology.count().saturating_add(config.virtio_count() + usize::from(reports) + lanes);
        let mut settings = guest_mm::Config::new(regions, arenas);
        (settings.file_window, settings.is_shared) = (file_window, config.vhost_sockets().next().is_some());
        settings.bindings = super::nodes::bindings(config, &settings.regions)?;
        settings.index = config.memory.index;
        settings.paging = match config.memory.paging {
            Paging::Managed => Some(guest_mm::Paging::Managed),
            Paging::Kernel => Some(guest_mm::Paging::Kernel),
            _ => None,
        };
        settings.track_dirty = config.machine.track_dirty_pages;
        settings.page_size = match config.machine.huge_pages {
            HugePages::None => PageSize::Adaptive,
            // Firecracker takes it for advice.
            HugePages::Transparent if !guest_mm::Features::probe().huge_pages => {
                tracing::warn!(
                    "huge_pages has no effect, since this host gives no transparent ones; see `bellows doctor`"
                );
                PageSize::Adaptive
            }
            HugePages::Transparent => PageSize::Transparent,
            HugePages::Hugetlb => PageSize::Hugetlb,
        };
        settings.pager_threads =
            Some(config.memory.pager_threads.unwrap_or(topology.count().min(host_cores()).min(MAX_PAGER_THREADS)));
        settings.on_pager_start = || roles::assume(Role::Paging);
        settings.on_reclaimer_start = || roles::assume_on_call(Role::Paging);
        settings.on_evictor_start = || roles::assume(Role::Evict);
        if let Some(adjust) = instruments.adjust {
            adjust(&mut settings);
        }
        let space = AddressSpace::new(&settings, stop_on_failure(control))?;
        if let Some(cause) = space.fallback_cause() {
            let mode = if space.paging() == guest_mm::Paging::Kernel { "kernel" } else { "file" };
            tracing::warn!("using {mode} paging, since no userfaultfd can be opened: {cause}; see `bellows doctor`");
        }
        Ok(Self {
            space: Arc::new(space),
            regions: settings.regions,
            names: (0..topology.count().get()).map(|vcpu| format!("vcpu {vcpu}")).collect(),
            count: arenas,
            control: control.clone(),
            observer: instruments.observer,
        })
    }

    fn memory(&self, arena: usize) -> Memory {
        Memory::new(self.space.clone(), ArenaId(arena), stop_on_failure(&self.control))
            .observed_by(self.observer.clone())
    }

    pub(super) fn next(&mut self, name: impl Into<String>) -> Memory {
        assert!(self.names.len() < self.count.get(), "every device's thread was counted");
        self.names.push(name.into());
        self.memory(self.names.len() - 1)
    }

    pub(super) fn of_vcpu(&self, vcpu: u32) -> Memory {
        self.memory(vcpu as usize)
    }

    /// A vCPU's own doorbell, if there is a pool.
    pub(super) fn calls(&self, vcpu: u32) -> Option<ArenaCalls> {
        let pool = self.regions.iter().find(|region| region.kind == RegionKind::Pool)?;
        Some(ArenaCalls::new(self.of_vcpu(vcpu), self.regions[0].range, pool.range))
    }
}
