//! A caller's handle on the address space.

use crate::space::Core;
use crate::{Access, ArenaId, ByteSize, Cursor, Error, Extent, Gfn, Gpa, PageRange};

/// Reads and changes an [`AddressSpace`](crate::AddressSpace) with one arena's locks, counters,
/// shootdown log and part of the pool.
///
/// An arena may work on any address. With the default index, operations run in parallel if they use
/// different arenas and different extents.
#[derive(Clone, Copy)]
pub struct Arena<'s> {
    pub(crate) core: &'s Core,
    pub(crate) id: ArenaId,
}

impl<'s> Arena<'s> {
    pub(crate) fn new(core: &'s Core, id: ArenaId) -> Self {
        Self { core, id }
    }

    /// The extent that holds `page`. It waits for no transaction, and with the default index for nothing.
    pub fn query(self, page: Gfn) -> Option<(PageRange, Extent)> {
        let section = self.core.layout.section(page)?;
        let (range, entry) = self.core.query(self.id, page, section)?;
        Some((range.intersect(section)?, entry.extent))
    }

    /// A guarded view of guest memory, for one request of a device.
    pub fn access(self) -> Access<'s> {
        Access::new(self.core, self.id)
    }

    /// Begins a transaction on `range`, which must lie in one region. Waits for devices that are
    /// using it, and for overlapping transactions.
    pub fn lock(self, range: PageRange) -> Result<Cursor<'s>, Error> {
        self.check_bounds(range)?;
        let closure = self.core.gate.close(range, self.core.access_wait)?;
        let mode = self.core.modes.local_write(self.id);
        Ok(Cursor::new(self, self.core.lock(self.id, range), mode, Some(closure)))
    }

    pub(crate) fn check_bounds(self, range: PageRange) -> Result<(), Error> {
        let region = self.core.layout.region(range.first());
        if region.is_some_and(|region| region.range.covers(range)) { Ok(()) } else { Err(Error::OutOfBounds(range)) }
    }

    /// [`Cursor::plug`] as a transaction of its own.
    pub fn plug(self, range: PageRange) -> Result<(), Error> {
        self.lock(range)?.plug(range)
    }

    /// [`Cursor::unplug`] as a transaction of its own, on a range that must be wholly plugged.
    /// This also frees what [`Self::alloc`] returned.
    pub fn unplug(self, range: PageRange) -> Result<(), Error> {
        let mut cursor = self.lock(range)?;
        cursor.require_plugged(range)?;
        cursor.unplug(range)?;
        drop(cursor);
        self.drain_if_eager(range.blocks())
    }

    /// [`Cursor::protect`] as a transaction of its own.
    pub fn protect(self, range: PageRange) -> Result<(), Error> {
        self.lock(range)?.protect(range)
    }

    /// [`Cursor::unprotect`] as a transaction of its own.
    pub fn unprotect(self, range: PageRange) -> Result<(), Error> {
        self.lock(range)?.unprotect(range)
    }

    /// Plugs a free range of the pool: in this arena's own part, or else in the shared one. `size`
    /// is rounded up to pages, and the contents are unspecified.
    pub fn alloc(self, size: ByteSize) -> Result<PageRange, Error> {
        let pages = PageRange::covering(Gpa::new(0), size).map_err(|_| Error::Exhausted(size))?.pages();
        let mode = self.core.modes.local_write(self.id);
        let gap = self.core.layout.pools(self.id).find_map(|pool| self.core.lock_gap(self.id, pool, pages));
        let gap = gap.ok_or(Error::Exhausted(size))?;
        let range = gap.range();
        // No device holds a gap, so there is nothing to close.
        Cursor::new(self, gap, mode, None).plug_with(range, None)?;
        Ok(range)
    }
}
