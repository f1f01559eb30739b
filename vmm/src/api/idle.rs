//! What is done for a guest that hardly runs. Both are tasks of the API's thread.

use std::sync::Arc;
use std::time::Duration;

use bellows_confine::process::{self, one_line};

use super::threads::Threads;
use super::{Monitor, controls};

/// The idle time is watched in so many parts.
const LOOKS: u32 = 4;
/// A guest idles if it runs for less than one part in so many of the time.
const IDLING: u32 = 20;

/// The first stretch in which a guest may be found idle. Each further one is twice as long, up to the second of these.
const FIRST_LOOK: Duration = Duration::from_millis(250);
/// A guest that waits for its memory or for a core seems idle too, but hardly for so long.
const LONGEST_LOOK: Duration = Duration::from_secs(4);
/// Each may read all of the guest's private memory.
const MOST_PASSES: u32 = 8;

/// How long the vCPUs had run at the start of a look.
struct Activity<'m> {
    monitor: &'m Monitor,
    vcpu_time: Duration,
}

impl<'m> Activity<'m> {
    fn from_now_on(monitor: &'m Monitor) -> Self {
        Self { monitor, vcpu_time: monitor.vm().map_or(Duration::ZERO, |vm| vm.vcpu_time()) }
    }

    /// Whether it has done more than idle, in a `stretch` that ends now.
    fn has_run_in(self, stretch: Duration) -> bool {
        Self::from_now_on(self.monitor).vcpu_time.saturating_sub(self.vcpu_time) * IDLING > stretch
    }
}

/// Frees what a restore or a fork has left behind, whenever the guest comes to rest. That ends with its first long rest.
pub(super) async fn lighten(monitor: &Arc<Monitor>, threads: &Threads) {
    monitor.has_started.notified().await;
    let (mut next, mut passes, mut is_due) = (FIRST_LOOK, 0, true);
    while passes < MOST_PASSES && monitor.vm().is_ok_and(|vm| vm.space().may_have_copies()) {
        let (look, activity) = (next, Activity::from_now_on(monitor));
        tokio::time::sleep(look).await;
        next = LONGEST_LOOK.min(2 * look);
        if let Some(resumed) = monitor.vm().ok().and_then(|vm| vm.end_of_pause()) {
            resumed.await;
            next = FIRST_LOOK;
        } else if activity.has_run_in(look) {
            is_due = true;
        } else if is_due {
            passes += 1;
            let monitor = monitor.clone();
            let work = move || Ok(monitor.vm()?.share_again().inspect(|_| process::trim_heap())?);
            match threads.call(work).await.flatten() {
                Ok(None) => {}
                Ok(Some(freed)) => {
                    tracing::debug!("the idle guest shares {} pages again", freed.pages());
                    is_due = false;
                }
                Err(error) => return tracing::warn!("the idle guest keeps its copies of pages: {}", one_line(&*error)),
            }
        } else if look == LONGEST_LOOK {
            return;
        }
    }
}

/// Hibernates a guest that has had no input, and has hardly run, for its `hibernate_after_s`.
///
/// It sets no timer while there is no idle time, nor while the memory of a hibernating guest stays away.
pub(super) async fn watch(monitor: &Arc<Monitor>, threads: &Threads) {
    let mut idle_looks = 0;
    loop {
        if let Some(filled) = monitor.vm().ok().filter(|_| idle_looks > LOOKS).map(|vm| vm.next_fill()) {
            filled.await;
        }
        let after = monitor.config().memory.hibernate_after_s.filter(|&it| it > 0 && monitor.vm().is_ok());
        let look = after.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()) / LOOKS);
        let activity = Activity::from_now_on(monitor);
        let is_changed = tokio::time::timeout(look, monitor.idle_time_changed.notified()).await.is_ok();
        let has_run = activity.has_run_in(look);
        let had_input = monitor.vm().is_ok_and(|vm| vm.space().take_input());
        idle_looks = if is_changed || has_run || had_input { 0 } else { (idle_looks + 1).min(LOOKS + 1) };
        if idle_looks == LOOKS {
            let monitor = monitor.clone();
            if let Err(error) = threads.call(move || controls::hibernate(&monitor).map(drop)).await.flatten() {
                tracing::warn!("cannot hibernate the idle guest: {}", one_line(&*error));
            }
            // What its timers bring back at once is no sign of work.
            tokio::time::sleep(look).await;
        }
    }
}
