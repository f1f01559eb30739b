//! Lets faults have a core that post-copy's background copy holds. Linux would let them wait for the end of its slice, so its threads
//! ask for a long one, which others may cut short, and yield often.
//!
//! A thread that yields to a busy one loses a whole slice, and on a busy host the copy would crawl. So such losses have a budget.

use std::time::{Duration, Instant};

/// No fault takes this long, and no step of the copy.
const SLICE: Duration = Duration::from_millis(1);
/// Slices that are lost may take one part in so many of the time.
const PARTS: u32 = 2;
/// They may come all at once for so much of it.
const CREDIT: Duration = Duration::from_millis(300);

pub(crate) struct Courtesy {
    /// When the losses so far will have been made up for.
    even_at: Instant,
}

impl Courtesy {
    pub(crate) fn new() -> Self {
        Self { even_at: Instant::now() }
    }

    pub(crate) fn give_way(&mut self) {
        let start = Instant::now();
        if self.is_affordable(start) {
            std::thread::yield_now();
            self.note(start, start.elapsed());
        }
    }

    fn is_affordable(&self, now: Instant) -> bool {
        self.even_at < now + CREDIT
    }

    fn note(&mut self, start: Instant, away: Duration) {
        if away > SLICE {
            self.even_at = self.even_at.max(start) + away * PARTS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 100,000 steps of 50 µs it gives way, when each time that takes so long.
    fn yields(away: impl Fn(u32) -> Duration) -> usize {
        let (mut courtesy, mut now) = (Courtesy::new(), Instant::now());
        let step = |&step: &u32| {
            now += Duration::from_micros(50);
            let gives_way = courtesy.is_affordable(now);
            if gives_way {
                courtesy.note(now, away(step));
                now += away(step);
            }
            gives_way
        };
        (0..100_000).filter(step).count()
    }

    #[test]
    fn it_always_gives_way_to_faults_and_loses_half_of_its_time_to_a_busy_host() {
        assert_eq!(yields(|step| Duration::from_micros(if step % 500 == 0 { 4000 } else { 100 })), 100_000);
        assert!((1250..1350).contains(&yields(|_| Duration::from_millis(4))));
    }
}
