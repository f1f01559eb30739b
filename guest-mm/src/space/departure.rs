//! Reading memory for another address space, while the guest runs and nothing is write-protected.
//!
//! Guarantee: a page is read as it was when [`AddressSpace::take_dirty`] was last called, unless the next call gives it.

use crate::addr::BlockId;
use crate::gate::Hold;
use crate::host::{BLOCK, IoBuffer, PAGE};
use crate::map::Entry;
use crate::mask::Mask;
use crate::memory_file::nonzero;
use crate::places::Places;
use crate::{AddressSpace, ArenaId, BlockPages, Error, Manifest, PageSet, Parcel};

const ARENA: ArenaId = ArenaId(0);

/// Makes [`Parcel`]s. Any number work side by side. None brings a page in that is cold, or still a file's.
pub struct Packer<'s> {
    space: &'s AddressSpace,
    bytes: Vec<u8>,
    scratch: IoBuffer,
}

impl AddressSpace {
    /// The pages that may hold data: none that is unplugged, given back or untouched. The guest may run meanwhile.
    /// It waits for a recall that is under way.
    ///
    /// # Errors
    /// While blocks are [lent](Self::has_loans), if another process maps the memory, or if the host fails.
    pub fn occupied(&self) -> Result<PageSet, Error> {
        self.backings.check_capture().and_then(|()| self.backings.await_image())?;
        self.faults.loans.await_none()?;
        let mut occupied = PageSet::default();
        for (block, mask) in self.extents().into_iter().flat_map(|(range, _)| Mask::per_block(range)) {
            occupied.add(block, self.locate(block, mask)?.0.pages());
        }
        Ok(occupied)
    }

    /// The extents and the balloon. Nobody may change them during the call.
    pub fn outline(&self) -> Manifest {
        let mut outline = Manifest { extents: self.extents(), ..Manifest::default() };
        for (block, plugged) in outline.extents.iter().flat_map(|extent| self.table.existing(extent.0)) {
            outline.ballooned.add(block, self.table.read(block).0.ballooned & plugged);
        }
        outline
    }

    /// Call [`Self::occupied`] first.
    pub fn packer(&self) -> Packer<'_> {
        Packer { space: self, bytes: vec![0; BLOCK], scratch: IoBuffer::default() }
    }

    /// Where the `wanted` pages of a block in a region are. They stay plugged while the hold lasts.
    fn locate(&self, block: BlockId, wanted: Mask) -> Result<(Places<'_>, Hold<'_>), Error> {
        let range = self.backings.of_block(block).clip(block);
        let (held, mut places) = (self.map.gate.hold(ARENA, range), Places::default());
        let extents = Vec::from_iter(self.map.index.intervals(ARENA, range));
        // An eviction would take a page out of the host's books before it is in ours.
        let _no_drain = self.reclaim.hold_drains();
        // An allocation shows as plugged a moment before its bars go. Both kinds are dirty before the guest can use them.
        let pages = self.table.read(block).0;
        let wanted = wanted & !pages.pending & !(pages.barred & !pages.protected);
        for (extent, value) in extents {
            let (mask, origin) = (wanted & Mask::of(block, extent), self.map.origin(Entry::from(value)));
            self.captures.locate((block, mask), origin, &mut places)?;
        }
        Ok((places, held))
    }
}

impl Packer<'_> {
    /// What `pages` hold. Those that the guest does not have count as zeros.
    ///
    /// # Errors
    /// If they lie in no region, or a file or the cold store cannot be read.
    pub fn pack(&mut self, pages: BlockPages) -> Result<Parcel<'_>, Error> {
        let (Self { space, bytes, scratch }, BlockPages { block, mask: covered }) = (self, pages);
        space.map.layout.region(block.range().first()).ok_or(Error::OutOfBounds(block.range()))?;
        let (backing, (places, held)) = (space.backings.of_block(block), space.locate(block, covered)?);
        // A mapping of a file can be replaced. It has no pager, which this lock could hold up (I10).
        let mapping = Some(space.map.two_level.local_read(ARENA)).filter(|_| !backing.is_trapped());
        places.read_memory(backing, block, bytes);
        drop((mapping, held));
        places.read_others(backing, block, bytes, scratch)?;

        let (data, mut end) = (nonzero(bytes, places.pages()), 0);
        for run in data.runs() {
            if run.start * PAGE != end {
                bytes.copy_within(run.start * PAGE..run.end * PAGE, end);
            }
            end += run.len() * PAGE;
        }
        Ok(Parcel { block, covered, data, backed: places.memory, bytes: &bytes[..end] })
    }
}
