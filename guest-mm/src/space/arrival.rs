//! Filling an address space with the parcels of another: before its guest runs, or while that runs already.

use vm_memory::Bytes;

use crate::host::PAGE;
use crate::map::{Entry, Origin};
use crate::mask::Mask;
use crate::{AddressSpace, ArenaId, BlockPages, Error, Extent, Manifest, PageRange, Parcel, Source};

const ARENA: ArenaId = ArenaId(0);

impl AddressSpace {
    /// The part of a parcel's block that lies in a region, which must have all of its pages.
    fn bounds_of(&self, parcel: &Parcel<'_>) -> Result<PageRange, Error> {
        let block = parcel.block.range();
        let bounds = self.map.layout.region(block.first()).and_then(|region| region.range.intersect(block));
        let has_all = |&bounds: &PageRange| parcel.covered & Mask::of(parcel.block, bounds) == parcel.covered;
        bounds.filter(has_all).ok_or(Error::OutOfBounds(block))
    }

    /// Makes the pages of `parcel` hold what that says, and plugs their block. It is for a space whose guest has yet to run, and
    /// which gets its outline [afterwards](Self::conform). Parcels of different blocks may come side by side.
    pub fn unpack(&self, parcel: &Parcel<'_>) -> Result<(), Error> {
        let (arena, block, bounds) = (self.arena(ARENA), parcel.block, self.bounds_of(parcel)?);
        if parcel.data.any() && self.map.plugged_in(ARENA, block, bounds) != Mask::of(block, bounds) {
            self.plug_exactly(bounds, &[bounds])?;
        }
        let (backing, pages) = (self.backings.of_block(block), self.table.read(block).0);
        let used = if backing.is_trapped() { pages.resident | pages.cold } else { backing.touched(block)? };
        let (zeros, used) = (parcel.covered & !parcel.data, used & self.map.plugged_in(ARENA, block, bounds));
        // Zeros that the sender has memory for are not worth splitting a huge page, and one of the hugetlb pool cannot be split.
        let stays = match zeros {
            _ if backing.round_up(zeros) != zeros => zeros,
            _ if parcel.is_dense() || used.is_full() => zeros & parcel.backed,
            _ => Mask::NONE,
        };
        if (zeros & used & !stays).any() {
            arena.discard(&Vec::from_iter((zeros & !stays).ranges(block)))?;
        }
        let filled = if parcel.is_dense() { Mask::ALL } else { parcel.data };
        filled.ranges(block).try_for_each(|run| arena.populate(run))?;
        let cleared = (stays & used).runs().flatten().map(|page| (page..page + 1, &[0; PAGE][..]));
        let access = arena.access();
        parcel.runs(Mask::ALL).chain(cleared).try_for_each(|(run, bytes)| {
            let pages = block.pages(run);
            access.write_slice(bytes, pages.start().into()).map_err(|_| Error::NotPlugged(pages))
        })
    }

    /// Of all that lies `within` one region, the `wanted` ranges, which ascend.
    fn plug_exactly(&self, within: PageRange, wanted: &[PageRange]) -> Result<(), Error> {
        let mut cursor = self.arena(ARENA).lock(within)?;
        within.gaps(wanted.iter().copied()).try_for_each(|gap| {
            let present = Vec::from_iter(cursor.extents_in(gap)?.into_iter().map(|extent| extent.0));
            present.into_iter().try_for_each(|range| cursor.unplug(range))
        })?;
        wanted.iter().try_for_each(|&range| {
            let lacking = Vec::from_iter(range.gaps(cursor.extents_in(range)?.into_iter().map(|extent| extent.0)));
            lacking.into_iter().try_for_each(|gap| cursor.plug(gap))
        })
    }

    /// Gives a space whose guest has yet to run the extents and the balloon of `outline`. What stays plugged keeps its contents.
    pub fn conform(&self, outline: &Manifest) -> Result<(), Error> {
        outline.check(&self.map.layout.regions)?;
        for region in &self.map.layout.regions {
            let inside = outline.extents.iter().filter_map(|extent| extent.0.intersect(region.range));
            self.plug_exactly(region.range, &Vec::from_iter(inside))?;
        }
        let (arena, mut protected) = (self.arena(ARENA), outline.extents.iter().filter(|it| it.1 == Extent::ReadOnly));
        protected.try_for_each(|&(range, _)| arena.protect(range))?;
        outline.ballooned.blocks().for_each(|(block, mask)| arena.restore_balloon(block, mask));
        drop(self.dirty.take());
        Ok(())
    }

    /// Says why memory cannot be [awaited](Self::await_from) here, if it cannot.
    pub fn check_sources(&self) -> Result<(), Error> {
        self.backings.check_sources()
    }

    /// As [`Self::conform`], but all memory reads as `source` until it is [supplied](Self::supply) or written.
    pub fn await_from(&self, outline: &Manifest, source: impl Source + 'static) -> Result<(), Error> {
        outline.check(&self.map.layout.regions)?;
        let (arena, source) = (self.arena(ARENA), self.arena(ARENA).add_source(source));
        self.map.layout.regions.iter().try_for_each(|region| self.plug_exactly(region.range, &[]))?;
        outline.extents.iter().try_for_each(|&(range, _)| arena.plug_from(range, &source))?;
        self.conform(outline)
    }

    /// Those of `pages` that have not come yet, and that the guest has not given back. `None` if there are none.
    pub fn lacking(&self, BlockPages { block, mask }: BlockPages) -> Option<BlockPages> {
        let range = self.map.layout.region(block.range().first())?.range.intersect(block.range())?;
        let is_awaited =
            |&(_, value): &(PageRange, _)| matches!(self.map.origin(Entry::from(value)), Origin::Source(_));
        let extents = self.map.index.intervals(ARENA, range).filter(is_awaited);
        let awaited = extents.fold(Mask::NONE, |all, (extent, _)| all | Mask::of(block, extent));
        // A fill that is under way may fail.
        let pages = self.table.read(block).0;
        let mask = mask & awaited & (pages.vacant() & !pages.ballooned | pages.filling & !pages.cold);
        mask.any().then_some(BlockPages { block, mask })
    }

    /// Brings in those pages of `parcel` that still read as a source, while the guest runs. It must say what that would.
    pub fn supply(&self, parcel: &Parcel<'_>) -> Result<(), Error> {
        let _held = self.map.gate.hold(ARENA, self.bounds_of(parcel)?);
        self.faults.pager(ARENA).supply(parcel)
    }

    /// Lets all sources go, once nothing [lacks](Self::lacking) but zeros.
    pub fn stop_awaiting(&self) {
        let has_source = |entry: Entry| matches!(self.map.origin(entry), Origin::Source(_));
        for &section in &self.map.layout.sections {
            let _mode = self.map.two_level.local_write(ARENA);
            let mut guard = self.map.lock(ARENA, section);
            guard.rewrite(section, |entry| if has_source(entry) { Entry::of_zeros(entry.extent) } else { entry });
        }
        self.reclaim.log.reconsider();
    }
}
