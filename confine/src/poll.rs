//! Whether one descriptor is ready.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// Its other end's closing always counts, so no `events` ask for that alone.
pub fn is_ready_within(descriptor: impl AsFd, events: PollFlags, time: Duration) -> bool {
    let timeout = Timespec::try_from(time).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(&descriptor, events)], timeout.as_ref())) == Ok(1)
}

pub fn is_ready(descriptor: impl AsFd, events: PollFlags) -> bool {
    is_ready_within(descriptor, events, Duration::ZERO)
}
