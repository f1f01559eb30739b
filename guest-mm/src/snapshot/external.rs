//! Finding out whether an external handler still serves, and doing without it.

use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vm_memory::GuestMemoryBackend;

use crate::error::host_call;
use crate::host::Uffd;
use crate::{AddressSpace, Error, Paging};

impl AddressSpace {
    fn handlers(&self) -> Result<&Uffd, Error> {
        let uffd = self.core.host.uffds.first().filter(|_| self.paging() == Paging::External);
        uffd.ok_or(Error::Unsupported("the paging is not external"))
    }

    /// Whether a fault or a discard waits that the handler has not read.
    pub fn has_unread_events(&self) -> Result<bool, Error> {
        let mut events = [PollFd::from_borrowed_fd(self.handlers()?.as_fd(), PollFlags::IN)];
        let polled = rustix::io::retry_on_intr(|| poll(&mut events, Some(&Timespec::default())));
        polled.map(|_| events[0].revents().contains(PollFlags::IN)).map_err(|errno| Error::Thread(errno.into()))
    }

    /// Has each waiting fault tell the handler again. One that a handler took to its grave is then unread.
    pub fn repeat_faults(&self) -> Result<(), Error> {
        self.handlers()?;
        self.host_memory().iter().try_for_each(|region| self.core.host.wake(region.range()))
    }

    /// Ends every waiting fault, and has absent pages read as zeros from here on. It is for a space whose
    /// guest has not run, and never will.
    pub fn abandon_handler(&self) -> Result<(), Error> {
        let uffd = self.handlers()?;
        self.host_memory().iter().map(|region| region.range()).try_for_each(|pages| {
            uffd.unregister(self.core.host.span(pages)).map_err(host_call("unregister", pages))
        })?;
        // A fault may have begun to wait after the wake that unregistering makes.
        self.repeat_faults()
    }
}
