//! The thread that decides when to drain, releases unused sources, and has the backings reviewed.

use std::time::{Duration, Instant};

use super::Reclaim;
use super::log::{Entry, Wakeup};
use crate::Error;
use crate::sync::atomic::Ordering::Relaxed;

/// The least time between two looks at the sources.
const SHORTEST_REVIEW: Duration = Duration::from_millis(10);

impl Reclaim {
    /// Until [`DiscardLog::stop`](super::DiscardLog::stop).
    pub(crate) fn run(&self, on_failure: &dyn Fn(Error)) {
        let log = &self.log;
        let next_review = || self.backings.review_period().map(|period| Instant::now() + period);
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
        let mut sources_reviewed = Instant::now();
        let mut review = next_review();
        loop {
            let drain = log.entries.oldest(|entry| entry.since).and_then(|since| since.checked_add(log.max_age));
            let release =
                sources_reviewed.checked_add(log.max_age.max(SHORTEST_REVIEW)).filter(|_| self.map.has_sources());
            let wakeup = self.sleep([drain, release, review].into_iter().flatten().min());
            if is_due(release) {
                self.map.release_unused_sources();
                sources_reviewed = Instant::now();
            }
            if is_due(review) {
                self.backings.review(&self.map).unwrap_or_else(on_failure);
                review = next_review();
            }
            match wakeup {
                Wakeup::Stop => return,
                Wakeup::None | Wakeup::Reconsider if !is_due(drain) => continue,
                _ => {}
            }
            log.over_budget.store(false, Relaxed);
            self.drain_logs(|newest| wakeup != Wakeup::Urgent && self.is_growing(newest)).unwrap_or_else(on_failure);
        }
    }

    fn sleep(&self, deadline: Option<Instant>) -> Wakeup {
        let (raised, signal) = &*self.log.wakeup;
        let mut raised = raised.lock();
        let is_quiet = |wakeup: &mut Wakeup| *wakeup == Wakeup::None;
        match deadline {
            Some(deadline) => _ = signal.wait_while_until(&mut raised, is_quiet, deadline),
            None => signal.wait_while(&mut raised, is_quiet),
        }
        std::mem::take(&mut *raised)
    }

    /// An arena is probably still handing over its newest block, so a short wait there frees a whole huge page that
    /// would otherwise be split.
    fn is_growing(&self, newest: &Entry) -> bool {
        self.is_part_of_a_huge_page_pending(newest.block) && newest.since.elapsed() < self.log.max_age
    }
}
