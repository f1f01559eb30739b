//! The one source of synchronization primitives, so that a tracer or a model checker can replace them.

#[cfg(model)]
pub(crate) mod model;

pub(crate) use crossbeam_utils::CachePadded;
#[cfg(not(model))]
pub(crate) use {
    blocking::Backoff,
    parking_lot::{Condvar, MutexGuard, RwLockReadGuard, RwLockUpgradableReadGuard, RwLockWriteGuard},
    std::sync::OnceLock,
};

#[cfg(traced)]
pub(crate) use crate::trace::primitives::{Mutex, RwLock, atomic, note_new, note_read, note_write};
#[cfg(model)]
pub(crate) use model::*;
#[cfg(not(any(traced, model)))]
pub(crate) use {
    parking_lot::{Mutex, RwLock},
    plain_memory::{note_new, note_read, note_write},
    std::sync::atomic,
};

/// Picks a size: the second one in a model, where rare paths must run within a few steps.
pub(crate) const fn scaled(shipped: usize, in_a_model: usize) -> usize {
    if cfg!(model) { in_a_model } else { shipped }
}

/// loom does not see system calls. This before one lets it try both orders.
pub(crate) fn meet_the_host() {
    #[cfg(loom)]
    {
        loom::lazy_static!(static ref HOST: loom::sync::atomic::AtomicU64 = Default::default(););
        HOST.fetch_add(1, atomic::Ordering::Relaxed);
    }
}

#[cfg(not(any(traced, loom)))]
mod plain_memory {
    /// Marks memory that has just been allocated, and so has no past.
    pub(crate) fn note_new<T>(_: *const T) {}

    /// Marks a plain read of memory that threads share.
    pub(crate) fn note_read<T>(_: *const T) {}

    /// Marks a plain write of memory that threads share.
    pub(crate) fn note_write<T>(_: *const T) {}
}

#[cfg(not(model))]
mod blocking {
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
}
