//! Why a monitor is refused, or cannot be served any longer.

use std::io;

/// After any of these the monitor's faults go unanswered, so the caller should stop it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HandlerError {
    /// A region breaks a rule of [`MappedRegion`](super::MappedRegion).
    #[error("the region at {address:#x} {flaw}")]
    Region {
        /// Where the monitor has it.
        address: u64,
        /// What is wrong.
        flaw: &'static str,
    },
    /// The regions do not add up to the file.
    #[error("the guest has {guest} bytes of memory and the memory file {file}: it belongs to another snapshot")]
    Size {
        /// The sum of the regions' sizes.
        guest: u64,
        /// The file's length.
        file: u64,
    },
    /// The file is not as [`MemoryFile::new`](super::MemoryFile::new) found it.
    #[error("the memory file has changed since it was opened")]
    Changed,
    /// The descriptor is of the wrong kind, or has failed.
    #[error("cannot use the monitor's descriptor")]
    Descriptor(#[source] io::Error),
    /// A fault is for no absent page of a region.
    #[error("the fault at {0:#x} is for no absent page of the guest")]
    Stray(usize),
    /// A page cannot be had from the file.
    #[error("cannot read the memory file at {offset:#x}")]
    Read {
        /// The place in the file.
        offset: u64,
        /// The host's reason.
        source: io::Error,
    },
    /// The host refuses a page, as when its hugetlb pool is empty.
    #[error("cannot fill the monitor's page at {address:#x}")]
    Fill {
        /// Where the monitor has it.
        address: usize,
        /// The host's reason.
        source: io::Error,
    },
}
