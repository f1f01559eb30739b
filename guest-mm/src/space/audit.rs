//! Checks the books: the index, the page table, the counters and the host's own figures.

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::index::{Census, Index};
use crate::mask::Mask;
use crate::sync::Backoff;
use crate::table::Pages;
use crate::{AddressSpace, ByteSize, Error, Gpa};

/// A disagreement that [`AddressSpace::audit`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Flaw {
    /// The page concerned, if it is about one.
    pub at: Option<Gpa>,
    /// What disagrees.
    pub what: String,
}

impl AddressSpace {
    /// Checks the index's structure, and counts its nodes. It waits until there is no transaction.
    ///
    /// # Errors
    /// The first flaw.
    pub fn check_index(&self) -> Result<Census, Flaw> {
        let _all = self.map.two_level.global_write();
        self.map.index.check().map_err(|what| Flaw { at: None, what })
    }

    /// Does every pending discard, and then compares what the space believes with what the host
    /// backs, page by page. Nobody may touch or change guest memory meanwhile.
    ///
    /// A page that the host has swapped out may count as a flaw.
    pub fn audit(&self) -> Result<Option<Flaw>, Error> {
        self.reclaim()?;
        if let Err(flaw) = self.check_index() {
            return Ok(Some(flaw));
        }
        let _all = self.map.two_level.global_write();
        let _no_eviction = self.evictor.get().map(|evictor| evictor.store.segments.lock());
        // A fault message that is out of date can still be served now, and make the sums lag.
        loop {
            let sums = || (self.table.resident.sum(), self.budget.used(), self.faults.pooled.sum());
            let before = sums();
            let flaw = compare(self)?;
            if flaw.is_none() || sums() == before {
                return Ok(flaw);
            }
        }
    }
}

fn compare(space: &AddressSpace) -> Result<Option<Flaw>, Error> {
    let extents = space.map.entries();
    let (mut resident, mut private, mut ballooned, mut cold) = (0, 0, 0, 0);
    for block in space.map.layout.regions.iter().flat_map(|region| region.range.blocks()) {
        let (pages, is_delegated, backed) = settled(space, block)?;
        let later = extents.iter().skip(extents.partition_point(|(range, _)| range.end <= block.range().start));
        let plugged = later
            .take_while(|(range, _)| range.start < block.range().end)
            .fold(Mask::NONE, |mask, &(range, _)| mask | Mask::of(block, range));
        let backing = space.backings.of_block(block);
        let known = if backing.is_trapped() && !is_delegated { pages.resident } else { backed };
        let shared = backing.shared_pages(block).unwrap_or(Mask::NONE);
        let migrating = backing.maybe_migrating(block)?;
        let open = if is_delegated { !pages.barred } else { Mask::NONE };
        let written =
            if pages.shared.any() { backed & !backing.of_a_file(block)? & backing.in_core(block)? } else { Mask::NONE };
        let rules = [
            (pages.shared & (written | !pages.resident), "a page that counts as shared is written or absent"),
            (backed & !known, "the host backs a page that counts as absent"),
            (known & !(backed | shared | migrating), "the host does not back a page that counts as resident"),
            (backed & !plugged, "the host backs an unplugged page"),
            (open & !plugged, "the kernel would fill an unplugged page"),
            (open & (pages.protected | pages.cold), "the kernel would fill a page that is protected or cold"),
            (pages.pending, "a page is still to be discarded after a drain"),
            (pages.ballooned & !plugged, "an unplugged page is in the balloon"),
            (pages.cold & (known | !plugged), "a page that counts as cold is resident or unplugged"),
        ];
        if let Some((at, what)) = rules.into_iter().find_map(|(mask, what)| Some((mask.ranges(block).next()?, what))) {
            return Ok(Some(Flaw { at: Some(at.start()), what: what.into() }));
        }
        (resident, ballooned) = (resident + pages.resident.count(), ballooned + pages.ballooned.count());
        (cold, private) = (cold + pages.cold.count(), private + pages.private().count());
    }
    let sums = [
        ("plugged", &space.map.plugged, extents.iter().map(|(range, _)| range.pages()).sum()),
        ("resident", &space.table.resident, resident),
        ("ballooned", &space.table.ballooned, ballooned),
        ("pending", &space.table.pending, 0),
        ("cold", &space.table.cold, cold),
    ];
    // A pool's next frame is charged while it is being zeroed, and so before it counts.
    let known =
        private + space.faults.pooled.sum() + space.evictor.get().map_or(0, |evictor| evictor.store.staged().pages());
    let (charged, unready) = (space.budget.used(), space.arenas.shards as u64 * BLOCK_PAGES);
    if !(known..=known + unready).contains(&charged) || !(charged - known).is_multiple_of(BLOCK_PAGES) {
        return Ok(Some(Flaw {
            at: None,
            what: format!("{charged} pages are charged to the limit, and {known} are in use"),
        }));
    }
    Ok(sums.into_iter().find(|(_, counter, pages)| counter.sum() != *pages).map(|(name, counter, pages)| {
        let [counted, found] = [counter.sum(), pages].map(|pages| ByteSize::from_pages(pages).bytes());
        Flaw { at: None, what: format!("{counted} bytes are counted as {name}, and {found} are") }
    }))
}

/// A block's state, whether it is delegated, and the pages that the host backs, at a moment when no fill is running.
fn settled(space: &AddressSpace, block: BlockId) -> Result<(Pages, bool, Mask), Error> {
    let backoff = Backoff::default();
    loop {
        let ((pages, flags), backing) = (space.table.read(block), space.backings.of_block(block));
        let backed = if flags.is_lent { backing.touched(block)? } else { backing.in_core(block)? };
        if !pages.busy().any() && space.table.read(block).0 == pages {
            return Ok((pages, flags.is_delegated, backed));
        }
        backoff.wait();
    }
}
