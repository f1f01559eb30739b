//! A pager's thread.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;

use super::dispatch::Dispatcher;
use super::readers::Readers;
use super::{Faults, Pager, window};
use crate::{Error, Gfn};

/// A pool of huge pages goes back to the host after this long without a demand for one.
const IDLE: Duration = Duration::from_millis(200);
/// The pause before a fault that the host failed is tried again.
const RETRY: Duration = Duration::from_millis(10);
/// Waking a pager whose processor has gone idle takes longer than serving a fault. So while faults come no further
/// apart than this, it stays awake between them, and yields to any other thread.
const LINGER: Duration = Duration::from_micros(200);

impl<'f> Pager<'f> {
    /// Serves a shard's faults until `stop` is readable.
    pub(crate) fn run(mut self, shard: usize, stop: BorrowedFd<'_>, on_failure: &'f (dyn Fn(Error) + Sync)) {
        let readers = Readers::new(self.faults, self.arena, on_failure);
        std::thread::scope(|scope| {
            let mut dispatcher = Dispatcher::new(&readers, scope);
            let result = self.serve_shard(shard, stop, &mut dispatcher, on_failure);
            dispatcher.let_go(&mut self);
            readers.stop();
            result.unwrap_or_else(on_failure);
        });
    }

    fn serve_shard(
        &mut self,
        shard: usize,
        stop: BorrowedFd<'_>,
        dispatcher: &mut Dispatcher<'_, '_, 'f>,
        on_failure: &dyn Fn(Error),
    ) -> Result<(), Error> {
        let Faults { backings, budget, has_spare_core, .. } = self.faults;
        let nap = Timespec::try_from(IDLE).expect("a short time");
        let (mut last_frame, mut last_fault, mut is_dense, mut is_busy) =
            (Instant::now(), Instant::now(), false, false);
        loop {
            let (mut is_idle, mut awaits_disk, gap) = (true, false, last_fault.elapsed());
            let mut earlier = SmallVec::<[Gfn; 16]>::new();
            backings.read_faults(shard, |page, write_protected| {
                self.may_be_answered = earlier.iter().any(|&earlier| window::may_reach(earlier, page));
                earlier.push(page);
                (is_idle, is_dense) = (false, *has_spare_core && gap < LINGER);
                self.hands_over = dispatcher.are_reads_slow();
                let begun = self.begin(page, write_protected, |pager| dispatcher.let_go(pager));
                begun.unwrap_or_else(|error| self.fail(page, error, on_failure));
                awaits_disk |= dispatcher.dispatch(self);
            })?;
            is_idle &= !dispatcher.finish(self);
            if self.pool.is_in_use() && budget.is_pressed() {
                self.pool.empty();
            }
            if !is_idle {
                (is_busy, last_fault) = (is_dense && !awaits_disk, Instant::now());
                continue;
            }
            if self.pool.is_short() {
                self.pool.refill_one();
                last_frame = Instant::now();
                continue;
            }
            if is_busy && gap < LINGER {
                std::thread::yield_now();
                continue;
            }
            if last_frame.elapsed() >= IDLE {
                self.pool.empty();
            }
            let watched = [stop, backings.descriptor(shard)].into_iter().chain(dispatcher.descriptor());
            let mut fds: SmallVec<[_; 3]> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let has_buffers = self.buffer.capacity() > 0 || self.scratch.is_in_use() || dispatcher.has_spare_buffers();
            match poll(&mut fds, (self.pool.is_in_use() || has_buffers).then_some(&nap)) {
                Ok(0) => {
                    drop(fds);
                    dispatcher.free_spare_buffers();
                    (self.buffer, self.scratch) = Default::default();
                }
                Ok(_) if !fds[0].revents().is_empty() => return Ok(()),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(Error::Thread(error.into())),
            }
        }
    }

    /// Has the fault on `page` try again, or end in a signal if the host has no page for it.
    pub(super) fn fail(&self, page: Gfn, error: Error, on_failure: &dyn Fn(Error)) {
        let is_shortage = matches!(error, Error::NoHugePages);
        // First, so that the owner learns the cause before any signal.
        on_failure(error);
        if !is_shortage || self.bar_for_shortage(page.block()).map_err(on_failure).is_err() {
            std::thread::sleep(RETRY);
        }
        let _ = self.faults.backings.of(page).wake(page.range());
    }
}
