//! The limit on a VM's host memory, its cold store, and hibernation.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::Builder;
use std::time::Duration;

use bellows_confine::folders;
use guest_mm::{AddressSpace, ByteSize, Gpa, Stall};
use parking_lot::Mutex;
use vm_memory::Bytes;

use super::Vm;
use super::control::Control;
use crate::Error;
use crate::config::{ConfigError, MemoryUpdate, VmConfig};
use crate::resources::Resources;

/// Of one hibernation.
const MOST_PASSES: usize = 6;

/// Makes the store when it is first needed, and removes its name in the end.
pub(super) struct ColdStore {
    resources: &'static dyn Resources,
    path: Option<PathBuf>,
    /// The path is another VM's too, so the file lies beside it.
    is_shared: bool,
    /// Whether there is a file. Its lock is held while that is made.
    is_made: Mutex<bool>,
}

fn check_eviction(space: &AddressSpace) -> Result<(), Error> {
    if let Some(reason) = space.why_no_eviction() {
        let fix = match space.paging() {
            _ if space.shared_regions().next().is_some() => "boot it without a vhost-user drive",
            guest_mm::Paging::File => "see `bellows doctor`, or restore it with a limit",
            guest_mm::Paging::SharedImage => "fork it with a limit",
            guest_mm::Paging::External => "restore it with the File back end",
            _ => "see `bellows doctor`, and the settings paging and huge_pages",
        };
        return Err(ConfigError::Value(format!("{reason}: {fix}")).into());
    }
    Ok(())
}

impl ColdStore {
    /// A path is taken at once, so that a wrong one is refused before the guest runs.
    pub(super) fn new(
        config: &VmConfig,
        resources: &'static dyn Resources,
        is_shared: bool,
        space: &AddressSpace,
        control: &Arc<Control>,
    ) -> Result<Self, Error> {
        // It is removed by the name that it was made with.
        let path = config.cold_path.as_deref().map(folders::absolute);
        let store = Self { resources, path, is_shared, is_made: false.into() };
        let is_ready = space.why_no_eviction().is_none() && !space.has_untrapped_faults();
        if config.memory.needs_a_cold_store() || store.path.is_some() && is_ready {
            store.attach(space, control)?;
        }
        space.set_limit(config.memory.limit())?;
        space.evict_ahead(config.memory.evicts_ahead())?;
        Ok(store)
    }

    fn attach(&self, space: &AddressSpace, control: &Arc<Control>) -> Result<(), Error> {
        check_eviction(space)?;
        let mut is_made = self.is_made.lock();
        if space.has_cold_store() {
            return Ok(());
        }
        let file = self.resources.cold_store(self.path.as_deref(), self.is_shared)?;
        *is_made = true;
        let control = control.clone();
        Ok(space.attach_cold_store(file, move |stall| {
            control.set_stalled(stall.is_some());
            match stall {
                Some(cause) => tracing::error!("the guest is paused, since {cause}"),
                None => tracing::warn!("the cold store holds the guest up no longer"),
            }
        })?)
    }
}

impl Drop for ColdStore {
    fn drop(&mut self) {
        self.path.iter().filter(|_| *self.is_made.lock()).for_each(|path| self.resources.remove(path));
    }
}

impl Vm {
    fn prepare_eviction(&self) -> Result<(), Error> {
        check_eviction(&self.space)?;
        if self.space.has_untrapped_faults() {
            self.recall(AddressSpace::trap_all_faults)?;
        }
        self.cold_store.attach(&self.space, &self.control)
    }

    /// Changes the limit or auto size, and returns at once. A guest above a new limit runs on while it is
    /// brought down to that.
    pub fn update_memory(&self, update: &MemoryUpdate) -> Result<(), Error> {
        let apply = |config: &VmConfig| {
            let mut changed = config.clone();
            update.apply(&mut changed.memory)?;
            changed.check_whole().map(|()| changed)
        };
        let wanted = apply(&self.config())?;
        if wanted.memory.needs_a_cold_store() {
            self.prepare_eviction()?;
        } else if update.hibernate_after_s.is_some_and(|seconds| seconds > 0) {
            check_eviction(&self.space)?;
        }
        self.govern(&wanted)?;
        let mut config = self.config.lock();
        let changed = apply(&config)?;
        self.space.set_limit(changed.memory.limit())?;
        self.space.evict_ahead(changed.memory.evicts_ahead())?;
        *config = changed;
        drop(config);
        self.run_state.alarm.ring();
        Ok(())
    }

    /// Moves all of the guest's memory to the cold store, and returns how much that was. The guest runs on,
    /// and each page comes back when it is touched. Input brings back those that it used last.
    pub fn hibernate(&self) -> Result<ByteSize, Error> {
        self.prepare_eviction()?;
        // A long pass leaves the guest time to touch much again, so a short one follows. A busy guest never gives one.
        let mut evicted = ByteSize::ZERO;
        for _ in 0..MOST_PASSES {
            let pass = self.space.evict_all(drop)?;
            evicted = evicted.saturating_add(pass);
            if pass < ByteSize::BLOCK || !self.space.is_hibernating() {
                break;
            }
        }
        Ok(evicted)
    }

    /// Ends when memory next comes back. It does not keep the VM.
    pub(crate) fn next_fill(&self) -> impl Future<Output = ()> + use<> {
        let filled = self.filled.clone().notified_owned();
        self.space.watch_for_a_fill();
        filled
    }

    /// Why the cold store has paused the VM, if it has. The VM goes on by itself once that is put right.
    pub fn stall(&self) -> Option<Stall> {
        self.space.stall()
    }

    /// Fetches a page that may be cold, or fails if that stalls the store. The thread that touches it waits on.
    pub(super) fn bring_in(&self, page: Gpa) -> Result<(), Error> {
        if !self.space.has_cold_store() {
            return Ok(());
        }
        let (space, (touched, has_touched)) = (self.space.clone(), mpsc::channel());
        let touch = move || touched.send(space.host_memory().read_obj::<u8>(page.into()).is_ok());
        // A host that refuses the thread must not keep the guest from being saved.
        let _ = Builder::new().name("probe".into()).spawn(touch);
        while has_touched.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            self.check_not_stalled()?;
        }
        Ok(())
    }

    /// A vCPU or a device may be waiting for a page then, and could not come to rest.
    pub(super) fn check_not_stalled(&self) -> Result<(), Error> {
        self.stall().map_or(Ok(()), |cause| Err(Error::Stalled(cause)))
    }
}
