//! The host's pool of 2 MiB pages, asked without opening a file.

use super::mapping::{Advice, BLOCK, Mapping, probe_hugetlb_pool};
use crate::Error;

/// Checks that the pool has a page that nobody has taken or reserved, and that this process may have it. Only a fault
/// is charged to a cgroup's limit, so this takes the page for a moment.
pub(crate) fn check_pool() -> Result<(), Error> {
    probe_hugetlb_pool().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOMEM) => Error::NoHugePages,
        _ => Error::Unsupported("this host has no hugetlb pages of 2 MiB"),
    })?;
    let taken = Mapping::hugetlb(BLOCK).and_then(|mapping| mapping.all().advise(Advice::PopulateWrite));
    match taken.err().and_then(|error| error.raw_os_error()) {
        Some(libc::EFAULT | libc::ENOMEM) => Err(Error::NoHugePages),
        // A host that lacks the advice is refused for its discards.
        _ => Ok(()),
    }
}

/// Checks that pages can be had from the pool, and given back to it.
pub(crate) fn check_hugetlb() -> Result<(), Error> {
    check_pool()?;
    Mapping::hugetlb(BLOCK)
        .and_then(|mapping| mapping.all().advise(Advice::DontNeed))
        .map_err(|_| Error::Unsupported("this host cannot discard hugetlb pages, which Linux does from 5.18 on"))
}
