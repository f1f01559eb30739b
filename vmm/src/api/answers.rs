//! The answers that clients are still waiting for, which the end of the process waits for too.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// For a call that is stuck, and for a client that does not read.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

struct Unsent {
    next: u64,
    open: BTreeSet<u64>,
}

static UNSENT: Mutex<Unsent> = Mutex::new(Unsent { next: 0, open: BTreeSet::new() });
static SENT: Condvar = Condvar::new();

/// Lasts from a request's last byte until its answer is in the socket.
pub(super) struct PendingAnswer(u64);

impl PendingAnswer {
    pub(super) fn new() -> Self {
        let mut unsent = UNSENT.lock();
        let number = unsent.next;
        unsent.next += 1;
        unsent.open.insert(number);
        Self(number)
    }
}

impl Drop for PendingAnswer {
    fn drop(&mut self) {
        UNSENT.lock().open.remove(&self.0);
        SENT.notify_all();
    }
}

/// Waits until the requests that have come so far are answered. One of them may be what has ended the guest.
pub(crate) fn await_answers() {
    let mut unsent = UNSENT.lock();
    let first_later = unsent.next;
    SENT.wait_while_for(&mut unsent, |unsent| unsent.open.first().is_some_and(|&open| open < first_later), TIMEOUT);
}
