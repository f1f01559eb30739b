//! Pausing and resuming.
//!
//! A vCPU or a device may be waiting for a page, a disk or a reader that never comes. So each wait for one has a
//! deadline, and a pause that fails leaves the VM running.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::control::Control;
use super::job::Ports;
use super::sizing::Alarm;
use super::virtio::Virtio;
use super::{Exit, Vm};
use crate::Error;

/// How long a pause waits for the devices, for a vCPU's state, and for a copy that stands still.
pub(super) const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);

/// All that a pause holds back.
pub(super) struct RunState {
    /// Orders pauses and resumes, which may wait long.
    pub(super) order: Mutex<()>,
    /// Relaxed: `order` orders it.
    resumes: AtomicU64,
    /// The guest goes on elsewhere, so its devices never may here. Relaxed, for the same reason.
    is_final: AtomicBool,
    control: Arc<Control>,
    virtio: Arc<Virtio>,
    job: Option<Arc<Ports>>,
    /// The governor's, which rests during a pause.
    pub(super) alarm: Arc<Alarm>,
    gone_on: Arc<Notify>,
}

impl RunState {
    pub(super) fn new(control: Arc<Control>, virtio: Arc<Virtio>, job: Option<Arc<Ports>>, alarm: Arc<Alarm>) -> Self {
        let gone_on = Arc::default();
        Self { order: Mutex::new(()), resumes: 0.into(), is_final: false.into(), control, virtio, job, alarm, gone_on }
    }

    pub(super) fn is_final(&self) -> bool {
        self.is_final.load(Relaxed)
    }

    /// How often the VM has gone on.
    pub(super) fn resumes(&self) -> u64 {
        self.resumes.load(Relaxed)
    }

    /// For a caller that holds `order`. After an error some devices may be held back.
    pub(super) fn halt(&self) -> Result<(), Error> {
        self.halt_within(PAUSE_TIMEOUT)
    }

    /// For the same caller. Whatever waits for a page just now rests as soon as that has come.
    pub(super) fn begin_halt(&self) {
        self.control.begin_pause();
        self.virtio.all().iter().for_each(|attached| attached.device.begin_pause());
    }

    fn halt_within(&self, patience: Duration) -> Result<(), Error> {
        self.control.pause(patience)?;
        let (all, deadline) = (self.virtio.all(), Instant::now() + patience);
        all.iter().for_each(|attached| attached.device.begin_pause());
        let Some(stuck) = all.iter().find(|attached| !attached.device.await_pause(deadline)) else {
            return Ok(());
        };
        let id = stuck.id.as_ref().map(|id| format!(" {id}")).unwrap_or_default();
        Err(Error::Stuck(format!("the {} device{id}", stuck.section.name())))
    }

    fn proceed(&self) {
        if self.is_final() {
            return;
        }
        self.resumes.fetch_add(1, Relaxed);
        self.job.iter().for_each(|job| job.go_on());
        self.virtio.all().iter().for_each(|attached| attached.device.set_paused(false));
        self.control.resume();
        self.alarm.ring();
        self.gone_on.notify_waiters();
    }

    /// Its holder has yet to halt the VM.
    pub(super) fn hold<'r>(&'r self, order: MutexGuard<'r, ()>) -> Hold<'r> {
        let was_running = !self.control.is_paused();
        self.control.set_held(was_running);
        Hold { run_state: self, order: Some(order), was_running, since: Instant::now(), pause: Duration::ZERO }
    }
}

/// A pause of Bellows' own. It ends by itself, and so does not show in [`Vm::is_paused`].
pub(crate) struct Hold<'r> {
    run_state: &'r RunState,
    order: Option<MutexGuard<'r, ()>>,
    was_running: bool,
    since: Instant,
    /// The pauses that are over.
    pause: Duration,
}

impl Hold<'_> {
    /// Counts an earlier `pause` as its own.
    pub(super) fn after(mut self, pause: Duration) -> Self {
        self.pause += pause;
        self
    }

    pub(super) fn release(&mut self) {
        if let Some(_order) = self.order.take() {
            if self.was_running {
                self.run_state.proceed();
            }
            self.run_state.control.set_held(false);
            self.pause += self.since.elapsed();
        }
    }

    /// Ends the VM, whose devices do not go on either.
    pub(crate) fn end_vm(self, exit: Exit) {
        self.run_state.is_final.store(true, Relaxed);
        self.run_state.control.end(exit);
    }

    pub(super) fn was_running(&self) -> bool {
        self.was_running
    }

    /// How long the VM has been held so far.
    pub(crate) fn pause(&self) -> Duration {
        self.pause + self.order.as_ref().map_or(Duration::ZERO, |_| self.since.elapsed())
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

impl Vm {
    /// Halts the vCPUs and the devices. Pending discards go on. After an error the VM is as it was.
    pub fn pause(&self) -> Result<(), Error> {
        let _order = self.lock_run_state()?;
        let was_running = !self.is_paused();
        self.halt(was_running).inspect_err(|_| _ = was_running.then(|| self.run_state.proceed()))
    }

    fn halt(&self, was_running: bool) -> Result<(), Error> {
        if was_running {
            self.check_not_stalled()?;
        }
        // A stall that has begun meanwhile is the cause.
        self.run_state.halt().or_else(|error| self.check_not_stalled().and(Err(error)))
    }

    /// Halts the VM until the hold ends.
    pub(super) fn hold<'v>(&'v self, order: MutexGuard<'v, ()>) -> Result<Hold<'v>, Error> {
        let hold = self.run_state.hold(order);
        self.halt(hold.was_running).map(|()| hold)
    }

    /// The same, unless it is at rest already, or its vCPUs or its devices take longer than `patience`.
    pub(super) fn hold_within(&self, patience: Duration) -> Option<Hold<'_>> {
        let order = self.run_state.order.try_lock().filter(|_| self.control.is_running())?;
        Some(self.run_state.hold(order)).filter(|_| self.run_state.halt_within(patience).is_ok())
    }

    /// Does `work` in a hold, and tells it whether the VM was running.
    pub(super) fn at_rest<T>(&self, work: impl FnOnce(bool) -> T) -> Result<T, Error> {
        self.hold(self.lock_run_state()?).map(|hold| work(hold.was_running))
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self) {
        let _order = self.run_state.order.lock();
        self.run_state.proceed();
    }

    /// If the VM is paused, what ends when it goes on. That does not keep the VM.
    pub(crate) fn end_of_pause(&self) -> Option<impl Future<Output = ()> + use<>> {
        Some(self.run_state.gone_on.clone().notified_owned()).filter(|_| self.is_paused())
    }

    /// As [`Self::resume`], unless a save or a fork holds the VM and stands still.
    pub(crate) fn try_resume(&self) -> Result<(), Error> {
        self.lock_run_state().map(|_order| self.run_state.proceed())
    }

    /// Waits for a save or a fork that holds it, for as long as that gets on.
    pub(super) fn lock_run_state(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let order = self.progress.wait(PAUSE_TIMEOUT, |end| self.run_state.order.try_lock_until(end));
        order.ok_or_else(|| Error::Stuck("an earlier pause, save or fork".into()))
    }
}
