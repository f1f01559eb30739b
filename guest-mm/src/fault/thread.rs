//! A pager's thread.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Faults, Pager};
use crate::{Error, Gfn};

/// A pool of huge pages goes back to the host after this long without a demand for one.
const IDLE: Duration = Duration::from_millis(200);
/// The pause before a fault that the host failed is tried again.
const RETRY: Duration = Duration::from_millis(10);

impl Pager<'_> {
    /// Serves a shard's faults until `stop` is readable.
    pub(crate) fn run(mut self, shard: usize, stop: BorrowedFd<'_>, on_failure: &dyn Fn(Error)) {
        let Faults { backings, budget, .. } = self.faults;
        let nap = Timespec::try_from(IDLE).expect("a short time");
        let mut last_frame = Instant::now();
        loop {
            let mut is_idle = true;
            let read = backings.read_faults(shard, |page, write_protected| {
                is_idle = false;
                self.serve(page, write_protected).unwrap_or_else(|error| self.fail(page, error, on_failure));
            });
            if let Err(error) = read {
                return on_failure(error);
            }
            if self.pool.is_in_use() && budget.is_pressed() {
                self.pool.empty();
            }
            if !is_idle {
                continue;
            }
            if self.pool.is_short() {
                self.pool.refill_one();
                last_frame = Instant::now();
                continue;
            }
            if last_frame.elapsed() >= IDLE {
                self.pool.empty();
            }
            let mut fds = [stop, backings.descriptor(shard)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut fds, (self.pool.is_in_use() || self.buffer.capacity() > 0).then_some(&nap)) {
                Ok(0) => (self.buffer, self.scratch) = Default::default(),
                Ok(_) if !fds[0].revents().is_empty() => return,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return on_failure(Error::Thread(error.into())),
            }
        }
    }

    /// Has the fault on `page` try again, or end in a signal if the host has no page for it.
    fn fail(&self, page: Gfn, error: Error, on_failure: &dyn Fn(Error)) {
        let is_shortage = matches!(error, Error::NoHugePages);
        // First, so that the owner learns the cause before any signal.
        on_failure(error);
        if !is_shortage || self.bar_for_shortage(page.block()).map_err(on_failure).is_err() {
            std::thread::sleep(RETRY);
        }
        let _ = self.faults.backings.of(page).wake(page.range());
    }
}
