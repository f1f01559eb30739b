//! The host's pool of 2 MiB pages, asked without opening a file.

use super::mapping::{Advice, BLOCK, Mapping, probe_hugetlb_pool};
use crate::Error;

/// Checks that the pool has a page that nobody has taken or reserved.
pub(crate) fn check_pool() -> Result<(), Error> {
    probe_hugetlb_pool().map_err(|error| match error.raw_os_error() {
        Some(libc::ENOMEM) => Error::NoHugePages,
        _ => Error::Unsupported("this host has no hugetlb pages of 2 MiB"),
    })
}

/// Checks that pages can be had from the pool, and given back to it.
pub(super) fn check_host() -> Result<(), Error> {
    check_pool()?;
    Mapping::hugetlb(BLOCK)
        .and_then(|mapping| mapping.all().advise(Advice::DontNeed))
        .map_err(|_| Error::Unsupported("this host cannot discard hugetlb pages, which Linux does from 5.18 on"))
}
