//! Builds the devices, and wires them to KVM and the buses.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bellows_agent::protocol::ROOM;
use bellows_arch::layout::{self, Irq, VirtioSlot};
use bellows_devices::balloon::{self, Balloon};
use bellows_devices::block::{self, Block, Disk};
use bellows_devices::entropy::Entropy;
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::mmds::{Mmds, Store};
use bellows_devices::net::{self, Net};
use bellows_devices::pmem::Pmem;
use bellows_devices::virtio::{Device, Interrupt, Memory, Mmio};
use bellows_devices::vsock::Vsock;
use bellows_devices::{Bus, Keyboard, Output, Serial};
use guest_mm::{ByteSize, FileRegion, RegionKind};
use kvm_ioctls::{IoEventAddress, VmFd};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::control::Control;
use super::job::{Ports, Streams};
use super::memory::Arenas;
use super::power::Switch;
use super::sizing::RoomPort;
use super::{Backends, Exit, statistics_interval};
use crate::config::*;
use crate::resources::Resources;

/// A virtio device, and its place in the metrics.
#[derive(Clone)]
pub(super) struct Attached {
    pub(super) device: Arc<dyn Device>,
    pub(super) transport: Arc<Mmio>,
    pub(super) section: &'static str,
    pub(super) id: Option<String>,
}

pub(super) struct Devices {
    pub(super) serial: Arc<Serial>,
    pub(super) keyboard: Arc<Keyboard>,
    pub(super) balloon: Option<Arc<Balloon>>,
    pub(super) hotplug: Option<Hotplug>,
    pub(super) room: Arc<RoomPort>,
    pub(super) disks: BTreeMap<String, Arc<Block>>,
    pub(super) pmem: BTreeMap<String, Arc<Pmem>>,
    pub(super) interfaces: BTreeMap<String, Arc<Net>>,
    pub(super) metadata: Arc<Store>,
    pub(super) mmds: Option<Arc<Mmds>>,
    pub(super) vsock: Option<Arc<Vsock>>,
    pub(super) virtio: Vec<Attached>,
}

impl Devices {
    pub(super) fn slots(&self) -> Vec<VirtioSlot> {
        VirtioSlot::all().take(self.virtio.len()).collect()
    }

    /// Puts the virtio devices on the `bus` of the vCPU that has `memory`.
    pub(super) fn attach_for(&self, memory: &Memory, bus: &mut Bus) {
        for (slot, attached) in VirtioSlot::all().zip(&self.virtio) {
            let start = slot.address().0;
            bus.insert(start..start + VirtioSlot::SIZE, Arc::new(attached.transport.clone().for_vcpu(memory.clone())));
        }
    }
}

pub(super) struct Wiring<'a> {
    resources: &'static dyn Resources,
    machine: &'a VmFd,
    control: &'a Arc<Control>,
    arenas: &'a mut Arenas,
    pub(super) ports: Bus,
    virtio: Vec<Attached>,
}

impl<'a> Wiring<'a> {
    pub(super) fn new(
        resources: &'static dyn Resources,
        machine: &'a VmFd,
        control: &'a Arc<Control>,
        arenas: &'a mut Arenas,
    ) -> Self {
        Self { resources, machine, control, arenas, ports: Bus::default(), virtio: Vec::new() }
    }

    fn line(&self, irq: Irq) -> io::Result<EventFd> {
        let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        self.machine.register_irqfd(&line, irq.get())?;
        Ok(line)
    }

    /// Gives a device the next slot, and an arena.
    fn attach<D: Device + 'static>(
        &mut self,
        section: &'static str,
        id: Option<&str>,
        build: impl FnOnce(Memory, Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<Arc<D>> {
        let slot = VirtioSlot::all().nth(self.virtio.len()).expect("the devices were counted");
        let line = self.line(slot.irq())?;
        let twins = self.virtio.iter().filter(|other| other.section == section).count();
        let name = match id {
            Some(id) => format!("{section} {id}"),
            None if section == "memory_hotplug" => format!("hotplug {twins}"),
            None => section.into(),
        };
        let (transport, device) = Mmio::new(line, |interrupt| build(self.arenas.next(name), interrupt))?;
        let (transport, start) = (Arc::new(transport), slot.address().0);
        for (queue, doorbell) in transport.doorbells() {
            self.machine.register_ioevent(doorbell, &IoEventAddress::Mmio(start + Mmio::DOORBELL_OFFSET), queue)?;
        }
        self.virtio.push(Attached { device: device.clone(), transport, section, id: id.map(Into::into) });
        Ok(device)
    }

    /// `disks` are the images of `config.drives`.
    pub(super) fn build(
        &mut self,
        config: &VmConfig,
        disks: Vec<Disk>,
        backends: &Backends,
        console: Arc<Output>,
        metadata: Arc<Store>,
        job: Option<&Arc<Ports>>,
    ) -> io::Result<Devices> {
        let serial = Arc::new(Serial::new(self.line(layout::SERIAL_IRQ)?, console));
        config.serial.as_ref().and_then(|section| section.rate_limiter).inspect(|bucket| serial.limit(bucket.rate()));
        self.ports.insert(layout::SERIAL_PORTS, serial.clone());
        let control = self.control.clone();
        let keyboard = Arc::new(Keyboard::new(self.line(layout::KEYBOARD_IRQ)?, move || control.end(Exit::Reboot)));
        self.ports.insert(layout::KEYBOARD_PORTS, keyboard.clone());
        self.ports.insert(layout::SLEEP_PORT..layout::SLEEP_PORT + 1, Arc::new(Switch(self.control.clone())));
        let room = Arc::new(RoomPort::new(config.memory.auto_size));
        self.ports.insert(ROOM..ROOM + 4, room.clone());

        // Those that a guest needs most come first, since one with `noapic` has only lines up to 15.
        let mut drives = Vec::from_iter(config.drives.iter().zip(disks));
        drives.sort_by_key(|(section, _)| !section.is_root_device);
        let disks = drives.into_iter().map(|(section, disk)| self.disk(section, disk)).collect::<io::Result<_>>()?;
        let files = config.pmem.iter().zip(self.arenas.files.clone());
        let pmem = files.map(|(section, file)| self.pmem(section, file)).collect::<io::Result<_>>()?;
        let mmds = config.mmds.as_ref().map(|section| Mmds::new(metadata.clone(), section.options()).map(Arc::new));
        let mmds = mmds.transpose()?;
        let serves = |id| config.mmds.as_ref().is_some_and(|section| section.network_interfaces.contains(id));
        let interfaces = config
            .network_interfaces
            .iter()
            .map(|section| self.interface(section, backends, mmds.clone().filter(|_| serves(&section.iface_id))))
            .collect::<io::Result<_>>()?;
        let vsock = config.has_vsock_device().then(|| self.vsock(config.vsock.as_ref(), backends, job)).transpose()?;
        let limits = config.entropy.map(|section| RateLimiter::limits(section.rate_limiter));
        limits.map(|limits| self.attach("entropy", None, |memory, _| Entropy::new(limits, memory))).transpose()?;
        let balloon = config.balloon.map(|section| self.balloon(section)).transpose()?;
        let hotplug = config.hotplug.map(|section| self.hotplug(section)).transpose()?;
        Ok(Devices {
            serial,
            keyboard,
            balloon,
            hotplug,
            room,
            disks,
            pmem,
            interfaces,
            metadata,
            mmds,
            vsock,
            virtio: std::mem::take(&mut self.virtio),
        })
    }

    fn disk(&mut self, section: &DriveConfig, disk: Disk) -> io::Result<(String, Arc<Block>)> {
        let (id, mut options) = (&section.drive_id, block::Options::default());
        if disk.spare_bytes() > 0 {
            tracing::warn!(
                "disk {id}: the guest cannot see its last {} bytes, which are no whole sector",
                disk.spare_bytes()
            );
        }
        options.read_only = section.is_read_only;
        options.flushes = section.cache_type == CacheType::Writeback;
        options.asynchronous = section.io_engine == IoEngine::Async;
        options.limits = RateLimiter::limits(section.rate_limiter);
        Ok((id.clone(), self.attach("block", Some(id), |memory, line| Block::new(id, disk, options, memory, line))?))
    }

    fn pmem(&mut self, section: &PmemConfig, region: FileRegion) -> io::Result<(String, Arc<Pmem>)> {
        let (id, written) = (&section.id, region.is_writable.then_some(region.file));
        let limits = RateLimiter::limits(section.rate_limiter);
        Ok((
            id.clone(),
            self.attach("pmem", Some(id), |memory, _| Pmem::new(id, region.range, written, limits, memory))?,
        ))
    }

    fn interface(
        &mut self,
        section: &NetworkConfig,
        backends: &Backends,
        mmds: Option<Arc<Mmds>>,
    ) -> io::Result<(String, Arc<Net>)> {
        let (id, tap, mut options) =
            (&section.iface_id, backends.tap(&section.host_dev_name)?, net::Options::default());
        (options.mac, options.mtu) = (section.guest_mac.map(|mac| mac.0), section.mtu);
        options.is_on_passt = section.is_on_passt();
        options.receive_limits = RateLimiter::limits(section.rx_rate_limiter);
        options.send_limits = RateLimiter::limits(section.tx_rate_limiter);
        let build = |memory, line| Net::new(id, tap, options, memory, line).map(|net| net.with_mmds(mmds));
        Ok((id.clone(), self.attach("net", Some(id), build)?))
    }

    /// Without a `section` it serves the agent alone.
    fn vsock(
        &mut self,
        section: Option<&VsockConfig>,
        backends: &Backends,
        job: Option<&Arc<Ports>>,
    ) -> io::Result<Arc<Vsock>> {
        let (listener, path) = (backends.vsock()?, section.map(|section| section.uds_path.clone()));
        let (resources, streams) = (self.resources, Streams::start(job)?);
        let connect = move |port| {
            let of_the_user = || resources.connect(path.as_ref().ok_or(io::ErrorKind::ConnectionRefused)?, port);
            streams.connect(port).unwrap_or_else(of_the_user)
        };
        let guest_cid = section.map_or(VsockConfig::new("").guest_cid, |section| section.guest_cid);
        self.attach("vsock", None, |memory, _| Vsock::new(guest_cid, listener, connect, memory))
    }

    fn balloon(&mut self, section: BalloonConfig) -> io::Result<Arc<Balloon>> {
        let mut options = balloon::Options::default();
        options.target = ByteSize::from_mib(section.amount_mib);
        options.deflate_on_oom = section.deflate_on_oom;
        options.statistics_interval = statistics_interval(section.stats_polling_interval_s);
        options.hinting = section.free_page_hinting;
        options.reporting = section.free_page_reporting.then(|| self.arenas.next("page reports"));
        self.attach("balloon", None, |memory, line| Balloon::new(options, memory, line))
    }

    fn hotplug(&mut self, section: HotplugConfig) -> io::Result<Hotplug> {
        let block = ByteSize::from_mib(section.block_size_mib);
        let regions =
            self.arenas.regions.clone().into_iter().filter(|region| matches!(region.kind, RegionKind::Hotplug { .. }));
        let devices = regions.map(|region| {
            self.attach("memory_hotplug", None, |memory, line| Mem::new(region.range, block, memory, line))
        });
        Ok(Hotplug::new(devices.collect::<io::Result<_>>()?, ByteSize::from_mib(section.slot_size_mib)))
    }
}
