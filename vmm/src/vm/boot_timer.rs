//! Firecracker's way for a guest to say that it has booted.

use std::sync::Once;
use std::time::{Duration, Instant};

use bellows_confine::process::cpu_time;
use bellows_devices::Registers;

const BOOTED: u8 = 123;

/// Logs the time from its making to the guest's first word.
pub(super) struct BootTimer {
    since: (Instant, Duration),
    logged: Once,
}

impl BootTimer {
    pub(super) fn new() -> Self {
        Self { since: (Instant::now(), cpu_time()), logged: Once::new() }
    }
}

impl Registers for BootTimer {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn write(&self, _: u64, data: &[u8]) {
        if data == [BOOTED] {
            self.logged.call_once(|| {
                let [wall, cpu] = [self.since.0.elapsed(), cpu_time() - self.since.1].map(|time| time.as_micros());
                // Tools search the log for exactly this.
                tracing::info!(
                    "Guest-boot-time = {wall:>6} us {} ms, {cpu:>6} CPU us {} CPU ms",
                    wall / 1000,
                    cpu / 1000
                );
            });
        }
    }
}
