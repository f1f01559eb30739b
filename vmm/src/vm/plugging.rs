//! Adding disks, pmem and network interfaces to a VM with PCI, and removing them.
//!
//! Each change has the history, so no save, fork or rollback meets half of one. A device goes only once no driver has it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_devices::block::Block;
use bellows_devices::virtio::pci::PciBus;

use super::io::unknown;
use super::pmem::{self, MappedFile};
use super::virtio::{Attached, Place, Section};
use super::{Vm, memory};
use crate::Error;
use crate::config::{ConfigError, DriveConfig, NetworkConfig, PmemConfig, VmConfig};
use crate::error::host_call;

/// How long the guest gets to let go of a device. Linux first writes what it has cached for it.
const EJECTION: Duration = Duration::from_secs(10);
const UNBUILT: &str = "set up the device";

fn refusal(flaw: impl Into<String>) -> Error {
    ConfigError::Value(flaw.into()).into()
}

fn check_no_root(is_root: bool) -> Result<(), Error> {
    if is_root { Err(refusal("a root device cannot come or go while the guest runs")) } else { Ok(()) }
}

impl Vm {
    fn change_devices(&self, change: impl FnOnce(&PciBus) -> Result<(), Error>) -> Result<(), Error> {
        let no_bus = || refusal("devices come and go only on PCI, which this VM lacks: start it with --enable-pci");
        let (pci, _turn) = (self.devices.virtio.pci.as_ref().ok_or_else(no_bus)?, self.plugging.lock());
        let _no_copy = self.history()?;
        change(pci)
    }

    /// `enter` puts the device into a configuration. `attach` builds it, or else leaves nothing behind.
    fn add(
        &self,
        (section, id): (Section, &str),
        enter: impl Fn(&mut VmConfig),
        attach: impl FnOnce(&VmConfig) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.change_devices(|pci| {
            let mut config = self.config();
            enter(&mut config);
            config.check().map_err(Error::from).and_then(|()| attach(&config))?;
            enter(&mut self.config.lock());
            if let Place::Pci(slot, _) = self.devices.virtio.of_section(section)[id].place {
                pci.hotplug().announce(slot);
            }
            Ok(())
        })
    }

    /// Gives a guest with PCI a further disk.
    pub fn add_drive(&self, drive: &DriveConfig) -> Result<(), Error> {
        let (id, mut wiring) = (&drive.drive_id, self.devices.wiring());
        let attach = |_: &VmConfig| {
            check_no_root(drive.is_root_device)?;
            if let Some(socket) = &drive.socket {
                if !self.shares_memory() {
                    return Err(refusal(
                        "a vhost-user drive needs shared memory, which only a VM that has booted with one has",
                    ));
                }
                return wiring.vhost_disk(drive, self.resources.back_end(socket)?).map_err(host_call(UNBUILT));
            }
            let image = self.resources.disks(std::slice::from_ref(drive), &Default::default())?.remove(0);
            wiring.disk(drive, image.disk(drive)?).map_err(host_call(UNBUILT))?;
            self.images.open.lock().insert(id.clone(), image);
            self.resources.note_drive(id, Some(drive));
            Ok(())
        };
        self.add((Section::Block, id), |config| config.drives.push(drive.clone()), attach)
    }

    /// The same for a pmem device.
    pub fn add_pmem(&self, section: &PmemConfig) -> Result<(), Error> {
        let attach = |config: &VmConfig| {
            check_no_root(section.root_device)?;
            let (image, others) = (self.resources.pmem(section)?, self.pmem_files());
            let range =
                pmem::free_range(&memory::regions(config), &Vec::from_iter(others.iter().map(|it| it.range)), &image);
            let file = MappedFile::new((&self.machine, &self.space), section, (image, range), &others)?;
            let unmap = |_: &io::Error| _ = self.at_rest(|_| file.unmap(&self.machine, &self.space));
            self.devices.wiring().pmem(section, &file).inspect_err(unmap).map_err(host_call(UNBUILT))?;
            self.pmem.lock().push(file);
            Ok(())
        };
        self.add((Section::Pmem, &section.id), |config| config.pmem.push(section.clone()), attach)
    }

    /// The same for a network interface.
    pub fn add_network_interface(&self, section: &NetworkConfig) -> Result<(), Error> {
        let attach = |config: &VmConfig| {
            let link = self.backends().link_for(section, config.lanes(), self.resources)?;
            self.devices.wiring().interface(section, &link, None).map_err(host_call(UNBUILT))?;
            self.backends.lock().links.insert(section.host_dev_name.clone(), link);
            Ok(())
        };
        self.add((Section::Net, &section.iface_id), |config| config.network_interfaces.push(section.clone()), attach)
    }

    /// Has the guest let go of a device, and takes it off the bus. `at_rest` goes first in that pause, and may still refuse.
    fn detach(
        &self,
        pci: &PciBus,
        attached: &Attached,
        at_rest: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Place::Pci(slot, function) = &attached.place else { unreachable!("the VM has PCI") };
        let in_use =
            |fix| refusal(format!("the guest still uses the device, which is 0000:00:{slot:02x}.0 there: {fix}"));
        let is_asked = function.has_a_driver();
        if is_asked {
            if self.is_paused() {
                return Err(in_use("resume the VM, so that it can let go"));
            }
            pci.hotplug().dismiss(*slot);
            pci.hotplug().await_ejection(*slot, Instant::now() + EJECTION);
        }
        self.at_rest(|_| {
            if function.has_a_driver() {
                return Err(in_use("remove it there, or wait if that is under way, and ask again"));
            }
            at_rest().map(|()| self.retire(attached, *slot))
        })??;
        (!is_asked).then(|| pci.hotplug().dismiss(*slot));
        Ok(())
    }

    fn find(&self, section: Section, what: &str, id: &str) -> Result<Attached, Error> {
        let all = self.devices.virtio.of_section(section);
        Ok(all.get(id).cloned().ok_or_else(|| unknown(what, id, all.keys()))?)
    }

    /// Takes a disk from a guest with PCI, and makes its data durable. It is refused if the guest does not let go within 10 s.
    pub fn remove_drive(&self, id: &str) -> Result<(), Error> {
        self.change_devices(|pci| {
            let attached = self.find(Section::Block, "drive", id)?;
            check_no_root(self.config().drives.iter().any(|it| it.drive_id == id && it.is_root_device))?;
            self.detach(pci, &attached, || Ok(()))?;
            self.config.lock().drives.retain(|drive| drive.drive_id != id);
            let image = self.images.open.lock().remove(id);
            let finished = image.as_ref().and_then(|image| image.layered()).map_or(Ok(()), |layered| layered.finish());
            let flushed = attached.as_a::<Block>().map_or(Ok(()), |block| block.flush_anyway());
            self.resources.note_drive(id, None);
            finished.and(flushed).map_err(host_call("flush the disk, which has been removed"))
        })
    }

    /// The same for a pmem device.
    pub fn remove_pmem(&self, id: &str) -> Result<(), Error> {
        self.change_devices(|pci| {
            let (attached, sections) = (self.find(Section::Pmem, "pmem device", id)?, self.config().pmem);
            let place = sections.iter().position(|section| section.id == id).expect("the device has its section");
            check_no_root(sections[place].root_device)?;
            let file = Arc::clone(&self.pmem.lock()[place]);
            self.detach(pci, &attached, || file.unmap(&self.machine, &self.space))?;
            self.config.lock().pmem.remove(place);
            self.pmem.lock().remove(place);
            let flushed = if sections[place].read_only { Ok(()) } else { file.image.file.sync_data() };
            flushed.map_err(host_call("flush the pmem image, which has been removed"))
        })
    }

    /// The same for a network interface. The metadata service goes with its last one.
    pub fn remove_network_interface(&self, id: &str) -> Result<(), Error> {
        self.change_devices(|pci| {
            self.detach(pci, &self.find(Section::Net, "network interface", id)?, || Ok(()))?;
            let config = &mut *self.config.lock();
            for section in config.network_interfaces.extract_if(.., |section| section.iface_id == id) {
                self.backends.lock().links.remove(&section.host_dev_name);
            }
            config.mmds.iter_mut().for_each(|mmds| mmds.network_interfaces.retain(|served| served != id));
            config.mmds.take_if(|mmds| mmds.network_interfaces.is_empty());
            Ok(())
        })
    }
}
