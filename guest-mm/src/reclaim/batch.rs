//! One batch of a drain: claim, bridge, drop spans, split, discard, bar, release.

use super::Reclaim;
use super::plan::{self, Cost, REFAULTS_PER_SHOOTDOWN};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::Backing;
use crate::events::Event;
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::meet_the_host;
use crate::table::{CopyState, Flags, Pages};
use crate::{Error, PageRange};

/// Blocks claimed at a time, which bounds how long a cancellation or a fault can wait.
const BATCH_BLOCKS: usize = 256;
/// The same for huge pages to split, which take far longer.
const BATCH_SPLITS: usize = 16;
/// The widest gap that is bridged or spanned.
const MAX_GAP_BLOCKS: u64 = REFAULTS_PER_SHOOTDOWN;

/// The pages of one block that a drain has claimed.
struct Claim {
    block: BlockId,
    /// The pending pages and the bridges around them.
    mask: Mask,
    /// The block's state when it was claimed.
    resident: Mask,
    flags: Flags,
    protected: bool,
    /// Those of `mask` that are shared.
    shared: Mask,
    /// Those of a delegated block that are unplugged. They count as barred from the claim on, so that a plug lifts that.
    holes: Mask,
}

impl Claim {
    fn needs_split(&self) -> bool {
        self.flags.huge && !self.mask.is_full()
    }

    fn may_need_split(&self, backing: &Backing) -> bool {
        backing.may_be_huge(self.flags.huge, self.resident) && !self.mask.is_full() && !self.flags.is_lent
    }
}

/// Claims in one stripe, ascending. No fill, cancellation or other discard touches their pages.
#[must_use = "the pages stay claimed until they are discarded"]
pub(crate) struct Batch<'c> {
    reclaim: &'c Reclaim,
    backing: &'c Backing,
    claims: Vec<Claim>,
}

impl<'c> Batch<'c> {
    /// Takes as many of `blocks`, which lie in one stripe, as make a batch.
    pub(crate) fn claim(reclaim: &'c Reclaim, blocks: &mut &[BlockId], from_logs: bool) -> Self {
        let mut batch = Self { reclaim, backing: reclaim.backings.of_block(blocks[0]), claims: Vec::new() };
        let mut splits = 0;
        for _ in 0..BATCH_BLOCKS {
            let Some(&block) = (splits < BATCH_SPLITS).then(|| blocks.split_off_first()).flatten() else { break };
            let is_ready = |pages: &Pages, _: &Flags| {
                // I3: a fill that began before the guest gave the page back lands before the discard starts.
                let is_filled = !(pages.pending & pages.filling).any() || Sabotage::I3.is_on();
                is_filled && (!pages.discarding.any() || Sabotage::SharedClaim.is_on())
            };
            let claim = reclaim.table.update_when(reclaim.arena, block, is_ready, |pages, flags| {
                if from_logs {
                    flags.ticket.redeem();
                }
                pages.pending.any().then(|| {
                    let runs = (pages.pending | batch.bridgeable(block, pages)).runs().map(Mask::span);
                    let mask = runs.filter(|&run| (run & pages.pending).any()).fold(Mask::NONE, |a, b| a | b);
                    batch.take(block, mask, pages, flags)
                })
            });
            if let Some(claim) = claim {
                splits += usize::from(claim.may_need_split(batch.backing) && !claim.flags.is_delegated);
                batch.bridge_up_to(&claim);
                batch.claims.push(claim);
            }
        }
        batch
    }

    fn take(&self, block: BlockId, mask: Mask, pages: &mut Pages, flags: &Flags) -> Claim {
        let holes = self.holes(block, mask, flags);
        pages.discarding |= mask;
        pages.barred |= holes;
        let (protected, shared) = (pages.unwritable().any(), pages.shared & mask);
        Claim { block, mask, resident: pages.resident, flags: *flags, protected, shared, holes }
    }

    /// Those of `mask` that the kernel would fill although they are unplugged. Call it under the block's lock.
    fn holes(&self, block: BlockId, mask: Mask, flags: &Flags) -> Mask {
        if flags.is_delegated && !Sabotage::OpenHole.is_on() { mask & self.unplugged(block) } else { Mask::NONE }
    }

    /// Call it under the block's lock.
    fn unplugged(&self, block: BlockId) -> Mask {
        let all = self.backing.clip(block);
        Mask::of(block, all) & !self.reclaim.map.plugged_in(self.reclaim.arena, block, all)
    }

    /// The pages that the guest has given back and must ask for (I2), and that are empty already.
    /// Call it under the block's lock.
    fn bridgeable(&self, block: BlockId, pages: &Pages) -> Mask {
        let vacant = pages.vacant();
        if vacant.any() { (pages.ballooned | self.unplugged(block)) & vacant } else { Mask::NONE }
    }

    /// Claims the whole blocks between the last claim and `next`, if that joins their runs.
    fn bridge_up_to(&mut self, next: &Claim) {
        let Some(last) = self.claims.last() else { return };
        let between = last.block.0 + 1..next.block.0;
        if !last.mask.has(BLOCK_PAGES as usize - 1) || !next.mask.has(0) || between.end - between.start > MAX_GAP_BLOCKS
        {
            return;
        }
        for block in between.map(BlockId) {
            let claim = self.reclaim.table.update(self.reclaim.arena, block, |pages, flags| {
                self.bridgeable(block, pages).is_full().then(|| self.take(block, Mask::ALL, pages, flags))
            });
            // A bridge that stops short is discarded all the same, which costs nothing.
            let Some(claim) = claim else { return };
            self.claims.push(claim);
        }
    }

    /// Gives the claimed pages to the host, and releases the claims whatever happens.
    pub(crate) fn discard(mut self) -> Result<(), Error> {
        let discarded = self.tear_down();
        let (mut result, mut escaped) = (Ok(()), Vec::new());
        for claim in &self.claims {
            let holes = if discarded.is_ok() { claim.holes } else { Mask::NONE };
            let barred = self.backing.bar_ahead(claim.block, holes);
            let (is_done, woken) = self.release(claim, discarded.is_ok(), barred);
            escaped.extend((!is_done).then_some(claim.block));
            result = result.and(woken);
        }
        escaped.into_iter().map(|block| self.repeat_trapped(block)).fold(discarded.and(result), Result::and)
    }

    /// For a block whose holes are not all barred: the host cannot do that, or the guest has touched or made one meanwhile (I5).
    fn repeat_trapped(&self, block: BlockId) -> Result<(), Error> {
        let Reclaim { delegation, arena, .. } = self.reclaim;
        delegation.recall(*arena, block)?;
        Self::claim(self.reclaim, &mut &[block][..], false).discard()
    }

    fn tear_down(&mut self) -> Result<(), Error> {
        let Reclaim { map, table, events, arena, .. } = self.reclaim;
        for claim in &mut self.claims {
            self.backing.note_holes(map, table, *arena, claim.block, claim.mask);
            claim.resident = self.backing.resident(claim.block, claim.resident, &claim.flags)?;
        }
        let (ranges, costs) = self.merge();
        let mut issued: u64 = costs.iter().map(|cost| cost.shootdowns).sum();
        for (span, refaults) in plan::spans(&costs) {
            let (first, last) = (self.claims[span.start].block, self.claims[span.end - 1].block);
            if self.reclaim.in_turn(|| self.drop_from_ept(first, last))? {
                issued -= costs[span].iter().map(|cost| cost.shootdowns).sum::<u64>() - 1;
                events.add(*arena, Event::SpanRefault, refaults);
            }
        }
        self.split()?;
        if !ranges.is_empty() {
            self.reclaim.in_turn(|| {
                meet_the_host();
                self.backing.discard(&ranges)
            })?;
        }
        // The host keeps the protection of a shared page that it discards, and that would be in a bar's way.
        let mut shared = self.claims.iter().flat_map(|claim| claim.shared.ranges(claim.block));
        shared.try_for_each(|run| self.backing.write_protect(run, false))?;
        events.add(*arena, Event::Issued, issued);
        let freed = self.claims.iter().map(|claim| (claim.resident & claim.mask).count()).sum();
        events.add(*arena, Event::PageFreed, freed);
        Ok(())
    }

    /// A discard alone would leave the rest of a huge page to a deferred split, and free nothing.
    /// Splitting after it is no quicker, because the kernel then frees the fragments one by one.
    fn split(&self) -> Result<(), Error> {
        self.claims.iter().filter(|claim| claim.may_need_split(self.backing)).try_for_each(|claim| {
            self.reclaim.events.add(self.reclaim.arena, Event::Split, 1);
            self.backing.split(claim.mask.ranges(claim.block).next().expect("a claim has pages").first())
        })
    }

    /// The claims as maximal ranges, and what each block would cost without a span.
    fn merge(&self) -> (Vec<PageRange>, Vec<Cost>) {
        let (mut ranges, mut costs) = (Vec::<PageRange>::new(), Vec::new());
        let mut previous = None;
        for claim in &self.claims {
            let known = ranges.len();
            for range in claim.mask.ranges(claim.block) {
                match ranges.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => ranges.push(range),
                }
            }
            let may_span = self.backing.can_write_protect() && !claim.protected && !claim.flags.is_lent;
            // A split drops the whole block from the EPT anyway, so its small discards are then free.
            let (shootdowns, refaults) = if claim.needs_split() {
                (1, 0)
            } else {
                ((ranges.len() - known) as u64, (claim.resident & !claim.mask).count())
            };
            costs.push(Cost {
                shootdowns,
                refaults: may_span.then_some(refaults),
                refaults_before: previous.and_then(|previous| self.live_between(previous, claim.block)),
            });
            previous = Some(claim.block);
        }
        (ranges, costs)
    }

    /// The EPT entries that a span would drop between two blocks, if it may cross there.
    fn live_between(&self, from: BlockId, to: BlockId) -> Option<u64> {
        if to.0 - from.0 > MAX_GAP_BLOCKS {
            return None;
        }
        let live = |block| match self.reclaim.table.read(block) {
            (pages, flags) if pages.unwritable().any() || flags.is_lent => None,
            (_, flags) if flags.huge => Some(1),
            (pages, flags) => self.backing.resident(block, pages.resident, &flags).ok().map(|it| it.count()),
        };
        (from.0 + 1..to.0).map(BlockId).map(live).sum()
    }

    /// Drops the blocks from `first` to `last` from the EPT with one shootdown, by clearing a write
    /// protection that they do not have. Declines if one of them has gained it meanwhile, or has it for a
    /// live copy (I11). Call it in turn.
    fn drop_from_ept(&self, first: BlockId, last: BlockId) -> Result<bool, Error> {
        let Reclaim { table, arena, .. } = self.reclaim;
        let span = PageRange::raw(first.range().start, self.backing.clip(last).end);
        let enter = |&block: &BlockId| {
            table.update(*arena, block, |pages, flags| {
                let enters = !pages.unwritable().any() && flags.copy == CopyState::Done && !flags.protection_locked;
                flags.protection_locked |= enters;
                enters
            })
        };
        let entered = span.blocks().take_while(enter).count();
        let whole = entered == span.blocks().count();
        let cleared = if whole { self.backing.write_protect(span, false) } else { Ok(()) };
        let result = span
            .blocks()
            .take(entered)
            .map(|block| self.backing.unlock_protection(table, *arena, block))
            .fold(cleared, Result::and);
        result.map(|()| whole)
    }

    /// After a failure the pages stay resident, and stop being pending: the guest may have been
    /// told that it can use them. Holes that are not `barred` after their discard need another, and it says
    /// whether there is none.
    fn release(&self, claim: &Claim, discarded: bool, barred: Mask) -> (bool, Result<(), Error>) {
        let reclaim = self.reclaim;
        let (mut freed, mut open) = (0, Mask::NONE);
        let parked = reclaim.table.update(reclaim.arena, claim.block, |pages, flags| {
            pages.discarding &= !claim.mask;
            pages.pending &= !claim.mask;
            pages.barred &= !claim.holes | barred;
            if discarded && flags.is_delegated {
                open = self.holes(claim.block, claim.mask, flags) & !barred;
                pages.pending |= open;
            } else if discarded {
                freed = pages.vacate(claim.mask);
                self.backing.note_discard(flags, claim.mask.is_full());
            }
            std::mem::take(&mut flags.parked)
        });
        reclaim.budget.refund(reclaim.arena, freed);
        (!open.any(), self.backing.wake_if(parked, claim.block))
    }
}
