//! Backing sources: where memory's first contents come from, if they are not zeros.
//!
//! Handles, extents and faults all refer to a source through [`Refcache`], so using one writes no cache
//! line that arenas share. The reclaimer releases it once all three have let go.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::host_call;
use crate::refcache::{Ref, Refcache};
use crate::{Error, Gpa, PageRange};

/// The first contents of guest memory, such as an image file.
pub trait Source: Send + Sync {
    /// Fills `into` with the bytes at a guest address: whole pages, and at most 2 MiB. A fault reads
    /// ahead, so it must serve every page that was plugged from it, touched or not.
    ///
    /// Pagers, saves and [`Arena::populate`](crate::Arena::populate) call it, also side by side. It may sleep, but must not
    /// touch guest memory or call the address space. Nor may its destructor, which runs on the reclaimer or in
    /// [`AddressSpace::reclaim`](crate::AddressSpace::reclaim).
    ///
    /// # Errors
    /// The address space reports one, or a panic, as a failure of the host, and tries again.
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()>;
}

/// Reads `pages`. Whoever died here would leave its claim, and the faults behind it, for ever (I6).
pub(crate) fn read(source: &dyn Source, pages: PageRange, into: &mut [u8]) -> Result<(), Error> {
    let read = catch_unwind(AssertUnwindSafe(|| source.read(pages.start(), into)));
    read.unwrap_or_else(|_| Err(io::Error::other("it has panicked"))).map_err(host_call("read the source of", pages))
}

pub(crate) type Sources = Refcache<Box<dyn Source>>;
pub(crate) type SourceRef<'s> = Ref<'s, Box<dyn Source>>;

/// Keeps a [`Source`] for plugging. Extents that it backs keep it too.
pub struct SourceHandle<'s> {
    pub(crate) source: SourceRef<'s>,
    pub(crate) owner: &'s Sources,
}
