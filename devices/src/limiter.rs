//! Token buckets that limit a device's bytes and operations.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A wait is cut to this, so that no setting can overflow a time.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// One bucket's settings. A size or a refill time of zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    /// The tokens that it holds, and starts with.
    pub size: u64,
    /// How long it takes to fill from empty.
    pub refill: Duration,
    /// Further tokens that are spent first, and never come back.
    pub burst: u64,
}

/// The rates of both buckets. One that is absent stays as it is, which at first is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// A token for each byte.
    pub bytes: Option<Rate>,
    /// A token for each request or frame.
    pub operations: Option<Rate>,
}

struct Bucket {
    size: f64,
    per_second: f64,
    burst: u64,
    /// Below zero after a request that was larger than the bucket.
    level: f64,
    filled: Instant,
}

impl Bucket {
    fn new(Rate { size, refill, burst }: Rate, now: Instant) -> Option<Self> {
        let (is_limit, size) = (size > 0 && !refill.is_zero(), size as f64);
        is_limit.then(|| Self { size, per_second: size / refill.as_secs_f64(), burst, level: size, filled: now })
    }

    /// A cost above the size needs a full bucket, and is paid off afterwards.
    fn wait_for(&mut self, cost: u64, now: Instant) -> Duration {
        let gained = now.saturating_duration_since(self.filled).as_secs_f64() * self.per_second;
        (self.level, self.filled) = ((self.level + gained).min(self.size), now);
        let lacking = (cost.saturating_sub(self.burst) as f64).min(self.size) - self.level;
        Duration::from_secs_f64((lacking / self.per_second).clamp(0.0, LONGEST_WAIT.as_secs_f64()))
    }

    fn take(&mut self, cost: u64) {
        self.level -= cost.saturating_sub(self.burst) as f64;
        self.burst = self.burst.saturating_sub(cost);
    }
}

/// The bucket for bytes, and that for operations.
#[derive(Default)]
pub(crate) struct Limiter(Mutex<[Option<Bucket>; 2]>);

impl Limiter {
    pub(crate) fn new(limits: Limits) -> Self {
        let limiter = Self::default();
        limiter.update(limits);
        limiter
    }

    pub(crate) fn update(&self, Limits { bytes, operations }: Limits) {
        for (bucket, rate) in self.0.lock().iter_mut().zip([bytes, operations]) {
            if let Some(rate) = rate {
                *bucket = Bucket::new(rate, Instant::now());
            }
        }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.0.lock().iter().all(Option::is_none)
    }

    /// Takes the tokens for one operation from both buckets, or from neither and says when to ask again.
    pub(crate) fn admit(&self, bytes: usize) -> Result<(), Instant> {
        self.admit_at(bytes, Instant::now)
    }

    fn admit_at(&self, bytes: usize, clock: impl FnOnce() -> Instant) -> Result<(), Instant> {
        let (mut buckets, costs) = (self.0.lock(), [bytes as u64, 1]);
        if buckets.iter().all(Option::is_none) {
            return Ok(());
        }
        let now = clock();
        let waits =
            buckets.iter_mut().zip(costs).filter_map(|(bucket, cost)| Some(bucket.as_mut()?.wait_for(cost, now)));
        if let Some(wait) = waits.max().filter(|wait| !wait.is_zero()) {
            return Err(now + wait);
        }
        buckets.iter_mut().zip(costs).for_each(|(bucket, cost)| bucket.iter_mut().for_each(|bucket| bucket.take(cost)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn each_second(size: u64, burst: u64) -> Option<Rate> {
        Some(Rate { size, refill: Duration::from_secs(1), burst })
    }

    /// The milliseconds until a caller that waits as it is told has had all of `requests` admitted.
    fn takes(limiter: &Limiter, requests: &[usize]) -> u128 {
        let start = Instant::now();
        let mut now = start;
        for &bytes in requests {
            while let Err(then) = limiter.admit_at(bytes, || now) {
                now = then;
            }
        }
        (now - start + Duration::from_micros(500)).as_millis()
    }

    #[test]
    fn the_burst_and_the_bucket_are_free_and_the_rest_comes_at_the_rate() {
        let limiter = Limiter::new(Limits { bytes: each_second(1000, 250), operations: None });
        assert_eq!(takes(&limiter, &[100; 30]), 1750);
    }

    #[test]
    fn a_request_larger_than_the_bucket_passes_and_is_paid_off() {
        let limiter = Limiter::new(Limits { bytes: each_second(1000, 0), operations: None });
        assert_eq!(takes(&limiter, &[5000, 500]), 4500);
    }

    #[test]
    fn a_refusal_by_one_bucket_costs_nothing_of_the_other() {
        let limiter = Limiter::new(Limits { bytes: each_second(1000, 0), operations: each_second(2, 0) });
        assert_eq!(takes(&limiter, &[400; 6]), 2000);
    }

    #[test]
    fn an_update_leaves_an_absent_bucket_alone_and_lifts_an_empty_one() {
        let limiter = Limiter::new(Limits { bytes: each_second(1, 0), operations: each_second(10, 0) });
        limiter.update(Limits { bytes: Some(Rate::default()), operations: None });
        assert_eq!(takes(&limiter, &[1 << 20; 20]), 1000);
    }

    #[test]
    fn no_setting_overflows() {
        let slowest = Rate { size: 1, refill: Duration::from_millis(u64::MAX), burst: 0 };
        let limiter = Limiter::new(Limits { bytes: Some(slowest), operations: each_second(u64::MAX, u64::MAX) });
        assert!(limiter.admit(usize::MAX).is_ok() && limiter.admit(1).is_err());
    }
}
