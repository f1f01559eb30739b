//! Fixing one moment of a VM, for a save, a fork or a migration.
//!
//! Lock order: the history, the lineage, and then the run state.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::content::Stamp;
use bellows_confine::files::FileId;
use guest_mm::{ArenaId, ByteSize, Gpa, Manifest, NewLayer, Pace, PageSet};
use parking_lot::MutexGuard;
use vm_memory::{Bytes, GuestMemoryBackend};

use super::job::JobState;
use super::pause::Hold;
use super::{Footing, Lineage, MachineState, PmemDigests, SealedDisks, Vm};
use crate::config::VmConfig;
use crate::disk::SavedDisks;
use crate::error::host_call;
use crate::random::random;
use crate::{Error, SnapshotError};

/// Flushing a memory file shows no progress.
const COPY_TIMEOUT: Duration = Duration::from_secs(60);

/// The snapshot that a diff builds on.
#[derive(Clone)]
pub(crate) struct Base {
    pub(crate) stamp: Stamp,
    pub(crate) manifest: Arc<Manifest>,
    /// Its memory file, if that is a diff alone, from which no guest can run.
    pub(crate) alone: Option<FileId>,
}

/// What earlier saves have left.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) base: Option<Base>,
    /// What has changed since that, as of the last try at a save. `None` if that is not tracked.
    pub(crate) dirty: Option<PageSet>,
    pub(crate) footing: Option<Footing>,
    /// The stamp in guest memory, and how often the VM had been resumed when it got that.
    stamp: Option<(Stamp, u64)>,
}

impl History {
    /// No diff can be laid over a compressed file, so the next one is then a full snapshot.
    pub(crate) fn begin_at(&mut self, base: Base) {
        (self.base, self.dirty) = (Some(base).filter(|base| base.manifest.frames.is_none()), None);
    }

    /// Nor over an increment.
    pub(crate) fn stand_on(&mut self, footing: Footing) {
        (self.base, self.dirty, self.footing) = (None, None, Some(footing));
    }

    /// Has the next save stamp the memory anew, also in the same pause. Files with one stamp must be equal, since an
    /// interrupted save is settled by it.
    pub(crate) fn forget_stamp(&mut self) {
        self.stamp = None;
    }
}

/// All of a VM but its memory.
pub(crate) struct Moment {
    pub(crate) time: SystemTime,
    pub(crate) stamp: Stamp,
    pub(crate) config: VmConfig,
    pub(crate) disks: SavedDisks,
    /// A fork has none, since its clones get the very files.
    pub(crate) pmem: PmemDigests,
    pub(crate) job: Option<JobState>,
    pub(crate) machine: MachineState,
}

pub(crate) struct Frozen<'v, C> {
    /// It lacks the digests of the `sealed` disks.
    pub(crate) moment: Moment,
    pub(crate) sealed: SealedDisks,
    pub(crate) capture: C,
    pub(crate) hold: Hold<'v>,
}

impl Vm {
    /// Says whether a fork goes on that has had its answer. No client can tell when that ends, so the next one waits for it.
    pub(crate) fn set_finishing_a_fork(&self, is_so: bool) {
        self.is_finishing_a_fork.store(is_so, Relaxed);
    }

    /// Whoever has it is the only one to save or fork.
    pub(crate) fn history(&self) -> Result<MutexGuard<'_, History>, Error> {
        let flaw = "the VM is being saved or forked already, or moves, or a device comes or goes: wait for that";
        let refusal = || SnapshotError::Refused(flaw.into()).into();
        if self.is_finishing_a_fork.load(Relaxed) {
            let history = self.progress.wait(COPY_TIMEOUT, |end| self.history.try_lock_until(end));
            history.ok_or_else(|| Error::Stuck("an earlier fork".into()))
        } else {
            self.history.try_lock().ok_or_else(refusal)
        }
    }

    pub(super) fn shares_memory(&self) -> bool {
        self.space.shared_regions().next().is_some()
    }

    /// Refuses a save, a fork or a rollback before it makes anything.
    pub(crate) fn check_copyable(&self) -> Result<(), SnapshotError> {
        let flaw = "a guest that has booted with a vhost-user drive cannot be saved, forked, moved or rolled back, since the back end writes to its memory unseen";
        if self.shares_memory() { Err(SnapshotError::Refused(flaw.into())) } else { Ok(()) }
    }

    /// A guest whose command has ended only waits to be stopped.
    pub(crate) fn check_job_goes_on(&self) -> Result<(), SnapshotError> {
        let has_ended = self.job.as_ref().is_some_and(|job| job.has_ended());
        if has_ended { Err(SnapshotError::Refused("the guest's command has ended".into())) } else { Ok(()) }
    }

    /// Waits for a save or a fork that is under way, for as long as it gets on.
    pub(super) fn await_copy(&self) {
        let wait_until =
            |end| (self.has_lost_its_handler() || self.history.try_lock_until(end).is_some()).then_some(());
        if self.progress.wait(COPY_TIMEOUT, wait_until).is_none() {
            tracing::warn!("gave up a save or a fork, which has stood still for {COPY_TIMEOUT:?}");
        }
    }

    pub(crate) fn memory_file_size(&self) -> ByteSize {
        self.space.host_memory().iter().map(|region| region.range().size()).sum()
    }

    /// Pauses a running VM until the hold ends. If the capture is live, that is now. It does `in_the_pause` while the disks are
    /// as their digests say.
    pub(crate) fn freeze_for_save<C>(
        &self,
        history: &mut History,
        pace: Pace,
        in_the_pause: impl FnOnce() -> Result<(), Error>,
        capture: impl FnOnce(&History) -> Result<C, guest_mm::Error>,
    ) -> Result<Frozen<'_, C>, Error> {
        // Even at rest, the stamp and KVM may have to write to a page that is cold.
        self.check_not_stalled().and_then(|()| self.bring_in(SNAPSHOT_STAMP.into()))?;
        let mut lineage = self.lineage();
        let Frozen { moment, sealed, mut hold, .. } = self.freeze(history, &mut lineage, pace, true, in_the_pause)?;
        let capture = capture(history)?;
        if pace == Pace::Live && self.space.why_not_live().is_none() {
            hold.release();
        }
        Ok(Frozen { moment, sealed, capture, hold })
    }

    /// The same for a fork, which leaves the next diff as it would have been.
    pub(crate) fn freeze_for_fork(
        &self,
        history: &mut History,
        lineage: &mut Lineage,
        in_the_pause: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Frozen<'_, NewLayer<'_>>, Error> {
        self.check_not_stalled().and_then(|()| self.log_for_forks(&mut lineage.log))?;
        let Frozen { moment, sealed, mut hold, .. } = self.freeze(history, lineage, Pace::Live, false, in_the_pause)?;
        let capture = self.space.capture_layer(Pace::Live, &lineage.latest, &lineage.dirty)?;
        if capture.is_live() {
            hold.release();
        }
        Ok(Frozen { moment, sealed, capture, hold })
    }

    /// All but the capture.
    pub(super) fn freeze(
        &self,
        history: &mut History,
        lineage: &mut Lineage,
        pace: Pace,
        is_stamped: bool,
        in_the_pause: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Frozen<'_, ()>, Error> {
        if let Some(reason) = self.space.why_not_live().filter(|_| pace == Pace::Live && !self.is_paused()) {
            tracing::info!("the VM pauses while its memory is copied, since {reason}");
        }
        lineage.latest.await_whole().map_err(guest_mm::Error::Orphaned)?;
        let pause = self.recall_loans()?;
        let images = self.images();
        let disks = self.prepare_disks(&images)?;
        // What is pending now need not be discarded in the pause.
        self.space.reclaim()?;
        let hold = self.hold(self.run_state.order.lock())?.after(pause);
        self.check_job_goes_on()?;
        let config = self.config();
        if !images.iter().zip(self.images().values()).all(|((_, before), now)| std::ptr::eq(before.file(), now.file()))
        {
            return Err(SnapshotError::Refused("a drive has been patched meanwhile: try again".into()).into());
        }
        let stamp = if is_stamped { self.stamp(history)? } else { Stamp::default() };
        // Reading a vCPU's state may make KVM write to guest memory, so that comes first.
        let (machine, job) = (self.machine_state()?, self.job.as_ref().map(|ports| ports.save()));
        let (disks, sealed) = self.fix_disks(disks)?;
        in_the_pause()?;
        self.read_dirty_logs(history, lineage, config.machine.track_dirty_pages)?;
        let moment = Moment { time: SystemTime::now(), stamp, config, disks, pmem: PmemDigests::new(), job, machine };
        Ok(Frozen { moment, sealed, capture: (), hold })
    }

    /// Adds what has been written since the last call to what the next diff, increment and fork must hold.
    fn read_dirty_logs(&self, history: &mut History, lineage: &mut Lineage, tracks_diffs: bool) -> Result<(), Error> {
        if !tracks_diffs && !lineage.log.is_on() {
            return Ok(());
        }
        let dirty = self.take_log(&mut lineage.log)?;
        if tracks_diffs {
            history.dirty.get_or_insert_default().unite(&dirty);
        }
        history.footing.iter_mut().filter_map(|it| it.changed.as_mut()).for_each(|changed| changed.unite(&dirty));
        if lineage.latest.depth() > 0 {
            lineage.dirty.unite(&dirty);
        }
        Ok(())
    }

    /// Saves of one pause have one stamp, so that their memory files are equal.
    fn stamp(&self, history: &mut History) -> Result<Stamp, Error> {
        let resumes = self.run_state.resumes();
        if let Some((stamp, _)) = history.stamp.filter(|&(_, then)| then == resumes) {
            return Ok(stamp);
        }
        let stamp = Stamp(random().map_err(host_call("make a random stamp"))?);
        let arena = self.space.arena(ArenaId(0));
        // No guest has a reason to put the page into its balloon, and any can.
        arena.deflate(&[Gpa::from(SNAPSHOT_STAMP).gfn()]);
        let written = arena.access().write_slice(&stamp.0, SNAPSHOT_STAMP);
        written.map_err(std::io::Error::other).map_err(host_call("stamp the guest's memory"))?;
        history.stamp = Some((stamp, resumes));
        Ok(stamp)
    }
}
