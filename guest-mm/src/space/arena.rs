//! A caller's handle on the address space.

use crate::{
    Access, AddressSpace, ArenaId, ByteSize, Cursor, Error, Extent, Gfn, Gpa, PageRange, Source, SourceHandle,
};

/// Reads and changes an [`AddressSpace`] with one arena's locks, counters,
/// shootdown log and part of the pool.
///
/// An arena may work on any address. With the default index, operations run in parallel if they use
/// different arenas and different extents.
#[derive(Clone, Copy)]
pub struct Arena<'s> {
    pub(super) space: &'s AddressSpace,
    pub(super) id: ArenaId,
}

impl<'s> Arena<'s> {
    pub(super) fn new(space: &'s AddressSpace, id: ArenaId) -> Self {
        Self { space, id }
    }

    /// The extent that holds `page`. It waits for no transaction, and with the default index for nothing.
    pub fn query(self, page: Gfn) -> Option<(PageRange, Extent)> {
        let section = self.space.map.layout.section(page)?;
        let (range, entry) = self.space.map.query(self.id, page, section)?;
        Some((range.intersect(section)?, entry.extent))
    }

    /// A guarded view of guest memory, for one request of a device.
    pub fn access(self) -> Access<'s> {
        Access::new(self.space, self.id)
    }

    /// Begins a transaction on `range`, which must lie in one region. Waits for devices that are
    /// using it, and for overlapping transactions.
    pub fn lock(self, range: PageRange) -> Result<Cursor<'s>, Error> {
        self.check_bounds(range)?;
        if self.space.has_loans() && range.blocks().any(|block| self.space.table.read(block).1.is_lent) {
            self.space.faults.loans.require_none()?;
        }
        let closure = self.space.map.gate.close(range, self.space.map.access_wait)?;
        let mode = self.space.map.two_level.local_write(self.id);
        Ok(Cursor::new(self, self.space.map.lock(self.id, range), mode, Some(closure)))
    }

    pub(super) fn check_bounds(self, range: PageRange) -> Result<(), Error> {
        let region = self.space.map.layout.region(range.first());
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
        self.space.reclaim.drain_if_eager(range.blocks())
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
        let mode = self.space.map.two_level.local_write(self.id);
        let gap = self.space.map.layout.pools(self.id).find_map(|pool| self.space.map.lock_gap(self.id, pool, pages));
        let gap = gap.ok_or(Error::Exhausted(size))?;
        let range = gap.range();
        // No device holds a gap, so there is nothing to close.
        Cursor::new(self, gap, mode, None).plug_with(range, None)?;
        Ok(range)
    }

    /// Has the host back a plugged range now, so that touching it takes no fault. No content changes.
    /// With managed paging, whole blocks get huge pages, and a range that is backed already costs one
    /// look at the page table for each block. Under a limit it waits for room, and may be evicted again.
    ///
    /// The caller may have an [`Access`], but no [`Cursor`].
    ///
    /// # Errors
    /// [`Error::NotPlugged`], or why the host has no memory for it. Part of it may be backed then.
    pub fn populate(self, range: PageRange) -> Result<(), Error> {
        let Self { space, id } = self;
        if space.faults.is_backed(range) {
            return Ok(());
        }
        let _held = space.map.gate.hold(id, range);
        let mut next = range.start;
        while let Some(rest) = PageRange::between(next, range.end) {
            next = space.map.query(id, rest.first(), rest).ok_or(Error::NotPlugged(rest))?.0.end;
        }
        let mut pager = space.faults.pager(id);
        space.backings.parts(range).try_for_each(|(backing, part)| {
            if backing.is_trapped() { pager.populate(part) } else { space.backings.populate(&space.map, part) }
        })
    }

    /// Hands a source to the address space. It is dropped within
    /// [`Config::drain_age`](crate::Config::drain_age) of its last use.
    pub fn add_source(self, source: impl Source + 'static) -> SourceHandle<'s> {
        let sources = &self.space.map.sources;
        let source = sources.insert(self.id, Box::new(source));
        self.space.reclaim.log.reconsider();
        SourceHandle { source, owner: sources }
    }

    /// Makes an unplugged range RAM that reads as `source` until it is written. Needs managed paging.
    ///
    /// A page stops being backed by the source when it is unplugged or [discarded](Self::discard), or its
    /// whole 2 MiB block is in the balloon.
    pub fn plug_from(self, range: PageRange, source: &SourceHandle<'_>) -> Result<(), Error> {
        let Self { space, id } = self;
        space.backings.check_sources()?;
        if !std::ptr::eq(source.owner, &space.map.sources) {
            return Err(Error::Unsupported("the source belongs to another address space"));
        }
        let mut cursor = self.lock(range)?;
        cursor.require_unplugged(range)?;
        // Pages that an unplug has left behind would hide the source. A drain of trapped memory
        // needs no lock that the cursor has.
        let mut blocks = Vec::new();
        space.backings.of(range.first()).for_each_used_block(&space.table, range, |block, mask| {
            space.reclaim.defer_discard(id, block, |_| mask);
            blocks.push(block);
        });
        space.reclaim.drain_blocks(blocks)?;
        cursor.plug_with(range, Some(source.source.weak()))
    }
}
