//! Filling pages that wait for a source with bytes that have come another way.

use super::plan::{Content, FillPlan, takes_huge_frame};
use super::serve::Step;
use super::{Faults, Pager};
use crate::map::Origin;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{Error, Parcel};

impl<'f> Pager<'f> {
    /// For a parcel in a region, whose block the gate keeps as it is.
    pub(crate) fn supply(&mut self, parcel: &Parcel<'_>) -> Result<(), Error> {
        let (Faults { table, budget, .. }, block) = (self.faults, parcel.block);
        let mut wanted = parcel.data;
        while wanted.any() {
            // A fault that has claimed one of them is served first.
            let awaited = wanted;
            let is_idle = |pages: &Pages, _: &Flags| !(pages.busy() & awaited).any();
            let claim = |pages: &mut Pages, flags: &mut Flags| self.claim_for(parcel, &mut wanted, pages, flags);
            match table.update_when(self.arena, block, is_idle, claim) {
                Some(Step::Fill(fill)) => self.fill_from(fill, Some(parcel))?,
                Some(Step::Starved) => budget.await_room()?,
                // The source was replaced during the claim, or none of them waits any more.
                _ => {}
            }
        }
        Ok(())
    }

    /// Claims the first run of the `wanted` pages that still wait, and takes others out of those.
    fn claim_for(
        &self,
        parcel: &Parcel<'_>,
        wanted: &mut Mask,
        pages: &mut Pages,
        flags: &mut Flags,
    ) -> Option<Step<'f>> {
        let (block, vacant) = (parcel.block, pages.vacant() & !pages.ballooned);
        *wanted &= vacant;
        let first = wanted.ranges(block).next()?.first();
        let found = self.extent(first, block.range());
        let Some((extent, Origin::Source(source))) = found else {
            *wanted &= !Mask::of(block, found.map_or(first.range(), |(extent, _)| extent));
            return None;
        };
        let protected = pages.protected.has(first.offset());
        let alike = Mask::of(block, extent) & if protected { pages.protected } else { !pages.protected };
        let rules = self.faults.backings.of(first).fill_rules(block);
        let huge = parcel.is_dense() && (vacant & alike).is_full() && !protected && takes_huge_frame(rules, flags);
        let mask = if huge { Mask::ALL } else { Mask::span((*wanted & alike).run_at(first.offset())?) };
        Some(self.commit(
            first,
            FillPlan { huge, ..FillPlan::new(mask, Content::Source(source), protected) },
            pages,
            flags,
        ))
    }
}
