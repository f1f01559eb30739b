//! What state each part of guest memory is in, for showing it.

use crate::mask::Mask;
use crate::{AddressSpace, ArenaId, ByteSize, Error, PageRange};

/// How much of a range is in each state. The states exclude each other, and the rest is unplugged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Backed by the host, and in the guest's hands.
    pub resident: ByteSize,
    /// Given back, and still to be discarded.
    pub pending: ByteSize,
    /// In the cold store.
    pub cold: ByteSize,
    /// In the balloon.
    pub ballooned: ByteSize,
    /// Plugged, and in none of those states.
    pub untouched: ByteSize,
}

impl AddressSpace {
    /// Looks at each block of `range` in turn, and waits for no transaction. Without pagers of ours it asks
    /// the host about what is plugged.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] unless the range lies in one region.
    pub fn occupancy(&self, range: PageRange) -> Result<Occupancy, Error> {
        let mut counts = [0; 5];
        self.arena(ArenaId(0)).check_bounds(range)?;
        counts[1] =
            self.table.existing(range).map(|(block, mask)| (self.table.read(block).0.pending & mask).count()).sum();
        for (block, plugged) in
            self.map.index.intervals(self.arenas.reclaimer(), range).flat_map(|(extent, _)| Mask::per_block(extent))
        {
            let ((pages, flags), mut rest) = (self.table.read(block), plugged);
            let backed = self.backings.of_block(block).resident(block, pages.resident, &flags)?;
            rest &= !pages.pending;
            for (state, mask) in [(0, backed), (2, pages.cold), (3, pages.ballooned), (4, Mask::ALL)] {
                counts[state] += (rest & mask).count();
                rest &= !mask;
            }
        }
        let [resident, pending, cold, ballooned, untouched] = counts.map(ByteSize::from_pages);
        Ok(Occupancy { resident, pending, cold, ballooned, untouched })
    }
}
