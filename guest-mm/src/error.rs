//! What can go wrong.

use std::io;
use std::sync::Arc;

use crate::budget::MIN_LIMIT;
use crate::{ByteSize, PageRange, Stall};

/// Why an address space cannot be built, or an operation on it was refused.
///
/// Apart from [`Error::Host`], [`Error::NoHugePages`] and [`Error::ColdStore`], a refused operation has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The [`Config`](crate::Config) breaks one of its documented rules.
    #[error("invalid memory layout: {0}")]
    Config(String),
    /// Managed paging was demanded, and the host refuses it.
    #[error("managed paging needs a userfaultfd, and none can be opened")]
    NoUserfaultfd(#[source] io::Error),
    /// External paging was demanded, and the host refuses it.
    #[error("a handler needs a userfaultfd, and none can be opened")]
    NoHandlersUserfaultfd(#[source] io::Error),
    /// A memory file or a working set cannot be written.
    #[error(transparent)]
    Output(io::Error),
    /// A clone's memory cannot be had from its parent.
    #[error(transparent)]
    Orphaned(io::Error),
    /// A working set cannot be used.
    #[error(transparent)]
    WorkingSet(io::Error),
    /// [`PageSize::Hugetlb`](crate::PageSize::Hugetlb) needs a page, and the host has none left for this process.
    #[error(
        "the hugetlb pool is empty, or the cgroup may take no more of it: raise vm.nr_hugepages, or its \
         hugetlb.2MB.max or memory.max"
    )]
    NoHugePages,
    /// The host lacks this NUMA node, or the node has no memory, or the process's cpuset leaves it out.
    #[error("the host has no NUMA node {0} with memory that this process may use")]
    NoNode(u16),
    /// The host's kernel has no NUMA, or a filter refuses `mbind`.
    #[error("the host does not let this process bind memory to a NUMA node")]
    NoNuma(#[source] io::Error),
    /// The range does not lie within one region, or within the cursor's range.
    #[error("{0} is out of bounds")]
    OutOfBounds(PageRange),
    /// The operation needs a range with no memory in it.
    #[error("{0} is already plugged")]
    Plugged(PageRange),
    /// The operation needs memory in all of its range.
    #[error("{0} is not plugged")]
    NotPlugged(PageRange),
    /// No pool has a free range of this size.
    #[error("no free range of {0} is left")]
    Exhausted(ByteSize),
    /// Plugging this much more would pass [`Config::plug_limit`](crate::Config::plug_limit).
    #[error("{0} more would pass the limit on plugged memory")]
    OverLimit(ByteSize),
    /// The limit on resident memory is below [`AddressSpace::MIN_LIMIT`](crate::AddressSpace::MIN_LIMIT).
    #[error("a limit of {0} leaves eviction no room: choose at least {MIN_LIMIT}")]
    LimitTooLow(ByteSize),
    /// The cold store cannot take or give what was needed.
    #[error(transparent)]
    ColdStore(#[from] Stall),
    /// An [`Access`](crate::Access) held part of the range for the whole wait.
    #[error("a device is still using {0}")]
    InUse(PageRange),
    /// The paging mode or the host cannot honour the request.
    #[error("{0}")]
    Unsupported(&'static str),
    /// A system call on guest memory failed. The guest's data is intact, but the VM should stop.
    #[error("cannot {action} {pages}")]
    Host {
        /// What was tried.
        action: &'static str,
        /// On which pages.
        pages: PageRange,
        /// The host's reason.
        source: io::Error,
    },
    /// A pager, the reclaimer or the evictor cannot start or cannot go on.
    #[error("a memory thread failed")]
    Thread(#[source] io::Error),
}

/// Hears of the failures that no caller is there for.
pub(crate) type OnFailure = Arc<dyn Fn(Error) + Send + Sync>;

pub(crate) fn host_call(action: &'static str, pages: PageRange) -> impl FnOnce(io::Error) -> Error {
    move |source| Error::Host { action, pages, source }
}
