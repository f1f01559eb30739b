//! Builds the devices, and wires them to KVM and the buses.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bellows_agent::protocol::ROOM;
use bellows_arch::layout;
use bellows_devices::balloon::{self, Balloon};
use bellows_devices::block::{self, Block, Disk, VhostBlock};
use bellows_devices::entropy::Entropy;
use bellows_devices::io_apic::IoApic;
use bellows_devices::mem::{Hotplug, Mem};
use bellows_devices::mmds::{Mmds, Store};
use bellows_devices::net::{self, Net, Tap};
use bellows_devices::pmem::Pmem;
use bellows_devices::virtio::{Device, Interrupt, Memory};
use bellows_devices::vsock::Vsock;
use bellows_devices::{Bus, Keyboard, Output, Serial, VcpuHotplug};
use guest_mm::{ByteSize, Region, RegionKind};
use kvm_ioctls::VmFd;

use super::control::Control;
use super::interrupts::Routes;
use super::job::{Ports, Streams};
use super::machine::Machine;
use super::memory::Arenas;
use super::pmem::MappedFile;
use super::power::Switch;
use super::sizing::RoomPort;
use super::virtio::{Section, Virtio, line};
use super::{Backends, Exit, statistics_interval};
use crate::config::*;
use crate::resources::{Link, Resources};

pub(super) struct Devices {
    pub(super) serial: Arc<Serial>,
    pub(super) keyboard: Arc<Keyboard>,
    /// Present unless KVM has one.
    pub(super) io_apic: Option<Arc<IoApic>>,
    pub(super) vcpu_hotplug: Option<Arc<VcpuHotplug>>,
    pub(super) balloon: Option<Arc<Balloon>>,
    pub(super) hotplug: Option<Hotplug>,
    pub(super) room: Arc<RoomPort>,
    pub(super) metadata: Arc<Store>,
    pub(super) mmds: Option<Arc<Mmds>>,
    pub(super) vsock: Option<Arc<Vsock>>,
    pub(super) virtio: Arc<Virtio>,
    /// With PCI, one for each queue's number. Every queue that has no arena of its own uses that of its number.
    lanes: Vec<Memory>,
}

/// What a VM's devices are built on.
pub(super) struct Parts<'a> {
    pub(super) resources: &'static dyn Resources,
    pub(super) machine: &'a Machine,
    pub(super) control: &'a Arc<Control>,
    /// The images of the drives that have one.
    pub(super) disks: Vec<Disk>,
    pub(super) pmem: &'a [Arc<MappedFile>],
    pub(super) backends: &'a Backends,
    pub(super) console: Arc<Output>,
    pub(super) metadata: Arc<Store>,
    pub(super) job: Option<&'a Arc<Ports>>,
    /// The PCI slots of a saved VM's.
    pub(super) slots: Vec<u8>,
}

impl Devices {
    /// For a device that comes while the guest runs.
    pub(super) fn wiring(&self) -> Wiring<'_> {
        Wiring { virtio: &self.virtio, lanes: &self.lanes, arenas: None, slots: Vec::new().into_iter() }
    }

    /// Also returns the ports that all vCPUs have in common.
    pub(super) fn new(config: &VmConfig, arenas: &mut Arenas, parts: Parts<'_>) -> io::Result<(Self, Bus)> {
        let Parts { resources, machine, control, disks, pmem, backends, console, metadata, job, slots } = parts;
        let io_apic =
            (!machine.has_kvms_chipset()).then(|| Arc::new(IoApic::new(Arc::new(Routes(machine.fd.clone())))));
        let (machine, mut ports) = (&machine.fd, Bus::default());
        let serial = Arc::new(Serial::new(line(machine, layout::SERIAL_IRQ)?, console));
        config.serial.as_ref().and_then(|section| section.rate_limiter).inspect(|bucket| serial.limit(bucket.rate()));
        ports.insert(layout::SERIAL_PORTS, serial.clone());
        let ended = control.clone();
        let keyboard = Arc::new(Keyboard::new(line(machine, layout::KEYBOARD_IRQ)?, move || ended.end(Exit::Reboot)));
        ports.insert(layout::KEYBOARD_PORTS, keyboard.clone());
        ports.insert(layout::SLEEP_PORT..layout::SLEEP_PORT + 1, Arc::new(Switch(control.clone())));
        let room = Arc::new(RoomPort::new(config.memory.auto_size));
        ports.insert(ROOM..ROOM + 4, room.clone());

        let vcpu_hotplug = config.vcpu_hotplug.map(|_| vcpu_hotplug(config, machine, control.clone())).transpose()?;
        vcpu_hotplug.iter().for_each(|it| ports.insert(layout::VCPU_HOTPLUG_PORTS, it.clone()));

        let virtio = Arc::new(Virtio::new(machine.clone(), config.pci)?);
        let lanes =
            Vec::from_iter((0..config.lanes()).filter(|_| config.pci).map(|it| arenas.next(format!("queue {it}"))));
        let reports = config.balloon.filter(|it| it.free_page_reporting).map(|_| arenas.next("page reports"));
        let regions = arenas.regions.clone();
        let mut wiring = Wiring { virtio: &virtio, lanes: &lanes, arenas: Some(arenas), slots: slots.into_iter() };
        let mut disks = disks.into_iter();
        let mut drives =
            Vec::from_iter(config.drives.iter().map(|it| (it, it.socket.is_none().then(|| disks.next()).flatten())));
        drives.sort_by_key(|(section, _)| !section.is_root_device);
        for (section, disk) in drives {
            match (disk, &section.socket) {
                (Some(disk), _) => wiring.disk(section, disk)?,
                (None, socket) => wiring
                    .vhost_disk(section, backends.back_ends[socket.as_ref().expect("it has no image")].try_clone()?)?,
            }
        }
        config.pmem.iter().zip(pmem).try_for_each(|(section, file)| wiring.pmem(section, file))?;
        let mmds = config.mmds.as_ref().map(|section| Mmds::new(metadata.clone(), section.options()).map(Arc::new));
        let mmds = mmds.transpose()?;
        let serves = |id| config.mmds.as_ref().is_some_and(|section| section.network_interfaces.contains(id));
        for section in &config.network_interfaces {
            wiring.interface(
                section,
                &backends.links[&section.host_dev_name],
                mmds.clone().filter(|_| serves(&section.iface_id)),
            )?;
        }
        let vsock = config
            .has_vsock_device()
            .then(|| wiring.vsock(config.vsock.as_ref(), backends, job, resources))
            .transpose()?;
        let limits = config.entropy.map(|section| RateLimiter::limits(section.rate_limiter));
        limits
            .map(|limits| wiring.attach(Section::Entropy, None, |memory, _| Entropy::new(limits, memory)))
            .transpose()?;
        let balloon = config.balloon.map(|section| wiring.balloon(section, reports)).transpose()?;
        let hotplug = config.hotplug.map(|section| wiring.hotplug(config, section, &regions)).transpose()?;
        Ok((
            Self {
                serial,
                keyboard,
                io_apic,
                vcpu_hotplug,
                balloon,
                hotplug,
                room,
                metadata,
                mmds,
                vsock,
                virtio,
                lanes,
            },
            ports,
        ))
    }
}

fn vcpu_hotplug(config: &VmConfig, machine: &VmFd, control: Arc<Control>) -> io::Result<Arc<VcpuHotplug>> {
    let (count, most, line) =
        (config.machine.vcpu_count, config.most_vcpus(), line(machine, layout::VCPU_HOTPLUG_IRQ)?);
    Ok(VcpuHotplug::new(count, most, line, move |unplugged| control.set_unplugged(unplugged)).into())
}

/// Builds virtio devices.
pub(super) struct Wiring<'a> {
    virtio: &'a Virtio,
    lanes: &'a [Memory],
    /// `None` once the VM has been built.
    arenas: Option<&'a mut Arenas>,
    slots: std::vec::IntoIter<u8>,
}

impl Wiring<'_> {
    /// Gives a device its place, and an arena.
    fn attach<D: Device>(
        &mut self,
        section: Section,
        id: Option<&str>,
        build: impl FnOnce(Memory, Arc<Interrupt>) -> io::Result<D>,
    ) -> io::Result<Arc<D>> {
        let name = match section {
            Section::Hotplug => format!("hotplug {}", self.virtio.count(section)),
            _ => section.name_with(id),
        };
        let memory = self.arenas.as_mut().map_or_else(|| self.lanes[0].clone(), |arenas| arenas.next(name));
        self.virtio.attach((section, id), self.slots.next(), |interrupt| build(memory, interrupt))
    }

    fn further_lanes(&self) -> Vec<Memory> {
        self.lanes.iter().skip(1).cloned().collect()
    }

    pub(super) fn disk(&mut self, section: &DriveConfig, disk: Disk) -> io::Result<()> {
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
        if self.arenas.is_none() && std::mem::take(&mut options.asynchronous) {
            tracing::warn!(
                "disk {id}: each queue serves one request at a time, since a running monitor can make no io_uring"
            );
        }
        let lanes = self.further_lanes();
        let build = |memory, interrupt| Block::new(id, disk, options, memory, interrupt)?.with_lanes(lanes);
        self.attach(Section::Block, Some(id), build).map(drop)
    }

    pub(super) fn vhost_disk(&mut self, section: &DriveConfig, socket: UnixStream) -> io::Result<()> {
        let (id, offer) = (&section.drive_id, (self.lanes.len(), section.cache_type == CacheType::Writeback));
        self.attach(Section::Block, Some(id), |memory, interrupt| VhostBlock::new(id, socket, offer, memory, interrupt))
            .map(drop)
    }

    pub(super) fn pmem(&mut self, section: &PmemConfig, file: &MappedFile) -> io::Result<()> {
        let (id, written) = (&section.id, (!section.read_only).then(|| file.image.file.clone()));
        let limits = RateLimiter::limits(section.rate_limiter);
        self.attach(Section::Pmem, Some(id), |memory, _| Pmem::new(id, file.range, written, limits, memory)).map(drop)
    }

    pub(super) fn interface(
        &mut self,
        section: &NetworkConfig,
        link: &Link,
        mmds: Option<Arc<Mmds>>,
    ) -> io::Result<()> {
        let (id, lanes, mut options) = (&section.iface_id, self.further_lanes(), net::Options::default());
        let taps = link.queues.iter().map(|queue| queue.try_clone().map(Tap::from)).collect::<io::Result<_>>()?;
        (options.mac, options.mtu) = (section.guest_mac.map(|mac| mac.0), section.mtu);
        options.is_on_passt = section.is_on_passt();
        options.receive_limits = RateLimiter::limits(section.rx_rate_limiter);
        options.send_limits = RateLimiter::limits(section.tx_rate_limiter);
        let build = |memory, interrupt| {
            Net::with_lanes(id, taps, options, [vec![memory], lanes].concat(), interrupt).map(|net| net.with_mmds(mmds))
        };
        self.attach(Section::Net, Some(id), build).map(drop)
    }

    /// Without a `section` it serves the agent alone.
    fn vsock(
        &mut self,
        section: Option<&VsockConfig>,
        backends: &Backends,
        job: Option<&Arc<Ports>>,
        resources: &'static dyn Resources,
    ) -> io::Result<Arc<Vsock>> {
        let (listener, path) = (backends.vsock()?, section.map(|section| section.uds_path.clone()));
        let streams = Streams::start(job)?;
        let connect = move |port| {
            let of_the_user = || resources.connect(path.as_ref().ok_or(io::ErrorKind::ConnectionRefused)?, port);
            streams.connect(port).unwrap_or_else(of_the_user)
        };
        let guest_cid = section.map_or(VsockConfig::new("").guest_cid, |section| section.guest_cid);
        self.attach(Section::Vsock, None, |memory, _| Vsock::new(guest_cid, listener, connect, memory))
    }

    fn balloon(&mut self, section: BalloonConfig, reports: Option<Memory>) -> io::Result<Arc<Balloon>> {
        let mut options = balloon::Options::default();
        options.target = ByteSize::from_mib(section.amount_mib);
        options.deflate_on_oom = section.deflate_on_oom;
        options.statistics_interval = statistics_interval(section.stats_polling_interval_s);
        options.hinting = section.free_page_hinting;
        options.reporting = reports;
        self.attach(Section::Balloon, None, |memory, line| Balloon::new(options, memory, line))
    }

    fn hotplug(&mut self, config: &VmConfig, section: HotplugConfig, regions: &[Region]) -> io::Result<Hotplug> {
        let block = ByteSize::from_mib(section.block_size_mib);
        let regions = regions.iter().filter(|region| matches!(region.kind, RegionKind::Hotplug { .. }));
        let devices = (0..).zip(regions).map(|(number, region)| {
            let node = (config.nodes().get() > 1).then(|| config.node_of_hotplug(number) as u16);
            self.attach(Section::Hotplug, None, |memory, line| {
                Ok(Mem::new(region.range, block, memory, line)?.on_node(node))
            })
        });
        Ok(Hotplug::new(devices.collect::<io::Result<_>>()?, ByteSize::from_mib(section.slot_size_mib)))
    }
}
