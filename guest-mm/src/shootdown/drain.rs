//! A drain: claim, bridge, drop spans, split, discard, release.

use std::time::Instant;

use super::log::Entry;
use super::plan::{self, Cost, REFAULTS_PER_SHOOTDOWN};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::host::{Advice, Protection};
use crate::sabotage::Sabotage;
use crate::snapshot::Debt;
use crate::space::Core;
use crate::stats::Event;
use crate::table::{Flags, Mask, Pages};
use crate::{ArenaId, Error, PageRange};

/// Blocks claimed at a time, which bounds how long a take-back or a fault can wait.
const BATCH_BLOCKS: usize = 256;
/// The same for huge pages to split, which take far longer.
const BATCH_SPLITS: usize = 16;
/// The widest gap that is bridged or spanned.
const MAX_GAP_BLOCKS: u64 = REFAULTS_PER_SHOOTDOWN;

/// Does every discard that was pending at the call.
pub(crate) fn drain_all(core: &Core) -> Result<(), Error> {
    drain_logs(core, |_| false)
}

/// Empties the logs, except for each one's newest entry if that `can_wait`.
pub(super) fn drain_logs(core: &Core, can_wait: impl Fn(&Entry) -> bool) -> Result<(), Error> {
    drain(core, true, || core.shootdowns.log.take(can_wait).into_iter().map(|entry| entry.block).collect())
}

/// Does the pending discards of these blocks, and leaves their log entries to find nothing.
pub(crate) fn drain_blocks(core: &Core, blocks: Vec<BlockId>) -> Result<(), Error> {
    drain(core, false, || blocks)
}

fn drain(core: &Core, from_logs: bool, blocks: impl FnOnce() -> Vec<BlockId>) -> Result<(), Error> {
    let draining = core.shootdowns.draining.lock();
    let (start, mut blocks) = (Instant::now(), blocks());
    blocks.sort_unstable();
    blocks.dedup();
    core.await_copy(&blocks);
    let stripe = |block: &BlockId| core.host.stripe(block.range().first());
    let mut result = Ok(());
    for mut rest in blocks.chunk_by(|a, b| stripe(a) == stripe(b)) {
        while !rest.is_empty() {
            // Goes on after a failure: no entry may be dropped with its discard still to come.
            result = result.and(Batch::claim(core, &mut rest, from_logs).discard());
        }
    }
    core.events.add(core.drain_arena(), Event::DrainNanosecond, start.elapsed().as_nanos() as u64);
    drop(draining);
    result?;
    seal_empty_slots(core, &blocks)?;
    // The pool may have pages again.
    core.drought.as_ref().filter(|drought| drought.is_on()).map_or(Ok(()), |drought| drought.review(core))
}

/// Kernel paging cannot refuse a fault, so it makes whole slots inaccessible once they are empty.
fn seal_empty_slots(core: &Core, blocks: &[BlockId]) -> Result<(), Error> {
    if !core.seals_slots() {
        return Ok(());
    }
    let mut slots: Vec<_> = blocks.iter().filter_map(|&block| core.layout.slots(core.host.clip(block))).collect();
    slots.dedup();
    let _mode = core.modes.local_read(core.drain_arena());
    slots.into_iter().try_for_each(|slot| {
        let guard = core.lock(core.drain_arena(), slot);
        if guard.entries(slot).is_empty() { core.host.protect(slot, Protection::None) } else { Ok(()) }
    })
}

impl Core {
    /// Lets others change a block's write protection again, and its writers go on.
    pub(crate) fn leave_span(&self, arena: ArenaId, block: BlockId) -> Result<(), Error> {
        let parked = self.table.update(arena, block, |_, flags| {
            flags.in_span = false;
            std::mem::take(&mut flags.parked)
        });
        if parked { self.host.wake(self.host.clip(block)) } else { Ok(()) }
    }
}

/// The pages of one block that a drain has claimed.
struct Claim {
    block: BlockId,
    /// The pending pages and the bridges around them.
    mask: Mask,
    /// The block's state when it was claimed.
    resident: Mask,
    huge: bool,
    protected: bool,
}

impl Claim {
    fn needs_split(&self) -> bool {
        self.huge && !self.mask.is_full()
    }

    /// khugepaged may have made a huge page of any block that is full, and tells nobody.
    fn may_need_split(&self) -> bool {
        (self.huge || self.resident.is_full()) && !self.mask.is_full()
    }
}

/// Claims in one stripe, ascending. No fill, take-back or other discard touches their pages.
#[must_use = "the pages stay claimed until they are discarded"]
pub(crate) struct Batch<'c> {
    core: &'c Core,
    claims: Vec<Claim>,
}

impl<'c> Batch<'c> {
    /// Takes as many of `blocks` as make a batch.
    pub(crate) fn claim(core: &'c Core, blocks: &mut &[BlockId], from_logs: bool) -> Self {
        let (mut batch, mut splits) = (Self { core, claims: Vec::new() }, 0);
        for _ in 0..BATCH_BLOCKS {
            let Some(&block) = (splits < BATCH_SPLITS).then(|| blocks.split_off_first()).flatten() else { break };
            // I3: a fill that began before the give-back lands before the discard starts.
            let filled = |pages: &Pages, _: &Flags| !(pages.pending & pages.filling).any() || Sabotage::I3.is_on();
            let claim = core.table.update_when(core.drain_arena(), block, filled, |pages, flags| {
                if from_logs {
                    flags.ticket.redeem();
                }
                pages.pending.any().then(|| {
                    let runs = (pages.pending | batch.bridgeable(block, pages)).runs().map(Mask::span);
                    let mask = runs.filter(|&run| (run & pages.pending).any()).fold(Mask::NONE, |a, b| a | b);
                    Self::take(block, mask, pages, flags)
                })
            });
            if let Some(claim) = claim {
                splits += usize::from(claim.may_need_split());
                batch.bridge_up_to(&claim);
                batch.claims.push(claim);
            }
        }
        batch
    }

    fn take(block: BlockId, mask: Mask, pages: &mut Pages, flags: &Flags) -> Claim {
        pages.discarding |= mask;
        Claim { block, mask, resident: pages.resident, huge: flags.huge, protected: pages.protected.any() }
    }

    /// The pages that the guest has given back and must ask for (I2), and that are empty already.
    /// Call it under the block's lock.
    fn bridgeable(&self, block: BlockId, pages: &Pages) -> Mask {
        let (core, range) = (self.core, self.core.host.clip(block));
        let unplugged = range.gaps(core.index.intervals(core.drain_arena(), range).map(|(plugged, _)| plugged));
        unplugged.fold(pages.ballooned, |given_back, gap| given_back | Mask::of(block, gap)) & pages.vacant()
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
            let claim = self.core.table.update(self.core.drain_arena(), block, |pages, flags| {
                self.bridgeable(block, pages).is_full().then(|| Self::take(block, Mask::ALL, pages, flags))
            });
            // A bridge that stops short is discarded all the same, which costs nothing.
            let Some(claim) = claim else { return };
            self.claims.push(claim);
        }
    }

    /// Gives the claimed pages to the host, and releases the claims whatever happens.
    pub(crate) fn discard(mut self) -> Result<(), Error> {
        let discarded = self.tear_down();
        let mut woken = Ok(());
        for claim in &self.claims {
            woken = woken.and(self.release(claim, discarded.is_ok()));
        }
        discarded.and(woken)
    }

    fn tear_down(&mut self) -> Result<(), Error> {
        let (core, arena) = (self.core, self.core.drain_arena());
        if !core.managed() {
            for claim in &mut self.claims {
                core.review_holes(arena, claim.block, claim.mask);
                claim.resident = core.host.in_core(claim.block)?;
            }
        }
        let (ranges, costs) = self.merge();
        let mut issued: u64 = costs.iter().map(|cost| cost.shootdowns).sum();
        for (span, refaults) in plan::spans(&costs) {
            if self.drop_from_ept(self.claims[span.start].block, self.claims[span.end - 1].block)? {
                issued -= costs[span].iter().map(|cost| cost.shootdowns).sum::<u64>() - 1;
                core.events.add(arena, Event::SpanRefault, refaults);
            }
        }
        self.split()?;
        core.host.discard(&ranges)?;
        core.events.add(arena, Event::Issued, issued);
        let freed = self.claims.iter().map(|claim| (claim.resident & claim.mask).count()).sum();
        core.events.add(arena, Event::PageFreed, freed);
        Ok(())
    }

    /// A discard alone would leave the rest of a huge page to a deferred split, and free nothing.
    /// Splitting after it is no quicker, because the kernel then frees the scraps one by one.
    fn split(&self) -> Result<(), Error> {
        let host = &self.core.host;
        self.claims.iter().filter(|claim| host.transparent && claim.may_need_split()).try_for_each(|claim| {
            let page = claim.mask.ranges(claim.block).next().expect("a claim has pages").first().range();
            self.core.events.add(self.core.drain_arena(), Event::Split, 1);
            host.span(page).advise(Advice::Cold).map_err(host_call("split the huge page at", page))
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
            let may_span = self.core.host.features.write_protect && !claim.protected;
            // A split drops the whole block from the EPT anyway, so its scraps are then free.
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
        let live = |block| match self.core.table.read(block) {
            (pages, _) if pages.protected.any() => None,
            (_, flags) if flags.huge => Some(1),
            (pages, _) if self.core.managed() => Some(pages.resident.count()),
            _ => Some(self.core.host.in_core(block).ok()?.count()),
        };
        (from.0 + 1..to.0).map(BlockId).map(live).sum()
    }

    /// Drops the blocks from `first` to `last` from the EPT with one shootdown, by clearing a write
    /// protection that they do not have. Declines if one of them has gained it meanwhile, or has it for a
    /// live copy (I11).
    fn drop_from_ept(&self, first: BlockId, last: BlockId) -> Result<bool, Error> {
        let (core, arena) = (self.core, self.core.drain_arena());
        let span = PageRange::raw(first.range().start, core.host.clip(last).end);
        let enter = |&block: &BlockId| {
            core.table.update(arena, block, |pages, flags| {
                let enters = !pages.protected.any() && flags.debt == Debt::None && !flags.in_span;
                flags.in_span |= enters;
                enters
            })
        };
        let entered = span.blocks().take_while(enter).count();
        let whole = entered == span.blocks().count();
        let cleared = if whole { core.host.write_protect(span, false) } else { Ok(()) };
        let result = span.blocks().take(entered).map(|block| core.leave_span(arena, block)).fold(cleared, Result::and);
        result.map(|()| whole)
    }

    /// After a failure the pages stay resident, and stop being pending: the guest may have been
    /// told that it can use them.
    fn release(&self, claim: &Claim, discarded: bool) -> Result<(), Error> {
        let core = self.core;
        let mut freed = 0;
        let parked = core.table.update(core.drain_arena(), claim.block, |pages, flags| {
            pages.discarding &= !claim.mask;
            pages.pending &= !claim.mask;
            if discarded {
                freed = (pages.resident & claim.mask).count();
                pages.resident &= !claim.mask;
                flags.note_discard(claim.mask.is_full(), core.host.features);
            }
            std::mem::take(&mut flags.parked)
        });
        core.budget.refund(core.drain_arena(), freed);
        if parked { core.host.wake(core.host.clip(claim.block)) } else { Ok(()) }
    }
}
