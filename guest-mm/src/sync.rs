//! The one source of synchronization primitives, so that a model checker can replace them.

pub(crate) use crossbeam_utils::CachePadded;
pub(crate) use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
pub(crate) use std::sync::{OnceLock, atomic};

use std::time::Duration;

/// Waits for a lock that has no queue: spins, then yields, then sleeps in short naps.
#[derive(Default)]
pub(crate) struct Backoff(crossbeam_utils::Backoff);

impl Backoff {
    pub(crate) fn wait(&self) {
        if self.0.is_completed() {
            std::thread::sleep(Duration::from_micros(50));
        } else {
            self.0.snooze();
        }
    }
}
