//! A region that is a file in memory, so that another process can map it.

use std::fs::File;
use std::io;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use super::{Backing, Backings};
use crate::error::host_call;
use crate::host::{Advice, Mapping, PAGE};
use crate::{Error, HostRegion, PageRange};

pub(super) struct Export {
    file: File,
    /// Before Linux 6.7 only a writable mapping can free a file's pages, and the guest's may be sealed.
    for_discards: Mapping,
}

impl Export {
    /// Also returns the guest's mapping.
    pub(super) fn new(len: usize, is_hugetlb: bool) -> io::Result<(Self, Mapping)> {
        let pages = if is_hugetlb { MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB } else { MemfdFlags::empty() };
        let file = File::from(memfd_create("bellows guest", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | pages)?);
        file.set_len(len as u64)?;
        // The other process can then neither cut the guest's memory short, nor forbid writes to it.
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let (mapping, for_discards) = (Mapping::shared(&file, len)?, Mapping::shared(&file, len)?);
        Ok((Self { file, for_discards }, mapping))
    }

    /// Frees `pages` of a `region`, in every process.
    pub(super) fn discard(&self, region: PageRange, pages: PageRange) -> Result<(), Error> {
        let span =
            self.for_discards.all().part((pages.start - region.start) as usize * PAGE, pages.pages() as usize * PAGE);
        span.advise(Advice::Remove).map_err(host_call("discard", pages))
    }
}

impl Backing {
    pub(crate) fn exported(&self) -> Option<(&HostRegion, &File)> {
        self.export.as_ref().map(|export| (&*self.host, &export.file))
    }
}

impl Backings {
    pub(crate) fn check_capture(&self) -> Result<(), Error> {
        let refusal =
            Error::Unsupported("another process may write to this memory, so no copy of it would be of one moment");
        if self.mode().is_shared { Err(refusal) } else { Ok(()) }
    }
}
