//! Backing a known range on the caller's thread, which saves the round trips to a pager.

use super::Pager;
use super::fault::Step;
use super::fill::Fill;
use crate::addr::BlockId;
use crate::space::Core;
use crate::table::{Flags, Mask, PageTable, Pages};
use crate::{Arena, Error, Gfn, PageRange, PageSize};

impl Arena<'_> {
    /// Has the host back a plugged range now, so that touching it takes no fault. No content changes.
    /// With managed paging, whole blocks get huge pages, and a range that is backed already costs one
    /// look at the page table for each block. Under a limit it waits for room, and may be evicted again.
    ///
    /// The caller may have an [`Access`](crate::Access), but no [`Cursor`](crate::Cursor).
    ///
    /// # Errors
    /// [`Error::NotPlugged`], or why the host has no memory for it. Part of it may be backed then.
    pub fn populate(self, range: PageRange) -> Result<(), Error> {
        let Self { core, id } = self;
        if core.managed() && PageTable::all(range).all(|(block, mask)| is_backed(core, block, mask)) {
            return Ok(());
        }
        let _held = core.gate.hold(range);
        let mut next = range.start;
        while let Some(rest) = PageRange::between(next, range.end) {
            next = core.query(id, rest.first(), rest).ok_or(Error::NotPlugged(rest))?.0.end;
        }
        if !core.managed() {
            let mut parts = core.layout.regions.iter().filter_map(|region| region.range.intersect(range));
            return parts.try_for_each(|part| match &core.drought {
                Some(drought) => drought.populate(core, part),
                None => core.host.populate(part),
            });
        }
        let mut pager = Pager::in_arena(core, id);
        PageTable::all(range)
            .try_for_each(|(block, mask)| pager.populate(block, if core.host.is_hugetlb() { Mask::ALL } else { mask }))
    }
}

fn is_backed(core: &Core, block: BlockId, mask: Mask) -> bool {
    let pages = core.table.read(block).0;
    pages.resident & !(pages.filling | pages.pending) & mask == mask
}

impl<'c> Pager<'c> {
    /// The gate keeps the `wanted` pages plugged.
    fn populate(&mut self, block: BlockId, mut wanted: Mask) -> Result<(), Error> {
        let (core, arena) = (self.core, self.arena);
        loop {
            let idle = |pages: &Pages, _: &Flags| !(pages.busy() & wanted).any();
            let step = core.table.update_shelf_when(arena, block, idle, |pages, flags, shelf| {
                let absent = wanted & !pages.resident;
                let first = absent.ranges(block).next()?.first();
                Some(if (absent & pages.barred).any() && core.host.is_hugetlb() {
                    Step::Forbidden
                } else if pages.cold.has(first.offset()) {
                    self.claim_cold(first, absent, (pages, flags, shelf)).map_or(Step::Starved, Step::Refault)
                } else {
                    self.claim_run(first, absent & !pages.cold, pages, flags)
                })
            });
            match step {
                None => return Ok(()),
                Some(Step::Fill(fill)) => self.fill(fill)?,
                Some(Step::Refault(refault)) => self.refault(refault)?,
                Some(Step::Starved) => core.budget.await_room()?,
                Some(Step::Forbidden) => self.lift_shortage(block)?,
                // The source was replaced during the claim.
                Some(Step::Stale | Step::Parked) => {}
            }
            // What the limit evicts again meanwhile is left to the touch.
            if core.cold.get().is_some() {
                wanted &= !core.table.read(block).0.resident;
            }
        }
    }

    /// Claims as many of the `absent` pages from `first` on as one fill can serve.
    fn claim_run(&self, first: Gfn, absent: Mask, pages: &mut Pages, flags: &mut Flags) -> Step<'c> {
        let (core, block) = (self.core, first.block());
        let (extent, entry) = core.query(self.arena, first, block.range()).expect("the gate keeps it plugged");
        let Some((content, alike)) = self.content(first, entry, pages) else { return Step::Stale };
        let (protected, like) = (pages.protected.has(first.offset()), alike & Mask::of(block, extent));
        // What a touch would bring, or else the block would keep small pages.
        let whole =
            core.host.page_size == PageSize::Transparent && (pages.vacant() & !pages.ballooned & like).is_full();
        let run = if whole { like } else { absent & like }.run_at(first.offset()).expect("it is like itself");
        let mask = Mask::span(run.clone());
        let huge = mask.is_full() && !protected && content.fits_frames() && self.takes_huge_frame(flags);
        let fill = Fill { pages: block.pages(run), protected, huge, is_refault: false, content };
        if self.mark(pages, flags, mask, huge) { Step::Fill(fill) } else { Step::Starved }
    }
}
