//! Lengths of time on the command line.

use std::time::Duration;

const YEAR: f64 = 365.0 * 86_400.0;

pub(super) fn parse(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok().filter(|seconds| (0.001..=YEAR).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("write a number of seconds, such as 10 or 0.5, from 0.001 up to a year's")
}
