//! What calls the governor from its rest.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bellows_on_call::Source;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// It has no descriptor while there is no governor.
#[derive(Default)]
pub(in crate::vm) struct Alarm(OnceLock<Arc<OwnedFd>>);

impl Alarm {
    /// Gives what is readable from a ring until [`Self::take`].
    pub(super) fn open(&self) -> io::Result<Source> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(self.0.get_or_init(|| event.into()).clone())
    }

    /// It waits for nothing.
    pub(in crate::vm) fn ring(&self) {
        self.0.get().inspect(|event| _ = rustix::io::write(event, &1u64.to_ne_bytes()));
    }

    /// Whether it has rung since the last call.
    pub(super) fn take(&self) -> bool {
        self.0.get().is_some_and(|event| rustix::io::read(event, &mut [0; 8]).is_ok())
    }

    /// Whether it rings within this `time`.
    pub(super) fn wait(&self, time: Duration) -> bool {
        let timeout = Timespec::try_from(time).ok();
        self.0.get().is_some_and(|event| poll(&mut [PollFd::new(event, PollFlags::IN)], timeout.as_ref()) == Ok(1))
    }
}
