//! From a snapshot's files to a paused VM.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use bellows_confine::broker::{self, Request};
use bellows_confine::files::FileSystem;
use guest_mm::{AddressSpace, Extent, Layers, PageSet, Restore, WorkingSet};

use super::handler::Handler;
use super::held_disks::NewDisks;
use super::protection::{Leased, MemoryFile};
use super::{State, memory_file};
use crate::config::*;
use crate::disk::PmemImage;
use crate::error::{file_call, host_call, unusable};
use crate::vm::job::{JobState, Pipes, Ports};
use crate::vm::{Base, Footing, Moment};
use crate::{Error, Options, SnapshotError, Vm};

enum Memory {
    /// A flat file, or a base layer.
    File(MemoryFile, Option<IncrementFile>),
    /// A fork's.
    Layers(Layers),
    Handler(PathBuf),
}

/// The memory file of an incremental snapshot.
struct IncrementFile {
    file: File,
    path: PathBuf,
    /// That of its base.
    folder: PathBuf,
}

impl Memory {
    fn open(state: &State, state_path: &Path, path: PathBuf) -> Result<Self, Error> {
        let (file, content) = (memory_file::open(&path)?, state.content());
        let Some((base, folder)) = state.open_base(state_path)?.zip(state.base_folder(state_path)) else {
            return Ok(Self::File(MemoryFile::new(file, &path, content)?, None));
        };
        // It needs no lease, since the restore checks it again while it copies it.
        content.check(&file).map_err(content.explain(&file, &path))?;
        broker::borrow(&folder).map_err(file_call("read", &folder))?;
        Ok(Self::File(
            MemoryFile::new(base.file, &base.path, base.content)?,
            Some(IncrementFile { file, path, folder }),
        ))
    }
}

/// A restore whose files are open and checked.
pub(crate) struct Load {
    /// With the configuration that the VM will have.
    pub(crate) state: State,
    memory: Memory,
    working_set: Option<(PathBuf, WorkingSet)>,
    records: bool,
    clock_realtime: bool,
    new_disks: NewDisks,
    pmem: Vec<PmemImage>,
    /// The layered disks that are removed when the process ends.
    scratch_disks: Vec<PathBuf>,
}

/// The saved VM's, changed by those that were set for the restore.
pub(crate) fn memory_settings(config: &VmConfig, wanted: MemoryConfig) -> Result<MemoryConfig, ConfigError> {
    let saved = config.memory;
    if wanted.hotplug_devices.is_some_and(|devices| devices != config.hotplug_devices())
        || wanted.pool_mib.or(saved.pool_mib) != saved.pool_mib
    {
        return Err(ConfigError::Value(
            "hotplug_devices and pool_mib are the snapshot's: leave them out of /memory".into(),
        ));
    }
    let index = if wanted.index == Index::default() { saved.index } else { wanted.index };
    Ok(MemoryConfig {
        index,
        paging: wanted.paging,
        pager_threads: wanted.pager_threads.or(saved.pager_threads),
        limit_mib: wanted.limit_mib.or(saved.limit_mib),
        auto_size: wanted.auto_size || saved.auto_size,
        evict_ahead: wanted.evict_ahead || saved.evict_ahead,
        hibernate_after_s: wanted.hibernate_after_s.or(saved.hibernate_after_s),
        share_mib: wanted.share_mib,
        ..saved
    })
}

/// Those of the disks that were made for a VM which are worth nothing without it.
fn scratch_disks(config: &VmConfig, removes_all: bool, is_made: impl Fn(&DriveConfig) -> bool) -> Vec<PathBuf> {
    let scratch = config.drives.iter().filter(|drive| (removes_all || drive.is_read_only) && is_made(drive));
    scratch.map(|drive| drive.path_on_host.clone()).collect()
}

/// That is better for a file in memory than either other mode. The host kernel would fill each hole of it that the guest touches,
/// and end the guest once the tmpfs is full. Managed paging would copy what is in memory already.
fn can_be_shared_by_pagers(restore: &Restore) -> bool {
    restore.manifest.frames.is_none()
        && restore.file.as_ref().is_some_and(|file| FileSystem::of(file) == FileSystem::Tmpfs)
        && guest_mm::can_limit_clones(guest_mm::FaultScope::Kernel)
}

impl Load {
    /// Of `settings` it takes the sections that a snapshot leaves open: `memory`, `numa`, `serial`, `logger` and `metrics`.
    pub(crate) fn open(request: &SnapshotLoad, settings: &VmConfig) -> Result<Self, Error> {
        let (state_path, MemoryBackend { backend_type, backend_path: path }) =
            (&request.snapshot_path, request.backend()?);
        if state_path.as_os_str().is_empty() {
            return Err(ConfigError::Value("a load needs the state file: set snapshot_path".into()).into());
        }
        let (mut state, memory) = match backend_type {
            BackendType::Uffd => (State::read(state_path)?, Memory::Handler(path)),
            BackendType::File => {
                // A wrong state file says more than the memory file that it would explain.
                let state = State::read_for(state_path, &path)?;
                let memory = Memory::open(&state, state_path, path)?;
                (state, memory)
            }
        };
        let packing =
            state.manifest.frames.as_ref().map(|_| "compressed").or(state.base.as_ref().map(|_| "incremental"));
        if let Some(packing) = packing.filter(|_| backend_type == BackendType::Uffd) {
            let flaw =
                format!("the memory file is {packing}, which no page-fault handler can serve: use the File back end");
            return Err(SnapshotError::Refused(flaw).into());
        }
        let is_overridden = |copy: &&DriveCopy| request.drive_overrides.iter().any(|it| it.drive_id == copy.drive_id);
        if let Some(DriveCopy { drive_id, .. }) = request.drive_copies.iter().find(is_overridden) {
            let flaw = format!("the drive {drive_id} is in both drive_copies and drive_overrides: leave one out");
            return Err(ConfigError::Value(flaw).into());
        }
        let new_disks = NewDisks::plan(&mut state, state_path, &request.drive_copies)?;
        let (sections, pmem) = state.open_pmem(state_path, false)?;
        let config = &mut state.moment.config;
        config.pmem = sections;
        config.machine.track_dirty_pages = request.track_dirty_pages || request.enable_diff_snapshots;
        config.machine.huge_pages = request.huge_pages.unwrap_or(config.machine.huge_pages);
        config.memory = memory_settings(config, settings.memory)?;
        config.rebind(settings.numa.as_ref())?;
        config.cold_path = settings.cold_path.clone();
        (config.serial, config.logger, config.metrics) =
            (settings.serial.clone(), settings.logger.clone(), settings.metrics.clone());
        config.redirect(&request.network_overrides, request.vsock_override.as_ref(), &request.drive_overrides)?;
        state.moment.disks.redirect(&request.drive_overrides);

        let (records, clock_realtime) = (request.record_working_set, request.clock_realtime);
        let scratch_disks =
            scratch_disks(&state.moment.config, request.remove_disks, |it| new_disks.has(&it.path_on_host));
        let mut load =
            Self { state, memory, working_set: None, records, clock_realtime, new_disks, pmem, scratch_disks };
        request.working_set_path.as_deref().map(|path| load.prefetch(path)).transpose()?;
        load.paging(|| true).map(|_| load)
    }

    /// A clone has small pages, since it shares them. Its layers need no pass: only their maker could ever write to them.
    pub(super) fn of_clone(
        mut state: State,
        layers: Layers,
        pmem: Vec<PmemImage>,
        clone: &CloneConfig,
    ) -> Result<Self, Error> {
        let config = &mut state.moment.config;
        config.machine.huge_pages = HugePages::None;
        (config.memory.limit_mib, config.cold_path) =
            (clone.limit_mib.or(config.memory.limit_mib), clone.cold_path.clone());
        config.memory.share_mib = clone.share_mib;
        config.redirect(&clone.network_overrides, clone.vsock_override.as_ref(), &clone.drive_overrides)?;
        state.moment.disks.redirect(&clone.drive_overrides);
        let is_made = |drive: &DriveConfig| clone.copies.iter().any(|copy| copy.drive_id == drive.drive_id);
        let scratch_disks = scratch_disks(&state.moment.config, clone.remove_disks, is_made);
        let (memory, new_disks) = (Memory::Layers(layers), NewDisks::default());
        let mut load = Self {
            state,
            memory,
            working_set: None,
            records: false,
            clock_realtime: false,
            new_disks,
            pmem,
            scratch_disks,
        };
        load.renew_identity(clone.id.as_deref().filter(|_| !clone.keep_identity), None).map(|()| load)
    }

    /// Has the guest take the time and random numbers, and with a `host_name` names of its own. Its addresses start at `first_mac`,
    /// or else at a random one.
    pub(crate) fn renew_identity(&mut self, host_name: Option<&str>, first_mac: Option<[u8; 6]>) -> Result<(), Error> {
        let Moment { machine, config, .. } = &mut self.state.moment;
        machine
            .agent
            .iter_mut()
            .try_for_each(|agent| agent.renew(host_name, first_mac, config))
            .map_err(host_call("make an identity"))
    }

    /// Has a working set brought in before the guest runs.
    pub(crate) fn prefetch(&mut self, path: &Path) -> Result<(), SnapshotError> {
        let file = broker::open(Request::Image(path.into())).map_err(file_call("read the working set", path))?;
        let set = WorkingSet::open_as_list(file).map_err(|flaw| unusable("working set", path, flaw))?;
        // A set that has only the stamp was recorded from a file that nobody had checked.
        let content = self.state.content().id().0;
        if ![content, self.state.moment.stamp.number()].contains(&set.tag()) {
            return Err(unusable("working set", path, "it was recorded from another snapshot"));
        }
        let set = set.trust_if(content);
        self.working_set = Some((path.into(), set));
        Ok(())
    }

    /// Lets go of the memory file, for a process that leaves the restore to another. It keeps only the drives whose images exist.
    pub(crate) fn into_state(mut self) -> State {
        self.state.moment.config.drives.retain(|drive| !self.new_disks.has(&drive.path_on_host));
        self.state
    }

    /// The new disks that are to outlast the VM.
    pub(crate) fn lasting_disks(&self) -> Vec<PathBuf> {
        let paths = self.config().drives.iter().map(|drive| &drive.path_on_host);
        paths.filter(|path| self.new_disks.has(path) && !self.scratch_disks.contains(path)).cloned().collect()
    }

    /// Leaves it to the caller to have the disks removed.
    pub(crate) fn take_scratch_disks(&mut self) -> Vec<PathBuf> {
        std::mem::take(&mut self.scratch_disks)
    }

    /// Has the guest's passt publish these `ports`.
    pub(crate) fn publish(&mut self, ports: &[PublishedPort]) -> Result<(), ConfigError> {
        let config = &mut self.state.moment.config;
        match config.network_interfaces.iter_mut().find(|interface| interface.is_on_passt()) {
            Some(interface) => interface.publish = ports.into(),
            None if ports.is_empty() => {}
            None => {
                return Err(ConfigError::Value(
                    "the saved guest has no network of passt's: leave --publish out".into(),
                ));
            }
        }
        config.check()
    }

    /// Has the guest start with a pool's share.
    pub(crate) fn set_share(&mut self, share_mib: Option<u64>) {
        self.state.moment.config.memory.share_mib = share_mib;
    }

    pub(crate) fn config(&self) -> &VmConfig {
        &self.state.moment.config
    }

    pub(crate) fn job(&self) -> Option<&JobState> {
        self.state.moment.job.as_ref()
    }

    /// No refusal depends on `has_userfaultfd`, which only the thread that builds the VM may find out.
    fn paging(&self, has_userfaultfd: fn() -> bool) -> Result<guest_mm::Paging, Error> {
        let (config, refuse) = (self.config(), |flaw: &str| Err(SnapshotError::Refused(flaw.into()).into()));
        let has_limit = config.memory.needs_a_cold_store();
        let needs_pager = self.records
            || has_limit
            || (config.machine.huge_pages == HugePages::Transparent || self.state.manifest.frames.is_some())
                && has_userfaultfd()
            || self.state.manifest.extents.iter().any(|extent| extent.1 == Extent::ReadOnly);
        match (&self.memory, config.memory.paging) {
            (Memory::Layers(_), _) if has_limit && !guest_mm::can_limit_clones(guest_mm::FaultScope::Kernel) => {
                Ok(guest_mm::Paging::Managed)
            }
            (Memory::Layers(_), _) if has_limit => Ok(guest_mm::Paging::SharedImage),
            (Memory::Handler(_), _) if has_limit => {
                refuse("a limit needs managed paging: use the File back end, or set limit_mib to 0 in /memory")
            }
            (Memory::Layers(_), Paging::Kernel) => Ok(guest_mm::Paging::File),
            (Memory::Layers(_), _) => Ok(guest_mm::Paging::SharedImage),
            (Memory::Handler(_), _) if self.records || self.working_set.is_some() => {
                refuse("with the Uffd back end, working sets are the handler's job: see `bellows pager --help`")
            }
            (Memory::Handler(_), Paging::Auto) => Ok(guest_mm::Paging::External),
            (Memory::Handler(_), _) => {
                refuse("with the Uffd back end, the handler does the paging: leave paging out of /memory")
            }
            _ if self.records && self.working_set.is_some() => {
                refuse("a working set cannot be recorded while another is prefetched: choose one")
            }
            _ if config.machine.huge_pages == HugePages::Hugetlb => refuse(
                "a memory file cannot back 2M pages: use the Uffd back end, or set huge_pages to None or Transparent",
            ),
            (_, Paging::Managed) => Ok(guest_mm::Paging::Managed),
            (_, Paging::Auto) if needs_pager => Ok(guest_mm::Paging::Managed),
            _ => Ok(guest_mm::Paging::File),
        }
    }

    /// Whether pagers may map a memory file that lies in memory. A recording must see each page, and such a mapping has no huge ones.
    fn may_share_by_pagers(&self) -> bool {
        let config = self.config();
        config.memory.paging == Paging::Auto
            && !self.records
            && self.state.manifest.frames.is_none()
            && config.machine.huge_pages != HugePages::Transparent
    }

    /// [`Self::restore`], and ties the command that the guest runs, if there is one, to `pipes` and `on_status`.
    pub(crate) fn restore_with_job(
        self,
        mut options: Options,
        pipes: Pipes,
        on_status: impl FnOnce(u8) + Send + 'static,
    ) -> Result<Vm, Error> {
        options.job =
            self.job().map(|job| Ports::resume(job, pipes, options.on_console_error, on_status)).transpose()?;
        self.restore(options)
    }

    /// The VM is paused.
    fn restore(self, mut options: Options) -> Result<Vm, Error> {
        let mut paging = self.paging(|| guest_mm::probe_userfaultfd(guest_mm::FaultScope::Kernel).is_ok())?;
        let (state, may_share) = (&self.state, self.may_share_by_pagers());
        let State { moment, manifest, .. } = state;
        let is_clone = matches!(self.memory, Memory::Layers(_));
        let (increment, mut own_file) = (state.increment(), None);
        let (mut restore, lease, mut handler) = match self.memory {
            Memory::File(file, own) => {
                own_file = own;
                let start = increment.as_ref().map_or(manifest.clone(), |(it, base)| it.start(&base.manifest).into());
                match file.secure(paging != guest_mm::Paging::Managed)? {
                    (copy, None) => (Restore::new(start.of_copy().into(), Some(copy)), None, None),
                    (file, lease) => (Restore::new(start, Some(file)), lease, None),
                }
            }
            Memory::Layers(layers) => {
                options.layers = layers.clone();
                (Restore::on_layers(manifest.clone(), layers), None, None)
            }
            Memory::Handler(path) => (Restore::new(manifest.clone(), None), None, Some(Handler::connect(&path)?)),
        };
        if may_share && !is_clone && can_be_shared_by_pagers(&restore) {
            paging = guest_mm::Paging::SharedImage;
        }
        options.is_clone |= is_clone;
        (options.saved_disks, options.pmem) = (moment.disks.clone(), Some(self.pmem));
        let (made_disks, keeps_new_disks) = (self.new_disks.make()?, options.keeps_new_disks);
        restore.record = self.records;
        options.instruments.adjust =
            Some(Box::new(move |config| (config.paging, config.restore) = (Some(paging), Some(restore))));
        if let (None, Some(job)) = (&options.job, &moment.job) {
            let on_status = |status| tracing::warn!("the guest's command has ended with status {status}");
            options.job = Some(Ports::resume(job, [Box::new(io::stdout()), Box::new(io::stderr())], drop, on_status)?);
        }
        let prepare = |space: &AddressSpace| {
            handler.iter_mut().try_for_each(|handler| handler.take_on(space, state))?;
            let prefetched = match self.working_set.as_ref().map(|(path, set)| (path, space.prefetch_by_lending(set))) {
                Some((path, Err(guest_mm::Error::WorkingSet(flaw)))) => {
                    tracing::warn!("{}; the guest faults on the rest of it", unusable("working set", path, flaw));
                    PageSet::default()
                }
                other => other.map(|(_, result)| result).transpose()?.unwrap_or_default(),
            };
            if let Some(((increment, _), IncrementFile { file, path, .. })) = increment.as_ref().zip(own_file.as_ref())
            {
                space.apply(increment, file).map_err(state.content().explain(file, path))?;
            }
            Ok(prefetched)
        };
        let mut vm = Vm::from_saved(&moment.config, options, &moment.machine, self.clock_realtime, prepare)?;
        vm.recorded_from = self.records.then(|| state.content().id());
        if let Some(Leased { lease, copy_plan }) = lease {
            vm.watch_memory_file(lease, copy_plan.path.clone(), |space| copy_plan.perform(space))?;
        }
        if let Some(mut handler) = handler {
            vm.watch_handler(move |space, stop| handler.watch(space, stop))?;
        }
        if let Some(((_, layer), IncrementFile { file, folder, .. })) = increment.zip(own_file) {
            // A broker that was forked meanwhile has the descriptor too.
            let _ = file.unlock();
            vm.history()?.stand_on(Footing::of_restore(layer.clone(), folder));
        } else if !is_clone {
            // No file holds a fork's image, so a clone's first diff is a full snapshot.
            vm.history()?.begin_at(Base { stamp: moment.stamp, manifest: manifest.clone(), alone: None });
        }
        for path in self.scratch_disks {
            vm.remove_at_the_end(path)?;
        }
        vm.new_disks = made_disks;
        if keeps_new_disks {
            vm.keep_new_disks()?;
        }
        Ok(vm)
    }
}

impl Vm {
    /// Goes on where a saved VM was. `memory` may choose the index, the paging and the limit. After an error
    /// no instruction of the guest has run.
    pub fn restore(request: &SnapshotLoad, memory: MemoryConfig, options: Options) -> Result<Self, Error> {
        let settings = VmConfig { memory, cold_path: options.cold_path.clone(), ..VmConfig::default() };
        let vm = Load::open(request, &settings)?.restore(options)?;
        vm.start_watching();
        if request.resume_vm {
            vm.resume();
        }
        Ok(vm)
    }
}
