//! Evicting pages of one block: claim, write-protect, copy, discard, and publish them as cold.
//!
//! The claim is a drain's, so a fault on those pages is parked and a cancellation waits. The block's protection is
//! locked, so a write to it is parked and its protection stays as it is (I11).
//!
//! Threads: several blocks go side by side, each on a thread that waits only while it has no claim. Their teardowns take turns.

use super::Evictor;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::Backing;
use crate::cold::{ColdBlock, NewRuns, Packer, Segments};
use crate::events::Event;
use crate::host::{PAGE, on_node};
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::table::{Flags, Pages};
use crate::{Error, PageRange, helpers};

#[must_use = "the pages stay claimed until they are published"]
struct Eviction<'e> {
    evictor: &'e Evictor,
    backing: &'e Backing,
    block: BlockId,
    mask: Mask,
    /// Those whose protection stays.
    unwritable: Mask,
    /// It may be a huge page, and part of it stays, or the host must not split it while it is protected.
    splits: bool,
}

impl Evictor {
    /// Evicts from the first of `victims`, and side by side from as many more up to `most` as there is room for. It takes those
    /// pages that the victim's function picks under the block's lock, and that nobody works on, the kernel included.
    /// Returns how many, or `None` if a segment must be written first.
    pub(crate) fn evict(
        &self,
        segments: &mut Segments,
        most: usize,
        victims: impl Iterator<Item = (BlockId, impl FnOnce(&Flags, Option<&ColdBlock>) -> Mask + Send)>,
    ) -> Result<Option<u64>, Error> {
        let evicted = segments.with_packers(&self.store, most, |packers| {
            let jobs = Vec::from_iter(packers.iter_mut().zip(victims));
            let _no_drain = self.reclaim.hold_drains();
            self.copy.wait_for(self.arena, &Vec::from_iter(jobs.iter().map(|(_, (block, _))| *block)));
            let evicted = helpers::share_out(
                "evict",
                jobs,
                || (),
                |(packer, (block, choose))| {
                    on_node(self.backings.node_of(block), || {
                        self.claim(block, packer.grain, choose).map_or(Ok(0), |eviction| eviction.perform(Some(packer)))
                    })
                },
            );
            evicted.into_iter().sum()
        });
        evicted.map_err(Error::Thread)?.transpose()
    }

    /// Takes back the credit for a clone's pages that it has not written, and says whether there was any.
    pub(super) fn settle_credit(&self) -> Result<bool, Error> {
        let has_credit = |&block: &BlockId| self.table.read(block).1.has_credit;
        let blocks = self.budget.take_credit().then(|| self.table.existing(self.map.layout.extent()));
        let mut settled = 0;
        for block in blocks.into_iter().flatten().map(|(block, _)| block).filter(has_credit) {
            let _no_drain = self.reclaim.hold_drains();
            self.copy.wait_for(self.arena, &[block]);
            // What is still being filled keeps its credit until the next time.
            let keeps_some = self.table.update(self.arena, block, |pages, flags| {
                flags.has_credit = pages.filling.any();
                flags.has_credit
            });
            keeps_some.then(|| self.budget.note_credit());
            let shared = self.backings.of_block(block).shared_pages(block).unwrap_or(Mask::NONE);
            settled +=
                self.claim(block, BLOCK_PAGES, |_, _| shared).map_or(Ok(0), |eviction| eviction.perform(None))?;
        }
        Ok(settled > 0)
    }

    fn claim(
        &self,
        block: BlockId,
        most: u64,
        choose: impl FnOnce(&Flags, Option<&ColdBlock>) -> Mask,
    ) -> Option<Eviction<'_>> {
        let backing = self.backings.of_block(block);
        let may_unprotect = backing.splits_may_unprotect();
        let is_steady = |_: &Pages, flags: &Flags| !flags.protection_locked;
        self.table.update_attached_when(self.arena, block, is_steady, |pages, flags, cold| {
            let mask =
                (choose(flags, cold.as_deref()) & pages.private() & !(pages.busy() | pages.pending)).lowest(most);
            (mask.any() && !flags.is_delegated).then(|| {
                pages.discarding |= mask;
                flags.protection_locked = true;
                let splits = backing.may_be_huge(flags.huge, pages.resident) && (!mask.is_full() || may_unprotect);
                Eviction { evictor: self, backing, block, mask, unwritable: pages.unwritable(), splits }
            })
        })
    }
}

impl Eviction<'_> {
    /// Those of its pages that are still the shared image's become `shared`. Without a packer, the others stay.
    fn perform(self, packer: Option<&mut Packer<'_>>) -> Result<u64, Error> {
        let Self { evictor, backing, block, mask, .. } = self;
        let hull = block.pages(mask.hull().expect("a claim has pages"));
        let unwritten = self.protect(hull).and_then(|()| backing.unwritten(block, mask));
        let shared = *unwritten.as_ref().unwrap_or(&Mask::NONE);
        let packer = packer.filter(|_| unwritten.is_ok() && shared != mask);
        let own = if packer.is_some() { mask & !shared } else { Mask::NONE };
        let mut new_runs = NewRuns::new(block, evictor.store.advance_clock(own.count()));
        let (reclaim, ranges) = (&evictor.reclaim, Vec::from_iter(own.ranges(block)));
        let copied = packer.map_or(Ok(()), |packer| self.copy(own, packer, &mut new_runs));
        let discarded = (copied.is_ok() && own.any()).then(|| reclaim.in_turn(|| backing.discard(&ranges)));
        let gone = match discarded {
            None => Mask::NONE,
            Some(Ok(())) => own,
            Some(Err(_)) => own & !backing.touched(block).unwrap_or(Mask::NONE),
        };
        let writable = Mask::of(block, hull) & !(self.unwritable | shared);
        // In a mapping of the image, the protection outlasts a page.
        let left = if backing.shared_pages(block).is_some() { Mask::ALL } else { !gone };
        let mut runs = writable.runs().filter(|run| (Mask::span(run.clone()) & left).any());
        let freed = runs.try_for_each(|run| reclaim.in_turn(|| backing.write_protect(block.pages(run), false)));
        let published = self.publish(new_runs, gone, shared);
        unwritten
            .and(copied)
            .and(discarded.unwrap_or(Ok(())))
            .and(freed)
            .and(published)
            .map(|()| (gone | shared).count())
    }

    /// One call protects all from the first page to the last, which drops those from the EPT together.
    fn protect(&self, hull: PageRange) -> Result<(), Error> {
        // First, since some hosts lose the protection of zero pages in a split.
        if self.splits {
            self.backing.split(hull.first())?;
        }
        let stays_writable = Sabotage::UnprotectedEviction.is_on() && hull.start().get() >= 1 << 32;
        self.evictor.reclaim.in_turn(|| self.backing.write_protect(hull, !stays_writable))?;
        self.evictor.map.gate.note_eviction(hull);
        Ok(())
    }

    fn copy(&self, own: Mask, packer: &mut Packer<'_>, new_runs: &mut NewRuns) -> Result<(), Error> {
        let &Self { backing, block, .. } = self;
        // A page that the host lacks is all zeros, and reading it would wait for this very claim.
        let backed = own & backing.touched(block)?;
        let mut bytes = [0; PAGE];
        for offset in backed.runs().flatten() {
            backing.span(block.page(offset).range()).volatile().copy_to(&mut bytes);
            if bytes != [0; PAGE] {
                packer.stage(new_runs, offset, &bytes);
            }
        }
        Ok(())
    }

    /// A page that was given back meanwhile has had its discard with this, and is not kept.
    fn publish(&self, new_runs: NewRuns, gone: Mask, shared: Mask) -> Result<(), Error> {
        let &Evictor { ref store, ref table, ref budget, ref events, arena, .. } = self.evictor;
        let (kept, is_parked) = table.update_attached(arena, self.block, |pages, flags, cold| {
            let kept = if Sabotage::KeptGarbage.is_on() { gone } else { gone & !pages.pending };
            cold.get_or_insert_default().note_eviction(store, new_runs, gone, kept);
            pages.shared |= shared;
            pages.discarding &= !self.mask;
            pages.resident &= !gone;
            pages.pending &= !gone;
            pages.cold |= kept;
            if gone.any() {
                self.backing.note_discard(flags, gone.is_full());
            }
            flags.protection_locked = false;
            (kept, std::mem::take(&mut flags.parked))
        });
        events.add(arena, Event::PageEvicted, kept.count());
        events.add(arena, Event::PageFreed, (gone & !kept).count());
        events.add(arena, Event::Issued, 1);
        budget.refund(arena, (gone | shared).count());
        self.backing.wake_if(is_parked, self.block)
    }
}
