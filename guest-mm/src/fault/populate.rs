//! Backing a known range on the caller's thread, which saves the round trips to a pager.

use super::fill::Fill;
use super::plan::{Content, FillPlan, plan_run};
use super::serve::Step;
use super::{Faults, Pager};
use crate::addr::BlockId;
use crate::backing::FillUnit;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{Error, PageRange};

impl Faults {
    /// Whether all of `range` is known to be backed, and to stay so.
    pub(crate) fn is_backed(&self, range: PageRange) -> bool {
        Mask::per_block(range).all(|(block, mask)| {
            let (pages, flags) = self.table.read(block);
            let in_core = || self.backings.of_block(block).in_core(block).unwrap_or(Mask::NONE);
            let backed = if flags.is_delegated { in_core() } else { pages.resident };
            backed & !(pages.filling | pages.pending) & mask == mask
        })
    }
}

impl Pager<'_> {
    /// For trapped memory of one region, which the gate keeps plugged.
    pub(crate) fn populate(&mut self, range: PageRange) -> Result<(), Error> {
        let backing = self.faults.backings.of(range.first());
        Mask::per_block(range).try_for_each(|(block, mask)| self.populate_block(block, backing.round_up(mask)))
    }

    fn populate_block(&mut self, block: BlockId, mut wanted: Mask) -> Result<(), Error> {
        let Faults { table, backings, budget, cold, .. } = self.faults;
        backings.await_block(block)?;
        let rules = backings.of_block(block).fill_rules(block);
        loop {
            let is_idle = |pages: &Pages, _: &Flags| !(pages.busy() & wanted).any();
            let mut left = wanted;
            let step = table.update_attached_when(self.arena, block, is_idle, |pages, flags, cold| {
                if flags.is_lent {
                    // The touch maps the host's cache, where a fill would copy it.
                    return None;
                }
                if flags.is_delegated {
                    // The fill skips what is there.
                    let run = Mask::span(wanted.runs().next()?);
                    pages.filling |= run;
                    left &= !run;
                    let plan = FillPlan { is_refill: true, ..FillPlan::new(run, Content::Zeros, false) };
                    return Some(Step::Fill(Fill { pages: block.pages(run.hull()?), plan, source: None }));
                }
                let absent = wanted & !pages.resident;
                let first = absent.ranges(block).next()?.first();
                Some(if (absent & pages.barred).any() && rules.unit == FillUnit::Block {
                    Step::Forbidden
                } else if pages.cold.has(first.offset()) {
                    self.claim_cold(first, absent, pages, flags, cold.as_deref()).map_or(Step::Starved, Step::Refault)
                } else {
                    let extent = self.extent(first, block.range()).expect("the gate keeps it plugged");
                    let plan = plan_run(first, absent & !pages.cold, extent, rules, pages, flags);
                    self.commit(first, plan, pages, flags)
                })
            });
            wanted = left;
            match step {
                None => return Ok(()),
                Some(Step::Fill(fill)) => self.fill(fill)?,
                Some(Step::Refault(refault)) => self.refault(refault)?,
                Some(Step::Delegate(handover)) => self.delegate(handover)?,
                Some(Step::Unshare(block, mask)) => self.unshare(block, mask)?,
                Some(Step::Starved) => budget.await_room()?,
                Some(Step::Forbidden) => self.lift_shortage(block)?,
                Some(Step::Parked) => table.update_when(self.arena, block, |_, it| !it.protection_locked, |_, _| ()),
                // The source was replaced during the claim.
                Some(Step::Stale) => {}
            }
            // What the limit evicts again meanwhile is left to the touch.
            if cold.get().is_some() {
                wanted &= !table.read(block).0.resident;
            }
        }
    }
}
