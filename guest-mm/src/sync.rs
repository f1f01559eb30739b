//! The one source of synchronization primitives, so that a tracer or a model checker can replace them.

pub(crate) use crossbeam_utils::CachePadded;
pub(crate) use parking_lot::{Condvar, MutexGuard, RwLockReadGuard, RwLockWriteGuard};
pub(crate) use std::sync::OnceLock;

#[cfg(traced)]
pub(crate) use crate::trace::primitives::{Mutex, RwLock, atomic, note_read, note_write};
#[cfg(not(traced))]
pub(crate) use plain::{Mutex, RwLock, atomic, note_read, note_write};

#[cfg(not(traced))]
mod plain {
    pub(crate) use parking_lot::{Mutex, RwLock};
    pub(crate) use std::sync::atomic;

    /// Marks a plain read of memory that threads share.
    pub(crate) fn note_read<T>(_: *const T) {}

    /// Marks a plain write of memory that threads share.
    pub(crate) fn note_write<T>(_: *const T) {}
}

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
