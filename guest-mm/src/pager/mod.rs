//! Managed paging: one thread and one userfaultfd per shard.
//!
//! Threads: a stripe belongs to one shard, so no two pagers ever fill the same block. A caller that
//! populates a range claims and fills beside them, in the same steps.
//! Lock order: a pager that holds a claim waits for nothing but the host, a source and the cold store's
//! file. It never waits for room.
//! Guarantee: every fault is filled, barred, woken, or parked for its page's claimant or the evictor to wake (I6).

mod content;
mod fault;
mod fill;
pub(crate) mod install;
mod populate;
mod prefetch;
mod refault;
mod shortage;
mod stock;
pub(crate) mod window;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(crate) use fault::Pager;
#[cfg(all(test, not(shuttle)))]
pub(crate) use fault::Step;

use crate::Error;
use crate::host::{Advice, BLOCK, Mapping, Protection};
use crate::space::Core;

/// A stock goes back to the host after this long without a demand for frames.
const IDLE: Duration = Duration::from_millis(200);
/// The pause before a fault that the host failed is tried again.
const RETRY: Duration = Duration::from_millis(10);

/// A source for copies. Every page of it is the host's shared zero page, so it takes no memory.
pub(crate) fn zeros() -> io::Result<Mapping> {
    let zeros = Mapping::new(BLOCK)?;
    zeros.all().protect(Protection::Read)?;
    // Both only save time and memory, and older hosts lack them.
    let _ = zeros.all().advise(Advice::SmallPages);
    let _ = zeros.all().advise(Advice::PopulateRead);
    Ok(zeros)
}

/// Serves a shard's faults until `stop` is readable.
pub(crate) fn run(core: &Core, shard: usize, stop: BorrowedFd<'_>) {
    let uffd = &core.host.uffds[shard];
    let mut pager = Pager::new(core, shard);
    let nap = Timespec::try_from(IDLE).expect("a short time");
    let mut messages = Vec::new();
    let mut last_frame = Instant::now();
    loop {
        if let Err(error) = uffd.read(&mut messages) {
            return (core.on_failure)(Error::Thread(error));
        }
        let idle = messages.is_empty();
        for message in messages.drain(..) {
            let page = core.host.page_at(message.address).expect("only guest memory is registered");
            if let Err(error) = pager.serve(page, message.write_protected) {
                let shortage = matches!(error, Error::NoHugePages);
                // First, so that the owner learns the cause before any signal.
                (core.on_failure)(error);
                if !shortage || pager.bar_for_shortage(page.block()).map_err(&core.on_failure).is_err() {
                    std::thread::sleep(RETRY);
                }
                let _ = core.host.wake(page.range());
            }
        }
        if pager.stock.is_in_use() && core.budget.is_pressed() {
            pager.stock.empty();
        }
        if !idle {
            continue;
        }
        if pager.stock.is_short() {
            pager.stock.refill_one();
            last_frame = Instant::now();
            continue;
        }
        if last_frame.elapsed() >= IDLE {
            pager.stock.empty();
        }
        let mut fds = [stop, uffd.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match poll(&mut fds, (pager.stock.is_in_use() || pager.buffer.capacity() > 0).then_some(&nap)) {
            Ok(0) => (pager.buffer, pager.scratch) = Default::default(),
            Ok(_) if !fds[0].revents().is_empty() => return,
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return (core.on_failure)(Error::Thread(error.into())),
        }
    }
}
