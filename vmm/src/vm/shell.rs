//! A VM's memory and processors, before it has devices or a state. A migration fills one while its guest still runs elsewhere.

use std::sync::Arc;

use bellows_arch::template::Template;
use guest_mm::{AddressSpace, PageSet};
use kvm_ioctls::VcpuFd;
use tokio::sync::Notify;

use super::control::Control;
use super::limit::ColdStore;
use super::machine::Machine;
use super::memory::{self, Arenas};
use super::pmem::MappedFile;
use super::sizing::Alarm;
use super::state::{MachineState, Processors};
use super::{Options, pmem, slots};
use crate::Error;
use crate::config::VmConfig;
use crate::disk::PmemImage;
use crate::error::host_call;

/// KVM lets go of the memory before that is unmapped.
pub(crate) struct Shell {
    /// Those of a saved guest, as they come out of reset.
    pub(super) vcpus: Vec<VcpuFd>,
    pub(super) machine: Machine,
    pub(super) processors: Processors,
    /// That of a guest which boots.
    pub(super) template: Template,
    pub(super) mapped: Vec<Arc<MappedFile>>,
    pub(super) cold_store: ColdStore,
    pub(super) arenas: Arenas,
    pub(super) control: Arc<Control>,
    pub(super) shortage: Arc<Notify>,
    pub(super) filled: Arc<Notify>,
    pub(super) alarm: Arc<Alarm>,
    /// Resident pages that are worth putting into the EPT.
    pub(super) working_set: PageSet,
}

impl Shell {
    /// It takes the callback for the VM's end and the instruments from `options`. `prepare` gives the new address space its
    /// contents, before anything touches it, and returns resident pages that the guest is about to use.
    pub(super) fn new(
        config: &VmConfig,
        options: &mut Options,
        (saved, pmem): (Option<&MachineState>, Vec<PmemImage>),
        prepare: impl FnOnce(&AddressSpace) -> Result<PageSet, Error>,
    ) -> Result<Self, Error> {
        let regions = memory::regions(config);
        let files = pmem::ranges(config, &regions, &pmem, saved)?;
        let highest = files.iter().copied().max_by_key(|file| file.end()).unwrap_or(regions[regions.len() - 1].range);
        let kvm = options.host.open_kvm()?;
        let machine = Machine::new(&kvm, config.topology()?, highest)?;
        let (processors, template) = match saved {
            None => {
                let template = machine.template(config)?;
                (Processors::new(&kvm, &machine, &template)?, template)
            }
            Some(state) => (Processors::saved(&kvm, &machine, state)?, Template::default()),
        };
        let control = Arc::new(Control::new(std::mem::replace(&mut options.on_exit, Box::new(drop))));
        let window = pmem::window(config, &regions, &files, machine.limit);
        let arenas = Arenas::new(config, regions, window, std::mem::take(&mut options.instruments), &control)?;
        let cold_store = ColdStore::new(config, options.resources, options.is_clone, &arenas.space, &control)?;
        let (shortage, filled, alarm): (Arc<Notify>, Arc<Notify>, Arc<Alarm>) = Default::default();
        let told = shortage.clone();
        arenas.space.on_shortage(move || told.notify_one());
        let (told, rung) = (filled.clone(), alarm.clone());
        arenas.space.on_fill(move || {
            told.notify_waiters();
            rung.ring();
        });
        let working_set = prepare(&arenas.space)?;
        // Memory goes first: with the chipset in place, each new slot waits for a grace period.
        let logs_writes = config.machine.track_dirty_pages || options.layers.depth() > 0;
        arenas.space.track_dirty(logs_writes);
        slots::map_all(&machine.fd, &arenas.space, logs_writes).map_err(host_call("give KVM the guest's memory"))?;
        let mut mapped = Vec::new();
        for (section, file) in config.pmem.iter().zip(pmem.into_iter().zip(files)) {
            mapped.push(MappedFile::new((&machine.fd, &arenas.space), section, file, &mapped)?);
        }
        machine.add_chipset()?;
        let vcpus = saved.map(|state| state.create_vcpus(&machine)).transpose()?.unwrap_or_default();
        // KVM would log each of those pages as written, and the next diff would hold them all.
        let working_set = if logs_writes { PageSet::default() } else { working_set };
        Ok(Self {
            vcpus,
            machine,
            processors,
            template,
            mapped,
            cold_store,
            arenas,
            control,
            shortage,
            filled,
            alarm,
            working_set,
        })
    }

    /// For a guest that has had this `state` a moment ago, if this host can run that. Its memory is empty.
    pub(crate) fn for_arrival(
        config: &VmConfig,
        options: &mut Options,
        state: &MachineState,
        pmem: Vec<PmemImage>,
    ) -> Result<Self, Error> {
        config.check_whole()?;
        state.check_fit(config)?;
        let shell = Self::new(config, options, (Some(state), pmem), |_| Ok(PageSet::default()))?;
        let (space, regions) = (shell.space(), &shell.arenas.regions);
        let stand_in = Machine::new(&options.host.open_kvm()?, config.topology()?, regions[regions.len() - 1].range)?;
        slots::map_all(&stand_in.fd, space, false).map_err(host_call("give KVM the guest's memory"))?;
        stand_in.add_chipset().and_then(|()| state.rehearse(&stand_in, &shell.processors))?;
        drop(stand_in);
        // KVM has written the clock there.
        space.arena(guest_mm::ArenaId(0)).discard(&Vec::from_iter(space.occupied()?.ranges()))?;
        Ok(shell)
    }

    pub(crate) fn space(&self) -> &Arc<AddressSpace> {
        &self.arenas.space
    }
}
