//! Shows that something is going on: a bar on a terminal, and one line anywhere else.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const STEPS: u64 = 1000;

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(title: &str) -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:24}] {percent:>3}% {elapsed} {msg}");
        let bar = ProgressBar::new(STEPS).with_style(style.expect("the template is valid").progress_chars("=> "));
        if bar.is_hidden() {
            super::notice(title);
        } else {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Self(bar.with_prefix(title.to_owned()).with_finish(ProgressFinish::AndClear))
    }

    /// For work whose length is not known. It never wakes a thread, which would disturb a benchmark.
    pub fn endless(title: &str) -> Self {
        let style = ProgressStyle::with_template("measuring {prefix}").expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_prefix(title.to_owned());
        if bar.is_hidden() {
            super::notice(format_args!("measuring {title}"));
        }
        bar.tick();
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn set(&self, fraction: f64) {
        self.0.set_position((fraction * STEPS as f64) as u64);
    }

    pub fn say(&self, message: String) {
        self.0.set_message(message);
    }
}
