//! What a migration does to the VM that leaves. It keeps saves, forks and changes of the devices away meanwhile.
//!
//! Lock order: the history, the input, the lineage, and then the run state.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_layers::DEEP;
use bellows_migration::Witness;
use guest_mm::{Pace, PageSet};
use parking_lot::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};

use super::{Exit, Frozen, History, Moment, Vm};
use crate::Error;
use crate::disk::Image;

/// A private layer with less waits for the last pause.
const WORTH_A_LAYER: u64 = 256 << 10;

/// Input and further calls wait behind a last pause that waits for a call.
const LONGEST_CALL: Duration = Duration::from_secs(30);

/// Dropping it leaves the VM as it was.
pub(crate) struct Departure<'v> {
    vm: &'v Vm,
    /// As they were at the start.
    images: BTreeMap<String, Image>,
    /// The drives whose very files the destination has.
    pub(crate) staying: Vec<String>,
    /// Input that came after the state was read would be lost, so it waits.
    paused: Option<(Frozen<'v, ()>, RwLockWriteGuard<'v, ()>)>,
    history: MutexGuard<'v, History>,
}

impl Vm {
    /// With `logs_writes`, for pre-copy.
    pub(crate) fn depart(&self, logs_writes: bool) -> Result<Departure<'_>, Error> {
        self.check_copyable()?;
        let (history, images) = (self.history()?, self.images());
        let departure = Departure { vm: self, history, images, staying: Vec::new(), paused: None };
        self.check_not_stalled().and_then(|()| self.recall_loans())?;
        // A merge would take layers away that have been sent.
        self.cancel_merges();
        logs_writes.then(|| self.log_for_migration(&mut self.lineage().log)).transpose()?;
        Ok(departure)
    }

    /// Keeps a migration from its last pause for as long as the result lives, so that a change goes with the guest. `None` while
    /// that pause lasts.
    pub(crate) fn hold_departure(&self, patience: Duration) -> Option<RwLockReadGuard<'_, ()>> {
        self.input.try_read_for(patience)
    }
}

impl Departure<'_> {
    /// The others, by their ids.
    pub(crate) fn travelling(&self) -> impl Iterator<Item = (String, Image)> {
        self.images.clone().into_iter().filter(|(id, _)| !self.staying.contains(id))
    }

    /// The VM as it is in a short pause, without its disks, for the destination to judge.
    pub(crate) fn glimpse(&self) -> Result<Moment, Error> {
        let read = |_| self.vm.machine_state().map(|machine| (machine, self.vm.job.as_ref().map(|ports| ports.save())));
        let (machine, job) = self.vm.at_rest(read)??;
        let (time, stamp, disks, pmem) =
            (std::time::SystemTime::now(), Default::default(), Default::default(), Default::default());
        Ok(Moment { time, stamp, config: self.vm.config(), disks, pmem, job, machine })
    }

    /// The VM as it is in the present pause, and whether it is to run on.
    pub(crate) fn moment(&mut self) -> Result<(&Moment, bool), Error> {
        let (Frozen { moment, sealed, hold, .. }, _) = self.paused.as_mut().ok_or(Error::NotPaused)?;
        // Nothing has read these, and the pause is no time for that.
        sealed.retain(|id, _| !self.staying.contains(id));
        self.vm.digest_sealed(sealed, &mut moment.disks).and_then(|()| self.vm.check_memory_file())?;
        Ok((moment, hold.was_running()))
    }

    /// Ends the paused VM. It does `first` while no input can come.
    pub(crate) fn leave(mut self, first: impl FnOnce()) {
        first();
        self.paused.take().into_iter().for_each(|(frozen, _input)| frozen.hold.end_vm(Exit::Migrated));
    }
}

impl bellows_migration::Guest for Departure<'_> {
    /// It also seals the layered disks that have grown.
    fn take_written(&mut self) -> Result<PageSet> {
        let has_grown =
            |(_, image): &(String, Image)| image.layered().is_some_and(|it| it.private_bytes() >= WORTH_A_LAYER);
        let (vm, grown) = (self.vm, self.travelling().filter(has_grown).collect());
        let (disks, log) = (vm.prepare_disks(&grown)?, &mut vm.lineage().log);
        Ok(vm.at_rest(|_| vm.fix_disks(disks).and_then(|_| vm.take_for_migration(log)))??)
    }

    fn pause(&mut self) -> Result<PageSet> {
        let input = self.vm.input.try_write_for(LONGEST_CALL);
        let input = input.context("a call that changes the guest takes long: try again when it is done")?;
        let mut lineage = self.vm.lineage();
        let frozen = self.vm.freeze(&mut self.history, &mut lineage, Pace::Paused, false, || Ok(()))?;
        let is_same = |(before, now): (&Image, &Image)| std::ptr::eq(before.file(), now.file());
        ensure!(
            self.images.values().zip(self.vm.images().values()).all(is_same),
            "a drive has been patched meanwhile: try again"
        );
        self.paused = Some((frozen, input));
        Ok(lineage.log.take_for_migration())
    }

    fn resume(&mut self) {
        self.paused = None;
    }

    fn paused_for(&self) -> Duration {
        self.paused.as_ref().map_or(Duration::ZERO, |(frozen, _)| frozen.hold.pause())
    }

    fn brake(&self, on: bool) {
        self.vm.control.set_braked(on);
    }

    /// A memory file's lease may run out meanwhile, since a paused VM cannot move to a copy.
    fn witness(&self) -> Witness {
        let control = self.vm.control.clone();
        Box::new(move || Ok(control.check_precondition()?))
    }
}

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        self.paused = None;
        if !self.vm.has_ended() {
            self.vm.end_log_for_migration(&mut self.vm.lineage().log);
            self.vm.merge_disks_deeper_than(DEEP);
        }
    }
}
