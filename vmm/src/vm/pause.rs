//! Pausing and resuming.
//!
//! A vCPU or a device may be waiting for a page, a disk or a reader that never comes. So each wait for one has a
//! deadline, and a pause that fails leaves the VM running.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::Vm;
use super::devices::Attached;
use crate::Error;

/// How long a pause waits for the devices, for a vCPU's state, and for a copy that stands still.
pub(super) const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) fn pause_devices(devices: &[Attached]) -> Result<(), Error> {
    let deadline = Instant::now() + PAUSE_TIMEOUT;
    devices.iter().for_each(|attached| attached.device.begin_pause());
    let Some(stuck) = devices.iter().find(|attached| !attached.device.await_pause(deadline)) else {
        return Ok(());
    };
    let id = stuck.id.as_ref().map(|id| format!(" {id}")).unwrap_or_default();
    Err(Error::Stuck(format!("the {} device{id}", stuck.section)))
}

impl Vm {
    /// Halts the vCPUs and the devices. Pending discards go on. After an error the VM is as it was.
    pub fn pause(&self) -> Result<(), Error> {
        let _order = self.lock_run_state()?;
        self.halt()
    }

    /// The same, for a caller that holds `run_state`.
    pub(super) fn halt(&self) -> Result<(), Error> {
        let was_running = !self.is_paused();
        if was_running {
            self.check_not_stalled()?;
        }
        let Err(error) = self.control.pause().and_then(|()| pause_devices(&self.devices.virtio)) else { return Ok(()) };
        if was_running {
            self.proceed();
        }
        // A stall that has begun meanwhile is the cause.
        self.check_not_stalled().and(Err(error))
    }

    /// Does `work` in a pause, and tells it whether that is its own. Such a pause does not show in [`Self::is_paused`].
    pub(super) fn at_rest<T>(&self, work: impl FnOnce(bool) -> T) -> Result<T, Error> {
        let _order = self.lock_run_state()?;
        let was_running = !self.is_paused();
        self.control.set_brief(was_running);
        let done = self.halt().map(|()| work(was_running));
        if was_running && done.is_ok() {
            self.proceed();
        }
        self.control.set_brief(false);
        done
    }

    /// Undoes [`Self::pause`].
    pub fn resume(&self) {
        let _order = self.run_state.lock();
        self.proceed();
    }

    /// The same, unless a save or a fork holds the VM and stands still.
    pub(crate) fn try_resume(&self) -> Result<(), Error> {
        self.lock_run_state().map(|_order| self.proceed())
    }

    /// The same, for a caller that holds `run_state`.
    pub(super) fn proceed(&self) {
        self.resumes.fetch_add(1, Relaxed);
        self.job.iter().for_each(|job| job.go_on());
        self.devices.set_paused(false);
        self.control.resume();
    }

    /// Waits for a save or a fork that holds it, for as long as that gets on.
    pub(super) fn lock_run_state(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let order = self.progress.wait(PAUSE_TIMEOUT, |end| self.run_state.try_lock_until(end));
        order.ok_or_else(|| Error::Stuck("an earlier pause, save or fork".into()))
    }
}
