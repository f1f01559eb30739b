//! When pre-copy pauses the guest, slows it, or gives up. It only decides.

use std::time::Duration;

use anyhow::{Result, ensure};

/// A guest that is slowed the most runs for one part in two to this power of its time.
const MOST_STEPS: u32 = 6;
/// So many rounds in vain are tried at that speed.
const LAST_TRIES: u32 = 4;
/// A shorter copy in the pause is not worth another round.
const NEGLIGIBLE: Duration = Duration::from_millis(2);

#[derive(Default)]
struct Speed {
    bytes: u64,
    time: Duration,
}

impl Speed {
    fn time_for(&self, bytes: u64) -> Duration {
        self.time.mul_f64((bytes as f64 / self.bytes.max(1) as f64).min(1e6))
    }
}

pub(crate) struct Pace {
    downtime: Duration,
    overall: Speed,
    latest: Speed,
    /// The least that a round has left.
    least: u64,
    setbacks: u32,
}

impl Pace {
    pub(crate) fn new(downtime: Duration) -> Self {
        Self { downtime, overall: Speed::default(), latest: Speed::default(), least: u64::MAX, setbacks: 0 }
    }

    /// The part of the downtime for copying. The rest is for the machine's state.
    pub(crate) fn budget(&self) -> Duration {
        self.downtime / 2
    }

    /// It has `sent` so many bytes to settle those that were `due`.
    pub(crate) fn note_round(&mut self, sent: u64, due: u64, time: Duration) {
        self.overall = Speed { bytes: self.overall.bytes + sent, time: self.overall.time + time };
        self.latest = Speed { bytes: sent.max(due), time };
    }

    /// Both speeds err on the slow side, by the time that has gone into anything but sending.
    fn time_for(&self, bytes: u64) -> Duration {
        self.overall.time_for(bytes).min(self.latest.time_for(bytes))
    }

    pub(crate) fn fits(&self, bytes: u64) -> bool {
        self.time_for(bytes) <= self.budget()
    }

    /// Whether to pause the guest, when a round has left so many bytes. Rounds go on for as long as they halve that.
    pub(crate) fn is_time(&self, left: u64) -> bool {
        self.fits(left) && (left > self.least / 2 || self.time_for(left) <= NEGLIGIBLE)
    }

    /// For a round that is not the last. A guest that undoes three quarters of the work is slowed by half.
    pub(crate) fn go_on(&mut self, left: u64) -> Result<()> {
        self.setbacks += u32::from(left >= self.least / 4 * 3);
        self.least = self.least.min(left);
        ensure!(
            self.setbacks <= MOST_STEPS + LAST_TRIES,
            "what the guest and its devices write cannot be copied within half of {:?}, even with its vCPUs at {}% of their speed: allow a longer downtime, or use post-copy",
            self.downtime,
            100 - self.throttle_percent()
        );
        Ok(())
    }

    /// The part of a `period` for which the vCPUs run.
    pub(crate) fn share_of(&self, period: Duration) -> Duration {
        period / (1 << self.setbacks.min(MOST_STEPS))
    }

    pub(crate) fn throttle_percent(&self) -> u8 {
        (100 - self.share_of(Duration::from_millis(100)).as_millis().max(1)) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const SECOND: Duration = Duration::from_secs(1);

    /// The throttle and the last round's MiB, for a link of 1,000 MiB/s and writes of so many MiB/s within a hot set.
    fn migrate(by_vcpus: f64, by_devices: f64, hot_mib: u64) -> Result<(u8, u64)> {
        let (mut pace, mut left) = (Pace::new(Duration::from_millis(100)), 4000 * MIB);
        loop {
            let time = SECOND.mul_f64(left as f64 / (1000 * MIB) as f64);
            pace.note_round(left, left, time);
            let written = by_vcpus * pace.share_of(time).as_secs_f64() + by_devices * time.as_secs_f64();
            left = (hot_mib * MIB).min((written * MIB as f64) as u64);
            if pace.is_time(left) {
                return Ok((pace.throttle_percent(), left / MIB));
            }
            pace.go_on(left)?;
        }
    }

    #[test]
    fn only_a_guest_that_writes_too_fast_is_slowed_and_the_last_round_fits() {
        assert_eq!(migrate(100.0, 0.0, 4000).unwrap(), (0, 0));
        assert_eq!(migrate(50_000.0, 0.0, 16).unwrap(), (0, 16));
        let (throttle, last) = migrate(10_000.0, 0.0, 2000).unwrap();
        assert!((93..=99).contains(&throttle) && last <= 50, "{throttle} {last}");
    }

    #[test]
    fn a_long_first_round_that_has_sent_nothing_does_not_spoil_the_estimate() {
        let (mut pace, left) = (Pace::new(Duration::from_millis(100)), MIB / 8);
        pace.note_round(0, 0, 20 * SECOND);
        assert!(!pace.is_time(left));
        pace.go_on(left).unwrap();
        pace.note_round(0, left, SECOND / 1000);
        assert_eq!((pace.is_time(left), pace.throttle_percent()), (true, 0));
    }

    #[test]
    fn writes_that_no_throttle_reaches_end_it() {
        assert!(migrate(0.0, 2000.0, 2000).unwrap_err().to_string().contains("allow a longer downtime"));
    }
}
