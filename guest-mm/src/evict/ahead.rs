//! Eviction ahead of need: the oldest pages go while there is room, for as long as the guest hardly misses them.
//!
//! Each stall puts the next step off by so long that stalls stay a small share of the time, whatever the step has cost. Steps
//! double while nothing is missed. Steering by stall time is the idea of Senpai (Weiner et al., "TMO", ASPLOS 2022).
//!
//! The oldest pages of all are the guest's kernel, and pages of one age tend to be used alike. So after a stall it goes on at another age.

use std::time::{Duration, Instant};

use crate::addr::BLOCK_PAGES;

const PERIOD: Duration = Duration::from_secs(1);
/// A stall is paid for by so many times its length. That is a quarter of the 2% that the guest may lose, since a pager sees
/// neither the way to it and back, nor what the eviction has cost in the EPT.
const PRICE: u32 = 200;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
const LEAST_STEP: u64 = BLOCK_PAGES / 4;
/// The golden section, whose multiples spread most evenly.
const LEAP: f64 = 0.618;

pub(super) struct Ahead {
    due: Instant,
    /// All of the guest's so far.
    stalled: Duration,
    step: u64,
    passed_over: f64,
}

impl Ahead {
    pub(super) fn new(now: Instant, stalled: Duration) -> Self {
        Self { due: now + PERIOD, stalled, step: LEAST_STEP, passed_over: 0.0 }
    }

    pub(super) fn due(&self) -> Instant {
        self.due
    }

    /// The share of the oldest blocks that the next step leaves alone.
    pub(super) fn passed_over(&self) -> f64 {
        self.passed_over
    }

    /// How many of the `resident` pages are to go now.
    pub(super) fn decide(&mut self, now: Instant, stalled: Duration, resident: u64) -> u64 {
        if now < self.due {
            return 0;
        }
        let price = (stalled - std::mem::replace(&mut self.stalled, stalled)).saturating_mul(PRICE);
        if price > PERIOD / 2 {
            (self.due, self.step) = (now + price.min(LONGEST_WAIT), LEAST_STEP);
            self.passed_over = (self.passed_over + LEAP).fract();
            return 0;
        }
        let pages = self.step.min(resident / 16).max(LEAST_STEP).min(resident);
        // A guest that has nothing left is seldom looked at.
        (self.due, self.step) = (now + if pages > 0 { PERIOD } else { 10 * PERIOD }, 2 * pages);
        pages
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn cold_pages_leave_quickly_and_a_hot_set_costs_less_than_its_share_of_the_time() {
        let (start, hot, refault) = (Instant::now(), 1 << 14, Duration::from_micros(60));
        let (mut ahead, mut resident, mut stalled) = (Ahead::new(start, Duration::ZERO), 1 << 18, Duration::ZERO);
        let mut lean_at = None;
        while ahead.due() < start + 600 * PERIOD {
            let now = ahead.due();
            resident -= ahead.decide(now, stalled, resident);
            if resident <= hot {
                stalled += refault * (hot - std::mem::replace(&mut resident, hot)) as u32;
                lean_at.get_or_insert(now - start);
            }
        }
        assert!(lean_at.unwrap() < 60 * PERIOD && (PERIOD..3 * PERIOD).contains(&stalled), "{lean_at:?} {stalled:?}");
    }

    #[test]
    fn old_blocks_that_are_in_use_do_not_keep_younger_cold_ones_in() {
        let (start, refault) = (Instant::now(), Duration::from_millis(100));
        // By age, whether each block that has never come back is in use.
        let (mut blocks, mut back) = ([[true; 24], [false; 24], [false; 24]].concat(), 0);
        let (mut ahead, mut stalled) = (Ahead::new(start, Duration::ZERO), Duration::ZERO);
        while ahead.due() < start + 120 * PERIOD {
            let pages = ahead.decide(ahead.due(), stalled, (blocks.len() as u64 + back) * BLOCK_PAGES);
            let first = (blocks.len() as f64 * ahead.passed_over()) as usize;
            let taken = first..blocks.len().min(first + pages.div_ceil(BLOCK_PAGES) as usize);
            let missed = blocks.drain(taken).filter(|&is_hot| is_hot).count();
            (stalled, back) = (stalled + refault * missed as u32, back + missed as u64);
        }
        let cold = blocks.iter().filter(|&&is_hot| !is_hot).count();
        assert!(cold < 12 && stalled < PERIOD, "{cold} {stalled:?}");
    }
}
