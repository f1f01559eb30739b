//! Fixing one moment of a VM, for a save or a fork.
//!
//! Lock order: the history, and then the run state.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use bellows_arch::layout::SNAPSHOT_STAMP;
use bellows_confine::content::Stamp;
use bellows_confine::files::FileId;
use guest_mm::{ArenaId, ByteSize, Capture, Gpa, Manifest, Pace, PageSet};
use parking_lot::MutexGuard;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestMemoryBackend};

use super::job::JobState;
use super::{MachineState, Vm};
use crate::config::VmConfig;
use crate::disk::SavedDisks;
use crate::error::host_call;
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
    /// The stamp in guest memory, and how often the VM had been resumed when it got that.
    stamp: Option<(Stamp, u64)>,
}

impl History {
    pub(crate) fn begin_at(&mut self, base: Base) {
        (self.base, self.dirty) = (Some(base), None);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Save,
    /// Leaves the next diff as it would have been.
    Fork,
}

/// All of a VM but its memory.
pub(crate) struct Moment {
    pub(crate) time: SystemTime,
    pub(crate) stamp: Stamp,
    pub(crate) config: VmConfig,
    pub(crate) disks: SavedDisks,
    pub(crate) job: Option<JobState>,
    pub(crate) machine: MachineState,
}

/// Keeps the VM paused for as long as the capture needs that.
pub(crate) struct Hold<'v> {
    vm: &'v Vm,
    order: Option<MutexGuard<'v, ()>>,
    was_running: bool,
    since: Instant,
    pause: Duration,
}

impl Hold<'_> {
    fn release(&mut self) {
        if let Some(_order) = self.order.take() {
            if self.was_running {
                self.vm.proceed();
            }
            self.pause = self.since.elapsed();
        }
    }

    /// Stops the VM, whose devices do not go on either.
    pub(crate) fn stop(mut self) {
        self.was_running = false;
        self.vm.stop();
    }

    /// Returns how long the VM was held.
    pub(crate) fn end(mut self) -> Duration {
        self.release();
        self.pause
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

pub(crate) struct Frozen<'v> {
    pub(crate) moment: Moment,
    pub(crate) capture: Capture<'v>,
    pub(crate) hold: Hold<'v>,
}

impl Vm {
    /// Whoever has it is the only one to save or fork.
    pub(crate) fn history(&self) -> Result<MutexGuard<'_, History>, Error> {
        let refusal = || SnapshotError::Refused("the VM is being saved or forked already: wait for that".into()).into();
        self.history.try_lock().ok_or_else(refusal)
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

    /// Pauses a running VM until the hold ends. If the capture is live, that is now.
    pub(crate) fn freeze(&self, history: &mut History, pace: Pace, purpose: Purpose) -> Result<Frozen<'_>, Error> {
        self.freeze_with(history, pace, purpose, || Ok(()))
    }

    /// The same, and does `in_the_pause` while the disks are as their digests say.
    pub(crate) fn freeze_with(
        &self,
        history: &mut History,
        pace: Pace,
        purpose: Purpose,
        in_the_pause: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Frozen<'_>, Error> {
        if let Some(reason) = self.space.why_not_live().filter(|_| pace == Pace::Live && !self.is_paused()) {
            tracing::info!("the VM pauses while its memory is copied, since {reason}");
        }
        // Even at rest, the stamp and KVM may have to write to a page that is cold.
        self.check_not_stalled()?;
        if purpose == Purpose::Save {
            self.bring_in(SNAPSHOT_STAMP.into())?;
        }
        self.prepare_digests()?;
        // What is pending now need not be discarded in the pause.
        self.space.reclaim()?;
        let order = Some(self.run_state.lock());
        let mut hold =
            Hold { vm: self, order, was_running: !self.is_paused(), since: Instant::now(), pause: Duration::ZERO };
        self.halt()?;
        let stamp = if purpose == Purpose::Save { self.stamp(history)? } else { Stamp::default() };
        // Reading a vCPU's state may make KVM write to guest memory, so that comes first.
        let (machine, job) = (self.machine_state()?, self.job.as_ref().map(|ports| ports.save()));
        let disks = self.digest_disks()?;
        in_the_pause()?;
        let moment = Moment { time: SystemTime::now(), stamp, config: self.config(), disks, job, machine };
        let capture = self.space.capture(pace)?;
        if purpose == Purpose::Save {
            self.take_dirty_log(|range| self.space.mark_dirty(range))?;
            self.space.take_dirty().inspect(|dirty| history.dirty.get_or_insert_default().unite(dirty));
        }
        if capture.is_live() {
            hold.release();
        }
        Ok(Frozen { moment, capture, hold })
    }

    /// Saves of one pause have one stamp, so that their memory files are equal.
    fn stamp(&self, history: &mut History) -> Result<Stamp, Error> {
        let (resumes, mut stamp) = (self.resumes.load(Relaxed), Stamp::default());
        if let Some((stamp, _)) = history.stamp.filter(|&(_, then)| then == resumes) {
            return Ok(stamp);
        }
        getrandom(&mut stamp.0, GetRandomFlags::empty()).map_err(host_call("make a random stamp"))?;
        let arena = self.space.arena(ArenaId(0));
        // No guest has a reason to put the page into its balloon, and any can.
        arena.deflate(&[Gpa::from(SNAPSHOT_STAMP).gfn()]);
        let written = arena.access().write_slice(&stamp.0, SNAPSHOT_STAMP);
        written.map_err(std::io::Error::other).map_err(host_call("stamp the guest's memory"))?;
        history.stamp = Some((stamp, resumes));
        Ok(stamp)
    }
}
