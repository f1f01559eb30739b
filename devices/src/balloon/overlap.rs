//! Linux takes pages off its free lists while it reports them, one report at a time. Statistics from
//! such a moment understate its free memory by the size of that report.

use std::time::{Duration, Instant};

use guest_mm::ByteSize;

/// The guest takes the pages before the device sees the report, and puts them back after it is complete.
const GRACE: Duration = Duration::from_millis(80);

#[derive(Default)]
pub(super) struct Overlap {
    open: ByteSize,
    /// The largest of the latest run of reports, and when that ended.
    closed: Option<(ByteSize, Instant)>,
    /// When the latest statistics came, and the largest report around then.
    answer: Option<(ByteSize, Instant)>,
}

impl Overlap {
    fn held(&self, now: Instant) -> ByteSize {
        self.closed.filter(|&(_, at)| now - at < GRACE).map_or(self.open, |(size, _)| size.max(self.open))
    }

    pub(super) fn report_opened(&mut self, size: ByteSize, now: Instant) {
        self.open = size;
        if let Some((largest, _)) = self.answer.as_mut().filter(|(_, at)| now - *at < GRACE) {
            *largest = size.max(*largest);
        }
    }

    pub(super) fn report_closed(&mut self, now: Instant) {
        (self.closed, self.open) = (Some((self.held(now), now)), ByteSize::ZERO);
    }

    pub(super) fn statistics_came(&mut self, now: Instant) {
        self.answer = Some((self.held(now), now));
    }

    pub(super) fn largest(&self) -> ByteSize {
        self.answer.map_or(ByteSize::ZERO, |(largest, _)| largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_report_around_the_statistics_counts() {
        let (start, size) = (Instant::now(), ByteSize::from_mib(128));
        let at = |ms| start + Duration::from_millis(ms);
        // The report is open from 200 to 400 ms.
        for (came, counts) in [(100, false), (150, true), (300, true), (450, true), (500, false)] {
            let mut overlap = Overlap::default();
            for ms in (0..600).step_by(50) {
                match ms {
                    200 => overlap.report_opened(size, at(ms)),
                    400 => overlap.report_closed(at(ms)),
                    _ if ms == came => overlap.statistics_came(at(ms)),
                    _ => {}
                }
            }
            assert_eq!(overlap.largest(), if counts { size } else { ByteSize::ZERO }, "at {came} ms");
        }
    }
}
