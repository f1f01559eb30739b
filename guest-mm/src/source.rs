//! Backing sources: where memory's first contents come from, if they are not zeros.
//!
//! Handles, extents and faults all refer to a source through [`Refcache`], so using one writes no cache
//! line that arenas share. The reclaimer releases it once all three have let go.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::host_call;
use crate::refcache::{Ref, Refcache};
use crate::{Arena, Error, Gpa, PageRange, Paging, shootdown};

/// The first contents of guest memory, such as an image file.
pub trait Source: Send + Sync {
    /// Fills `into` with the bytes at a guest address: whole pages, and at most 2 MiB. A fault reads
    /// ahead, so it must serve every page that was plugged from it, touched or not.
    ///
    /// A pager, a save or [`Arena::populate`] calls it, so it must not touch guest memory or call the address
    /// space. Nor may its destructor, which runs on the reclaimer or in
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
    source: SourceRef<'s>,
    owner: &'s Sources,
}

impl<'s> Arena<'s> {
    /// Hands a source to the address space. It is dropped within
    /// [`Config::drain_age`](crate::Config::drain_age) of its last use.
    pub fn add_source(self, source: impl Source + 'static) -> SourceHandle<'s> {
        let source = self.core.sources.insert(self.id, Box::new(source));
        self.core.shootdowns.reconsider();
        SourceHandle { source, owner: &self.core.sources }
    }

    /// Makes an unplugged range RAM that reads as `source` until it is written. Needs managed paging.
    ///
    /// A page stops being backed by the source when it is unplugged or [discarded](Self::discard), or its
    /// whole 2 MiB block is in the balloon.
    pub fn plug_from(self, range: PageRange, source: &SourceHandle<'_>) -> Result<(), Error> {
        if self.core.host.paging != Paging::Managed {
            return Err(Error::Unsupported("a source needs managed paging"));
        }
        if self.core.host.is_hugetlb() {
            return Err(Error::Unsupported("a source cannot back hugetlb memory"));
        }
        if !std::ptr::eq(source.owner, &self.core.sources) {
            return Err(Error::Unsupported("the source belongs to another address space"));
        }
        let mut cursor = self.lock(range)?;
        cursor.require_unplugged(range)?;
        // Pages that an unplug has left behind would hide the source. With managed paging, a drain
        // needs no lock that the cursor has.
        let mut blocks = Vec::new();
        self.for_each_backed_block(range, |block, mask| {
            self.give_back(block, |_| mask);
            blocks.push(block);
        });
        shootdown::drain_blocks(self.core, blocks)?;
        cursor.plug_with(range, Some(source.source.weak()))
    }
}
