//! Evicting pages of one block: claim, write-protect, copy, discard, and publish them as cold.
//!
//! The claim is a drain's, so a fault on those pages is parked and a take-back waits. The block counts as
//! in a span, so a write to it is parked and its protection stays as it is (I11).

use super::record;
use super::segments::{Packing, Segments};
use super::{Guess, Shelf};
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, PAGE};
use crate::sabotage::Sabotage;
use crate::space::Core;
use crate::stats::Event;
use crate::sync::atomic::Ordering::Relaxed;
use crate::table::{Flags, Mask, Pages};
use crate::{Error, PageRange};

#[must_use = "the pages stay claimed until they are published"]
pub(super) struct Eviction<'c> {
    core: &'c Core,
    block: BlockId,
    mask: Mask,
    protected: Mask,
    /// It may be a huge page, and part of it stays, or the host must not split it while it is protected.
    splits: bool,
    era: u64,
}

/// Evicts those pages that `choose` picks under the block's lock, and that nobody works on. Returns how
/// many, or `None` if a segment must be written first.
pub(super) fn evict(
    core: &Core,
    segments: &mut Segments,
    block: BlockId,
    choose: impl FnOnce(&Flags, Option<&Shelf>) -> Mask,
) -> Result<Option<u64>, Error> {
    let evicted = segments.with_room(core, |segments| {
        let _one_at_a_time = core.shootdowns.hold_drains();
        core.await_copy(&[block]);
        Eviction::claim(core, block, choose).map_or(Ok(0), |eviction| eviction.perform(segments))
    });
    evicted.map_err(Error::Thread)?.transpose()
}

impl<'c> Eviction<'c> {
    pub(super) fn claim(
        core: &'c Core,
        block: BlockId,
        choose: impl FnOnce(&Flags, Option<&Shelf>) -> Mask,
    ) -> Option<Self> {
        let may_unprotect = core.host.splits_may_unprotect();
        let is_steady = |_: &Pages, flags: &Flags| !flags.in_span;
        core.table.update_shelf_when(core.drain_arena(), block, is_steady, |pages, flags, shelf| {
            let mask = choose(flags, shelf.as_deref()) & pages.resident & !(pages.busy() | pages.pending);
            mask.any().then(|| {
                (pages.discarding, flags.in_span) = (pages.discarding | mask, true);
                let may_be_huge = core.host.transparent && (flags.huge || pages.resident.is_full());
                let splits = may_be_huge && (!mask.is_full() || may_unprotect);
                let era = core.store().era.fetch_add(mask.count(), Relaxed);
                Self { core, block, mask, protected: pages.protected, splits, era }
            })
        })
    }

    pub(super) fn perform(self, segments: &mut Segments) -> Result<u64, Error> {
        let (host, block, mut packing) = (&self.core.host, self.block, Packing::default());
        let hull = block.pages(self.mask.hull().expect("a claim has pages"));
        let copied = self.copy(hull, segments, &mut packing);
        let discarded = copied.is_ok().then(|| host.discard(&Vec::from_iter(self.mask.ranges(block))));
        let gone = match discarded {
            None => Mask::NONE,
            Some(Ok(())) => self.mask,
            Some(Err(_)) => self.mask & !host.touched(block).unwrap_or(Mask::NONE),
        };
        let writable = Mask::of(block, hull) & !self.protected;
        let mut runs = writable.runs().filter(|run| (Mask::span(run.clone()) & !gone).any());
        let freed = runs.try_for_each(|run| host.write_protect(block.pages(run), false));
        let published = self.publish(packing, gone);
        copied.and(discarded.unwrap_or(Ok(()))).and(freed).and(published).map(|()| gone.count())
    }

    /// One call protects all from the first page to the last, which drops those from the EPT together.
    fn copy(&self, hull: PageRange, segments: &mut Segments, packing: &mut Packing) -> Result<(), Error> {
        let (core, host) = (self.core, &self.core.host);
        // First, since some hosts lose the protection of zero pages in a split.
        if self.splits {
            let page = hull.first().range();
            host.span(page).advise(Advice::Cold).map_err(host_call("split the huge page at", page))?;
        }
        let stays_writable = Sabotage::UnprotectedEviction.is_on() && hull.start().get() >= 1 << 32;
        host.write_protect(hull, !stays_writable)?;
        core.gate.note_eviction(hull);
        // A page that the host lacks is all zeros, and reading it would wait for this very claim.
        let backed = self.mask & host.touched(self.block)?;
        let (mut bytes, mut room) = ([0; PAGE], [0; record::ROOM]);
        for page in backed.runs().flatten().map(|offset| self.block.page(offset)) {
            host.span(page.range()).volatile().copy_to(&mut bytes);
            if bytes != [0; PAGE] {
                let record = core.store().codec.encode(page, self.era, &bytes, &mut room);
                segments.pack(core, packing, (page.offset(), self.era), record);
            }
        }
        Ok(())
    }

    /// A page that was given back meanwhile has had its discard with this, and is not kept.
    fn publish(&self, packing: Packing, gone: Mask) -> Result<(), Error> {
        let (core, arena, block) = (self.core, self.core.drain_arena(), self.block);
        let (kept, parked) = core.table.update_shelf(arena, block, |pages, flags, shelf| {
            let unwanted = if Sabotage::KeptGarbage.is_on() { Mask::NONE } else { pages.pending };
            let (kept, shelf) = (gone & !unwanted, shelf.get_or_insert_default());
            packing.parcels().for_each(|parcel| shelf.add(core.store(), arena, block, parcel, kept));
            (shelf.era, shelf.is_collapsed) = (self.era, false);
            if shelf.guess == Guess::Standing && (gone & shelf.proven).any() {
                shelf.guess = Guess::Withdrawn;
            }
            pages.discarding &= !self.mask;
            (pages.resident, pages.pending, pages.cold) =
                (pages.resident & !gone, pages.pending & !gone, pages.cold | kept);
            if gone.any() {
                flags.note_discard(gone.is_full(), core.host.features);
            }
            flags.in_span = false;
            (kept, std::mem::take(&mut flags.parked))
        });
        core.events.add(arena, Event::PageEvicted, kept.count());
        core.events.add(arena, Event::PageFreed, (gone & !kept).count());
        core.events.add(arena, Event::Issued, 1);
        core.budget.refund(arena, gone.count());
        if parked { core.host.wake(core.host.clip(block)) } else { Ok(()) }
    }
}
