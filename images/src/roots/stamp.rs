//! Tells whether files have changed, without reading them.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use ring::digest::{Context, SHA256};

/// Twice the longest tick of the clock that Linux stamps files with.
const FINE_TICK: Duration = Duration::from_millis(20);
/// Of file systems that keep no fractions of a second.
const COARSE_TICK: Duration = Duration::from_secs(2);

/// Takes in only what looks the same from the emulated host, so no inode, device or owner. A change to owners,
/// hard links or extended attributes shows in the ctime.
pub struct Stamper {
    hash: Context,
    tick: Duration,
}

pub struct Stamp {
    pub text: String,
    tick: Duration,
}

impl Stamper {
    pub fn new() -> Self {
        Self { hash: Context::new(&SHA256), tick: FINE_TICK }
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.hash.update(&bytes.len().to_le_bytes());
        self.hash.update(bytes);
    }

    pub fn add_file(&mut self, about: &Metadata) {
        let size = if about.is_file() { about.size() as i64 } else { 0 };
        let numbers = [about.mode().into(), size, about.mtime(), about.mtime_nsec(), about.ctime(), about.ctime_nsec()];
        self.hash.update(numbers.map(i64::to_le_bytes).as_flattened());
        if about.ctime_nsec() == 0 && now().abs_diff(about.ctime() as u64) <= COARSE_TICK.as_secs() {
            self.tick = COARSE_TICK;
        }
    }

    pub fn finish(self) -> Stamp {
        Stamp { text: hex::encode(self.hash.finish()), tick: self.tick }
    }
}

impl Stamp {
    /// A write within the same tick as the last one leaves a file's times as they are. Whatever is read after this
    /// wait includes such writes, and any later one changes the stamp.
    pub fn settle(&self) {
        std::thread::sleep(self.tick);
    }
}

/// In Unix seconds.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
