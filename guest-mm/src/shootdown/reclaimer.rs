//! The thread that decides when to drain, releases unused sources, and watches for a drought.

use std::time::{Duration, Instant};

use super::drain::drain_logs;
use super::log::{Alarm, Entry};
use crate::drought;
use crate::space::Core;
use crate::sync::atomic::Ordering::Relaxed;

/// The least time between two looks at the sources.
const SHORTEST_REVIEW: Duration = Duration::from_millis(10);

pub(crate) fn run_reclaimer(core: &Core) {
    let (shootdowns, mut reviewed) = (&core.shootdowns, Instant::now());
    let mut pool_review = core.drought.as_ref().map(|_| Instant::now() + drought::REVIEW);
    loop {
        let deadline =
            shootdowns.log.oldest(|entry| entry.since).and_then(|since| since.checked_add(shootdowns.max_age));
        let review = reviewed.checked_add(shootdowns.max_age.max(SHORTEST_REVIEW)).filter(|_| core.has_sources());
        let alarm = {
            let (raised, signal) = &*shootdowns.alarm;
            let (mut raised, quiet) = (raised.lock(), |alarm: &mut Alarm| *alarm == Alarm::None);
            match deadline.into_iter().chain(review).chain(pool_review).min() {
                Some(deadline) => _ = signal.wait_while_until(&mut raised, quiet, deadline),
                None => signal.wait_while(&mut raised, quiet),
            }
            std::mem::take(&mut *raised)
        };
        if review.is_some_and(|at| at <= Instant::now()) {
            core.release_sources();
            reviewed = Instant::now();
        }
        if let Some(drought) = core.drought.as_ref().filter(|_| pool_review <= Some(Instant::now())) {
            drought.review(core).unwrap_or_else(&core.on_failure);
            pool_review = Some(Instant::now() + drought::REVIEW);
        }
        match alarm {
            Alarm::Stop => return,
            Alarm::None | Alarm::Reconsider if deadline.is_none_or(|at| at > Instant::now()) => continue,
            _ => {}
        }
        shootdowns.over_budget.store(false, Relaxed);
        // An arena is probably still handing over its newest block, so a little patience there
        // frees a whole huge page that would otherwise be split.
        let can_wait = |newest: &Entry| {
            let (pages, flags) = core.table.read(newest.block);
            let huge = if core.managed() { flags.huge } else { core.host.transparent };
            let partial = huge && !pages.pending.is_full();
            alarm != Alarm::Urgent && partial && newest.since.elapsed() < shootdowns.max_age
        };
        if let Err(error) = drain_logs(core, can_wait) {
            (core.on_failure)(error);
        }
    }
}
