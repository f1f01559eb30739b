//! A node's lock: a reader-writer spin lock that can also say that its node is stale.
//!
//! A writer announces itself and then waits for the readers to leave, so readers cannot starve it.
//! Taking it is Acquire and leaving it is Release, as with any lock.

use crate::sabotage::Sabotage;
use crate::sync::Backoff;
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const WRITER: u64 = 1;
const STALE: u64 = 2;
const READER: u64 = 4;

pub(super) struct Latch(AtomicU64);

impl Latch {
    pub(super) fn new(write_locked: bool) -> Self {
        Self(AtomicU64::new(if write_locked { WRITER } else { 0 }))
    }

    /// Waits until there is no writer, and adds `claim`. Returns the state before that, unless stale.
    fn enter(&self, claim: u64) -> Option<u64> {
        let backoff = Backoff::default();
        loop {
            match self.0.fetch_update(Acquire, Acquire, |state| (state & (WRITER | STALE) == 0).then(|| state + claim))
            {
                Ok(state) => return Some(state),
                Err(state) if state & STALE != 0 => return None,
                Err(_) => backoff.wait(),
            }
        }
    }

    /// For a node that cannot be stale, because its parent is locked.
    pub(super) fn read(&self) {
        self.enter(READER).expect("the node is linked");
    }

    pub(super) fn unlock_read(&self) {
        self.0.fetch_sub(READER, Release);
    }

    /// Fails if the node is stale.
    #[must_use]
    pub(super) fn write(&self) -> bool {
        let (Some(mut state), backoff) = (self.enter(WRITER), Backoff::default()) else { return false };
        while state >= READER && !Sabotage::IgnoredReaders.is_on() {
            backoff.wait();
            state = self.0.load(Acquire);
        }
        true
    }

    pub(super) fn unlock_write(&self) {
        self.0.fetch_sub(WRITER, Release);
    }

    /// Also ends the write lock, if the protocol has one on this node.
    pub(super) fn make_stale(&self) {
        self.0.store(if Sabotage::NoStaleMark.is_on() { 0 } else { STALE }, Release);
    }

    pub(super) fn is_free(&self) -> bool {
        self.0.load(Relaxed) == 0
    }
}
