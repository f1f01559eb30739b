//! Memory that another process fills: what it must know, whether it still serves, and doing without it.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Backings;
use crate::error::host_call;
use crate::host::Uffd;
use crate::{ByteSize, Error, Paging};

/// One region of a monitor's guest memory. Regions do not overlap, and together they cover the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MappedRegion {
    /// Where it starts in the monitor's process.
    pub address: u64,
    /// Its length.
    pub size: ByteSize,
    /// Where it starts in the memory file.
    pub offset: u64,
    /// 4 KiB, or 2 MiB for hugetlb pages. The other fields are multiples of it.
    pub page_size: ByteSize,
}

impl Backings {
    fn handlers(&self) -> Result<&Uffd, Error> {
        let uffd = self.shared.uffds.first().filter(|_| self.mode().paging == Paging::External);
        uffd.ok_or(Error::Unsupported("the paging is not external"))
    }

    pub(crate) fn handlers_userfaultfd(&self) -> Option<BorrowedFd<'_>> {
        self.handlers().ok().map(AsFd::as_fd)
    }

    pub(crate) fn mapped_regions(&self) -> Vec<MappedRegion> {
        let mut end = 0;
        let mapped = self.iter().map(|backing| {
            let (size, offset) = (backing.range().size(), end);
            end += size.bytes();
            let page_size = if backing.mode().is_hugetlb() { ByteSize::BLOCK } else { ByteSize::PAGE };
            MappedRegion { address: backing.host.as_ptr().addr() as u64, size, offset, page_size }
        });
        mapped.collect()
    }

    pub(crate) fn has_unread_events(&self) -> Result<bool, Error> {
        let mut events = [PollFd::from_borrowed_fd(self.handlers()?.as_fd(), PollFlags::IN)];
        let polled = rustix::io::retry_on_intr(|| poll(&mut events, Some(&Timespec::default())));
        polled.map(|_| events[0].revents().contains(PollFlags::IN)).map_err(|errno| Error::Thread(errno.into()))
    }

    pub(crate) fn repeat_faults(&self) -> Result<(), Error> {
        self.handlers()?;
        self.iter().try_for_each(|backing| backing.wake(backing.range()))
    }

    pub(crate) fn abandon_handler(&self) -> Result<(), Error> {
        let uffd = self.handlers()?;
        self.iter().try_for_each(|backing| {
            uffd.unregister(backing.span(backing.range())).map_err(host_call("unregister", backing.range()))
        })?;
        // A fault may have begun to wait after the wake that unregistering makes.
        self.repeat_faults()
    }
}
