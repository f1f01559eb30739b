//! A device's checked and guarded view of guest memory.

use std::cell::{Cell, RefCell};
use std::io;

use smallvec::SmallVec;
use vm_memory::guest_memory::GuestMemorySliceIterator;
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryBackend, GuestMemoryError, GuestMemoryResult, GuestRegionCollection,
    Permissions,
};

use crate::gate::Hold;
use crate::mask::Mask;
use crate::{AddressSpace, Arena, ArenaId, ByteSize, Extent, Gfn, HostRegion, PageRange};

/// Guest memory behind `vm-memory`'s [`GuestMemory`] and [`Bytes`](vm_memory::Bytes).
///
/// An access outside plugged memory, or a write to protected memory, is an error. Every range that
/// passes the check stays plugged, with the same permissions, until this guard is dropped. So take
/// one per request, and drop it before changing the map.
pub struct Access<'s> {
    space: &'s AddressSpace,
    arena: ArenaId,
    /// Each hold, and whether its range is known to be writable.
    held: RefCell<SmallVec<[(Hold<'s>, bool); 4]>>,
    /// The blocks that were last found to be backed.
    backed: Cell<Option<PageRange>>,
    /// The gate's count when this was made.
    clashes: u64,
}

impl<'s> Access<'s> {
    /// [`AddressSpace::wake`].
    #[inline]
    pub fn wake(&self) {
        self.space.wake();
    }

    pub(crate) fn new(space: &'s AddressSpace, arena: ArenaId) -> Self {
        Self { space, arena, held: RefCell::default(), backed: Cell::default(), clashes: space.map.gate.clashes() }
    }

    /// Whether pages may have been evicted while this held them. An ordinary access only faults then, but
    /// what the host has written to a page that it had pinned, as direct I/O does, may be lost. Ask after such
    /// a transfer, and if so do it again through a buffer.
    pub fn has_met_eviction(&self) -> bool {
        self.space.map.gate.clashes() != self.clashes
    }

    fn hold(&self, at: GuestAddress, count: usize, access: Permissions) -> Option<()> {
        if count == 0 {
            return Some(());
        }
        let pages = PageRange::covering(at.into(), ByteSize::new(count as u64)).ok()?;
        if let Some(is_writable) = self.space.backings.files.is_writable(pages) {
            return (is_writable || !access.has_write()).then_some(());
        }
        let mut held = self.held.borrow_mut();
        if held.iter().any(|(hold, writable)| hold.range().covers(pages) && (*writable || !access.has_write())) {
            return Some(());
        }
        let hold = self.space.map.gate.hold(self.arena, pages);
        let (mut next, mut writable) = (pages.start, true);
        while next < pages.end {
            let (range, entry) = self.space.map.query(self.arena, Gfn(next), PageRange::raw(next, pages.end))?;
            writable &= entry.extent != Extent::ReadOnly;
            next = range.end;
        }
        ((writable || !access.has_write()) && !self.is_barred(pages)).then(|| held.push((hold, writable)))
    }

    /// An allocation closes no gate, and shows as plugged a moment before its bars go.
    fn is_barred(&self, pages: PageRange) -> bool {
        let pooled = self.space.map.layout.pool().and_then(|pool| pool.intersect(pages));
        pooled.into_iter().flat_map(Mask::per_block).any(|(block, mask)| {
            let pages = self.space.table.read(block).0;
            (pages.barred & !pages.protected & mask).any()
        })
    }

    /// A touch that the host has no page for would raise a signal, so this takes the pages first.
    fn back(&self, at: GuestAddress, count: usize) -> GuestMemoryResult<()> {
        let Ok(pages) = PageRange::covering(at.into(), ByteSize::new(count as u64)) else { return Ok(()) };
        if self.backed.get().is_some_and(|backed| backed.covers(pages)) {
            return Ok(());
        }
        if let Err(error) = Arena::new(self.space, self.arena).populate(pages) {
            let cause = io::Error::new(io::ErrorKind::OutOfMemory, error.to_string());
            (self.space.on_failure)(error);
            return Err(GuestMemoryError::IOError(cause));
        }
        let [first, last] = [pages.start, pages.end - 1].map(|page| Gfn(page).block().range());
        self.backed.set(Some(PageRange::raw(first.start, last.end)));
        Ok(())
    }
}

impl GuestMemory for Access<'_> {
    type PhysicalMemory = GuestRegionCollection<HostRegion>;
    type Bitmap = ();

    fn check_range(&self, at: GuestAddress, count: usize, access: Permissions) -> bool {
        self.hold(at, count, access).is_some()
    }

    fn get_slices<'a>(
        &'a self,
        at: GuestAddress,
        count: usize,
        access: Permissions,
    ) -> GuestMemoryResult<impl GuestMemorySliceIterator<'a, ()>> {
        self.hold(at, count, access).ok_or(GuestMemoryError::InvalidGuestAddress(at))?;
        if let Some(files) = self.space.backings.files.memory().filter(|files| files.address_in_range(at)) {
            return Ok(GuestMemoryBackend::get_slices(files, at, count));
        }
        if access.has_write() && self.space.dirty.is_on() {
            PageRange::covering(at.into(), ByteSize::new(count as u64))
                .into_iter()
                .for_each(|pages| self.space.dirty.mark(pages));
        }
        if self.space.backings.touch_may_fail() {
            self.back(at, count)?;
        }
        Ok(GuestMemoryBackend::get_slices(&self.space.backings.memory, at, count))
    }
}
