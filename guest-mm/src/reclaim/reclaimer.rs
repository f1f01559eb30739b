//! Decides when to drain, releases unused sources, and has the backings reviewed. It has a thread while there is any of that to do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_on_call::{Duty, Next, OnCall};

use super::Reclaim;
use super::log::{Entry, Wakeup};
use crate::Error;
use crate::error::OnFailure;
use crate::sync::atomic::Ordering::Relaxed;

/// The least time between two looks at the sources.
const SHORTEST_REVIEW: Duration = Duration::from_millis(10);

/// What lasts from one of the reclaimer's threads to the next.
struct Reclaimer {
    reclaim: Arc<Reclaim>,
    on_failure: OnFailure,
    sources_reviewed: Instant,
    review: Option<Instant>,
}

impl Reclaimer {
    fn work(&mut self, patience: Duration) -> Next {
        let (reclaim, on_failure) = (&*self.reclaim, &*self.on_failure);
        let log = &reclaim.log;
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
        loop {
            let drain = log.entries.oldest(|entry| entry.since).and_then(|since| since.checked_add(log.max_age));
            let period = log.max_age.max(SHORTEST_REVIEW);
            let release = self.sources_reviewed.checked_add(period).filter(|_| reclaim.map.has_sources());
            let deadline = [drain, release, self.review].into_iter().flatten().min();
            let wakeup = reclaim.sleep(deadline, patience);
            match wakeup {
                Wakeup::Resting => return Next::Rest(deadline),
                Wakeup::Stop => return Next::Done,
                _ => {}
            }
            if is_due(release) {
                reclaim.map.release_unused_sources();
                self.sources_reviewed = Instant::now();
            }
            if is_due(self.review) {
                reclaim.backings.review(&reclaim.map).unwrap_or_else(on_failure);
                self.review = reclaim.next_review();
            }
            if wakeup > Wakeup::Reconsider || is_due(drain) {
                log.over_budget.store(false, Relaxed);
                let spares = |newest: &Entry| wakeup != Wakeup::Urgent && reclaim.is_growing(newest);
                reclaim.drain_logs(spares).unwrap_or_else(on_failure);
                if patience.is_zero() {
                    return Next::Rest(Some(Instant::now()));
                }
            }
        }
    }
}

impl Reclaim {
    /// It works until [`DiscardLog::stop`](super::DiscardLog::stop). Nobody else may use the space yet.
    pub(crate) fn start_reclaimer(self: &Arc<Self>, prepare: fn(), on_failure: OnFailure) -> Result<OnCall, Error> {
        let (sources_reviewed, review) = (Instant::now(), self.next_review());
        let mut reclaimer = Reclaimer { reclaim: self.clone(), on_failure, sources_reviewed, review };
        let Next::Rest(due) = reclaimer.work(Duration::ZERO) else { unreachable!("nobody has stopped it") };
        let duty =
            Duty { name: "reclaimer".into(), sources: Vec::new(), due, may_block: false, prepare: Box::new(prepare) };
        let on_call = duty.take_on(move |patience| reclaimer.work(patience)).map_err(Error::Thread)?;
        self.log.bell.get_or_init(|| on_call.bell());
        Ok(on_call)
    }

    fn next_review(&self) -> Option<Instant> {
        self.backings.review_period().map(|period| Instant::now() + period)
    }

    /// Rests if neither a wakeup nor the `deadline` comes within `patience`.
    fn sleep(&self, deadline: Option<Instant>, patience: Duration) -> Wakeup {
        let (raised, signal) = &*self.log.wakeup;
        let (mut raised, given_up) = (raised.lock(), Instant::now() + patience);
        *raised = Wakeup::None.max(*raised);
        let near = deadline.filter(|&deadline| deadline <= given_up);
        signal.wait_while_until(&mut raised, |wakeup| *wakeup == Wakeup::None, near.unwrap_or(given_up));
        if *raised == Wakeup::None && near.is_none() {
            *raised = Wakeup::Resting;
            return Wakeup::Resting;
        }
        std::mem::take(&mut *raised)
    }

    /// An arena is probably still handing over its newest block, so a short wait there frees a whole huge page that
    /// would otherwise be split.
    fn is_growing(&self, newest: &Entry) -> bool {
        self.is_part_of_a_huge_page_pending(newest.block) && newest.since.elapsed() < self.log.max_age
    }
}
