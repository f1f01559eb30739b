//! Lets faults have a core that post-copy's background copy holds. Linux would let them wait for the end of its slice, so its threads
//! ask for a long one, which others may cut short, and yield often.
//!
//! A thread that yields to a busy one loses a whole slice, and on a busy host the copy would crawl. So such losses have a budget.

use std::time::{Duration, Instant};

/// No fault takes this long, and no step of the copy.
const SLICE: Duration = Duration::from_millis(1);
/// What each step may lose: about half of its own time. The clock would be no measure, since the two sides lose in turns.
const ALLOWANCE: Duration = Duration::from_micros(25);
/// So much may be lost at once.
const CREDIT: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Courtesy {
    /// The losses that no step has made up for.
    debt: Duration,
}

impl Courtesy {
    /// After each step of the copy.
    pub(crate) fn give_way(&mut self) {
        self.step(|| {
            let start = Instant::now();
            std::thread::yield_now();
            start.elapsed()
        });
    }

    fn step(&mut self, be_away: impl FnOnce() -> Duration) {
        self.debt = self.debt.saturating_sub(ALLOWANCE);
        self.debt += (self.debt < CREDIT).then(be_away).filter(|&away| away > SLICE).unwrap_or_default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 100,000 steps it gives way, when that takes so many microseconds in each.
    fn yields(away: impl Fn(u32) -> u64) -> u32 {
        let (mut courtesy, mut count) = (Courtesy::default(), 0);
        for step in 0..100_000 {
            courtesy.step(|| {
                count += 1;
                Duration::from_micros(away(step))
            });
        }
        count
    }

    #[test]
    fn it_always_gives_way_to_faults_and_loses_only_its_allowance_to_a_busy_host() {
        assert_eq!(yields(|step| if step % 500 == 0 { 4000 } else { 100 }), 100_000);
        assert_eq!(yields(|_| 5000), 510);
    }
}
