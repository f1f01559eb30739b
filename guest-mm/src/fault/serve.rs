//! Serving one fault.
//!
//! First with no lock of the map: under the block's lock, look the extent up, plan, and claim the pages. Then fill
//! them, and publish that. Only a fault that must be refused goes on to take LR and the range lock, which keep a plug
//! or an unprotect from crossing the refusal.

use super::delegate::Handover;
use super::fill::Fill;
use super::plan::{Content, Fault, FillPlan, Plan, plan_fault, takes_huge_frame};
use super::readers::Read;
use super::refault::Refault;
use super::window::{self, Stream};
use super::{Faults, Pager};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::Delegable;
use crate::cold::Store;
use crate::events::Event;
use crate::map::Origin;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{Error, Gfn, PageRange};

pub(crate) enum Step<'f> {
    Fill(Fill<'f>),
    Refault(Refault<'f>),
    Delegate(Handover),
    /// These pages were shared, and are claimed until they are writable.
    Unshare(BlockId, Mask),
    /// The limit leaves no room, and the evictor will wake the fault.
    Starved,
    /// The page is busy or a live copy has yet to read it, and whoever ends that will wake the fault.
    Parked,
    /// The page is there; the message is out of date.
    Stale,
    /// The access is not allowed.
    Forbidden,
}

impl<'f> Pager<'f> {
    /// All of it on this thread.
    pub(crate) fn serve(&mut self, page: Gfn, write_protected: bool) -> Result<(), Error> {
        self.begin(page, write_protected, |_| {})?;
        std::mem::take(&mut self.reads).into_iter().try_for_each(|read| self.read(read))
    }

    /// Answers the fault, unless that takes reading. It leaves that in `reads`. `let_go` must end the pager's earlier claims.
    pub(super) fn begin(
        &mut self,
        page: Gfn,
        write_protected: bool,
        mut let_go: impl FnMut(&mut Self),
    ) -> Result<(), Error> {
        let Faults { map, backings, budget, delegation, events, is_lock_free, .. } = self.faults;
        let arena = self.arena;
        events.add(arena, Event::Fault, 1);
        if let Some(block) = delegation.due_to_make_way() {
            let_go(self);
            delegation.recall(arena, block)?;
        }
        backings.await_block(page.block())?;
        let judge = |pager: &mut Self| if write_protected { pager.judge_write(page) } else { pager.claim(page) };
        let mut lock = |pager: &mut Self| {
            let_go(pager);
            let mode = map.two_level.local_read(arena);
            // Released in this order.
            (map.lock(arena, page.range()), mode)
        };
        let mut locks = (!is_lock_free).then(|| lock(self));
        let mut step = judge(self);
        if matches!(step, Step::Forbidden) && self.may_be_answered {
            // Its page may have been unplugged since. If it still waits, it comes again.
            step = Step::Stale;
        }
        if matches!(step, Step::Forbidden) && locks.is_none() {
            locks = Some(lock(self));
            step = judge(self);
        }
        if *is_lock_free && !matches!(step, Step::Forbidden) {
            drop(locks);
        }
        match step {
            Step::Fill(fill) if fill.plan.content.is_read() => self.reads.push_front(Read::Fill(page, fill)),
            Step::Fill(fill) => return self.fill(fill),
            Step::Delegate(handover) => return self.delegate(handover),
            Step::Unshare(block, mask) => return self.unshare(block, mask),
            Step::Forbidden => return self.bar(page, write_protected),
            Step::Stale => return backings.of(page).wake(page.range()),
            Step::Refault(refault) => self.reads.push_front(Read::Refault(refault)),
            Step::Starved => {
                events.add(arena, Event::StarvedFault, 1);
                budget.park_starved(page);
            }
            Step::Parked => events.add(arena, Event::ParkedFault, 1),
        }
        Ok(())
    }

    fn judge_write(&self, page: Gfn) -> Step<'f> {
        self.faults.table.update(self.arena, page.block(), |pages, flags| {
            if pages.protected.has(page.offset()) {
                Step::Forbidden
            } else if self.faults.copy.copy_next(page.block(), flags)
                || flags.protection_locked
                || pages.busy().has(page.offset())
            {
                flags.parked = true;
                Step::Parked
            } else if pages.shared.has(page.offset()) {
                self.claim_for_writing(page, pages, flags)
            } else {
                Step::Stale
            }
        })
    }

    /// The extent that holds `page`, whole within `reach`. Call it under the block's lock.
    pub(super) fn extent(&self, page: Gfn, reach: PageRange) -> Option<(PageRange, Origin)> {
        let map = &self.faults.map;
        map.query(self.arena, page, reach).map(|(range, entry)| (range, map.origin(entry)))
    }

    pub(crate) fn claim(&mut self, page: Gfn) -> Step<'f> {
        let Faults { table, backings, recording, cold: slot, .. } = self.faults;
        let block = page.block();
        let recording = recording.as_ref().filter(|recording| recording.is_on());
        let stream = Stream::detect(table, backings, page).filter(|_| !slot.get().is_some_and(Store::is_emptying));
        let (rules, delegable) = (backings.of(page).fill_rules(block), backings.of(page).delegable(block));
        let mut step = table.update_attached(self.arena, block, |pages, flags, cold| {
            let extent = self.extent(page, window::reach(block));
            match plan_fault(&Fault { page, extent, stream, is_recorded: recording.is_some(), rules }, pages, flags) {
                Plan::Fill(plan) => {
                    let suits = delegable != Delegable::None && plan.suits_the_kernel(pages, flags);
                    let handover = suits.then(|| self.claim_block(page, delegable, pages, flags)).flatten();
                    handover.map_or_else(|| self.commit(page, plan, pages, flags), Step::Delegate)
                }
                Plan::Refault => {
                    self.claim_refault(page, stream, pages, flags, cold).map_or(Step::Starved, Step::Refault)
                }
                Plan::Park => {
                    flags.parked = true;
                    Step::Parked
                }
                Plan::Stale => Step::Stale,
                Plan::Forbid => Step::Forbidden,
            }
        });
        match (&mut step, stream) {
            (Step::Fill(fill), _) => {
                recording.filter(|_| fill.plan.content == Content::Image).inspect(|recording| recording.note(page));
                self.run_ahead(fill);
            }
            (Step::Refault(_) | Step::Parked, Some(stream)) if self.hands_over => self.read_ahead(block, stream),
            _ => {}
        }
        step
    }

    /// Claims what has been planned for `page`, under the same hold of the block's lock.
    pub(super) fn commit(&self, page: Gfn, mut plan: FillPlan, pages: &mut Pages, flags: &mut Flags) -> Step<'f> {
        let source = match plan.content {
            Content::Source(source) => match self.faults.map.sources.try_get(self.arena, source) {
                // It has just been replaced.
                None => return Step::Stale,
                found => found,
            },
            _ => None,
        };
        let (block, budget) = (page.block(), &self.faults.budget);
        let maps_the_image = plan.content == Content::Shared && !plan.is_refill;
        if maps_the_image && !budget.is_far() {
            // Whoever has locked the protection would lift this one too.
            if flags.protection_locked {
                flags.parked = true;
                return Step::Parked;
            }
            plan.protected = true;
            pages.shared |= plan.mask;
            pages.resident |= plan.mask;
            pages.filling |= plan.mask;
        } else {
            plan.mask &= budget.window(page.offset());
            plan.huge &= plan.mask.is_full();
            if !self.mark(pages, flags, plan.mask, plan.huge) {
                return Step::Starved;
            }
            maps_the_image.then(|| self.note_credit(flags));
        }
        flags.streak = plan.stream.map_or(flags.streak, |stream| stream.streak);
        Step::Fill(Fill { pages: block.pages(plan.mask.hull().expect("a plan has pages")), plan, source })
    }

    /// Adds the untouched blocks that a stream is about to reach, as far as the pool has frames for them.
    fn run_ahead(&mut self, fill: &mut Fill<'_>) {
        let has_pool = !(self.hands_over && fill.plan.content.is_read());
        let Some(stream) = fill.plan.stream.filter(|_| fill.plan.huge && has_pool) else { return };
        let first = fill.pages.first();
        let backing = self.faults.backings.of(first);
        let origin = if fill.plan.content == Content::Image { Origin::Image } else { Origin::Zeros };
        let node = backing.node_of(first.block());
        for ahead in 1..self.pool.offer(stream.frames(), node) as u8 {
            let block = BlockId(first.block().0 + u64::from(ahead));
            let claim = |pages: &mut Pages, flags: &mut Flags| {
                let extent = self.extent(block.range().first(), block.range());
                let fits = *pages == Pages::default()
                    && takes_huge_frame(backing.fill_rules(block), flags)
                    && extent.is_some_and(|(extent, found)| extent.covers(block.range()) && found == origin)
                    && self.mark(pages, flags, Mask::ALL, true);
                if fits {
                    flags.streak = stream.streak.saturating_add(ahead);
                }
                fits
            };
            let is_alike = backing.stripe(first).covers(block.range()) && backing.node_of(block) == node;
            if !is_alike || !self.faults.table.update(self.arena, block, claim) {
                return;
            }
            fill.pages.end += BLOCK_PAGES;
        }
    }

    /// Claims the pages of `mask` for a fill, unless the limit leaves no room for them (I7).
    #[must_use]
    pub(super) fn mark(&self, pages: &mut Pages, flags: &mut Flags, mask: Mask, huge: bool) -> bool {
        if !self.faults.budget.try_charge(self.arena, (mask & !pages.resident).count()) {
            return false;
        }
        flags.filled_at = self.faults.table.now();
        pages.resident |= mask;
        pages.filling |= mask;
        flags.huge |= huge;
        flags.has_host_table |= !flags.huge;
        true
    }
}
