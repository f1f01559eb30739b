//! The thread that decides when to drain.

use std::time::Instant;

use super::drain::drain_logs;
use super::log::{Alarm, Entry};
use crate::space::Core;
use crate::sync::atomic::Ordering::Relaxed;

pub(crate) fn run_reclaimer(core: &Core) {
    let shootdowns = &core.shootdowns;
    loop {
        let oldest = shootdowns.logs.iter().filter_map(|log| Some(log.lock().first()?.since)).min();
        let deadline = oldest.and_then(|since| since.checked_add(shootdowns.max_age));
        let alarm = {
            let (raised, signal) = &*shootdowns.alarm;
            let (mut raised, quiet) = (raised.lock(), |alarm: &mut Alarm| *alarm == Alarm::None);
            match deadline {
                Some(deadline) => _ = signal.wait_while_until(&mut raised, quiet, deadline),
                None => signal.wait_while(&mut raised, quiet),
            }
            std::mem::take(&mut *raised)
        };
        match alarm {
            Alarm::Stop => return,
            Alarm::None | Alarm::Logged if deadline.is_none_or(|at| at > Instant::now()) => continue,
            _ => {}
        }
        shootdowns.over_budget.store(false, Relaxed);
        // An arena is probably still handing over its newest block, so a little patience there
        // frees a whole huge page that would otherwise be split.
        let can_wait = |newest: &Entry| {
            let (pages, flags) = core.table.read(newest.block);
            let partial = flags.huge && !pages.pending.is_full();
            alarm != Alarm::Urgent && partial && newest.since.elapsed() < shootdowns.max_age
        };
        if let Err(error) = drain_logs(core, can_wait) {
            (core.on_failure)(error);
        }
    }
}
