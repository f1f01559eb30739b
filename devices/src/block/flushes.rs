//! Keeps a failed flush from being forgotten.
//!
//! Linux reports lost writes to one flush of an open file, and lets the next succeed. The guest and the device's owner
//! flush the same file, and each must learn of a failure that the other has met.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// A failure of the owner's flush that the guest has not been told of.
#[derive(Clone, Copy)]
struct UnreportedFailure {
    number: Option<i32>,
    /// Whether the guest had written anything that it can have cost.
    cost_writes: bool,
}

impl UnreportedFailure {
    fn cause(self) -> io::Error {
        self.number.map_or(io::ErrorKind::Other.into(), io::Error::from_raw_os_error)
    }
}

/// Relaxed throughout: a pause orders the guest's requests before the owner's calls where that matters.
#[derive(Default)]
pub(super) struct Flushes {
    /// Held during the owner's flush, so that one of the guest's which overlaps it sees its result.
    unreported: Mutex<Option<UnreportedFailure>>,
    /// Its `cost_writes`, for writes to read without waiting.
    has_lost_writes: AtomicBool,
    is_written: AtomicBool,
    guests_failures: AtomicU64,
}

impl Flushes {
    pub(super) fn note_write(&self) {
        self.is_written.store(true, Relaxed);
    }

    /// It fails again for as long as the guest takes lost writes for done.
    pub(super) fn for_owner(&self, flush: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut unreported = self.unreported.lock();
        if let Some(earlier) = unreported.filter(|earlier| earlier.cost_writes) {
            let cause = earlier.cause();
            let flaw = format!("an earlier flush has failed ({cause}), and the guest has not yet been told");
            return Err(io::Error::new(cause.kind(), flaw));
        }
        flush().inspect_err(|error| {
            let cost_writes = self.is_written.load(Relaxed);
            *unreported = Some(UnreportedFailure { number: error.raw_os_error(), cost_writes });
            self.has_lost_writes.store(cost_writes, Relaxed);
        })
    }

    /// What the guest is told of a flush for which the host gave `result`.
    pub(super) fn for_guest(&self, result: io::Result<()>) -> io::Result<()> {
        self.guests_failures.fetch_add(result.is_err().into(), Relaxed);
        let mut unreported = self.unreported.lock();
        self.has_lost_writes.store(false, Relaxed);
        result.and(unreported.take().map_or(Ok(()), |unreported| Err(unreported.cause())))
    }

    /// A guest that sends no flushes is told by its next write.
    pub(super) fn for_guest_without_flushes(&self) -> io::Result<()> {
        if self.has_lost_writes.load(Relaxed) { self.for_guest(Ok(())) } else { Ok(()) }
    }

    pub(super) fn guests_failures(&self) -> u64 {
        self.guests_failures.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail() -> io::Result<()> {
        Err(io::Error::from_raw_os_error(libc::EIO))
    }

    #[test]
    fn i13_a_failed_flush_fails_the_owners_until_the_guest_is_told_once() {
        let by_a_flush = |flushes: &Flushes| flushes.for_guest(Ok(()));
        for tell in [by_a_flush, Flushes::for_guest_without_flushes] {
            let flushes = Flushes::default();
            flushes.note_write();
            assert!(flushes.for_owner(fail).is_err());
            assert!(flushes.for_owner(|| Ok(())).unwrap_err().to_string().contains("not yet been told"));
            assert_eq!(tell(&flushes).unwrap_err().raw_os_error(), Some(libc::EIO));
            assert!(tell(&flushes).is_ok() && flushes.for_owner(|| Ok(())).is_ok());
        }
    }

    #[test]
    fn a_failure_that_cost_no_write_fails_only_the_guests_next_flush() {
        let flushes = Flushes::default();
        assert!(flushes.for_owner(fail).is_err());
        assert!(flushes.for_owner(|| Ok(())).is_ok() && flushes.for_guest_without_flushes().is_ok());
        assert_eq!([(); 2].map(|()| flushes.for_guest(Ok(())).is_ok()), [false, true]);
    }
}
