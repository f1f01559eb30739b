//! The thread that makes room, and the pass that evicts everything.

use std::time::Duration;

use super::compact::{Compaction, Compactor};
use super::evict::evict;
use super::segments::{SEGMENT_PAGES, Segments};
use super::victims::Victims;
use super::{Stall, Store};
use crate::addr::BLOCK_PAGES;
use crate::host::PAGE;
use crate::space::Core;
use crate::table::Mask;
use crate::{ByteSize, Error, Gfn, shootdown};

/// The pause before what has failed is tried again.
const RETRY: Duration = Duration::from_millis(200);
/// How often a store that holds something is looked over for garbage.
const REVIEW: Duration = Duration::from_millis(500);
/// The pause while all that could go is being filled, or is in a stock.
const GLANCE: Duration = Duration::from_millis(1);

/// How many segments wait in memory for a touch before the oldest is written.
fn staging_share(limit: Option<ByteSize>) -> usize {
    (limit.map_or(0, ByteSize::pages) / 16 / SEGMENT_PAGES).clamp(2, 32) as usize
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Done {
    Nothing,
    Work,
    Write,
}

struct Evictor<'c> {
    core: &'c Core,
    victims: Victims,
    compactor: Compactor,
}

pub(super) fn run(core: &Core) {
    let (budget, mut nap) = (&core.budget, None);
    let mut evictor = Evictor { core, victims: Victims::default(), compactor: Compactor::default() };
    while budget.rest(nap) {
        let Some(store) = core.cold.get() else { continue };
        let (done, is_empty) = {
            let mut segments = store.segments.lock();
            (evictor.step(&mut segments), segments.is_empty())
        };
        budget.listen();
        let is_pressed = budget.is_pressed();
        // Only a write, or no more need for one, ends a stall that a write began.
        let unwritten = match done {
            Err(Error::ColdStore(stall)) => Some(stall),
            Ok(Done::Write) => None,
            _ => budget.stall().filter(|stall| stall.is_of_a_write()),
        };
        let stall = retry_reads(core, store).err().or(unwritten.filter(|_| is_pressed));
        if budget.set_stall(stall) {
            (store.on_stall)(stall);
        }
        budget.take_starved().into_iter().for_each(|page| wake(core, page));
        nap = match done {
            Ok(Done::Work | Done::Write) => Some(Duration::ZERO),
            Ok(Done::Nothing) if stall.is_some() => Some(RETRY),
            Ok(Done::Nothing) if is_pressed => Some(GLANCE),
            Ok(Done::Nothing) => (!is_empty).then_some(REVIEW),
            Err(Error::ColdStore(_)) => Some(RETRY),
            Err(error) => {
                (core.on_failure)(error);
                Some(RETRY)
            }
        };
    }
}

fn wake(core: &Core, page: Gfn) {
    core.host.wake(page.range()).unwrap_or_else(&core.on_failure);
}

/// Wakes the faults whose pages can be read by now. It reads them itself, since a paused guest does not.
fn retry_reads(core: &Core, store: &Store) -> Result<(), Stall> {
    let arena = core.drain_arena();
    while let Some(page) = core.budget.first_unserved() {
        let (block, offsets) = (page.block(), page.offset()..page.offset() + 1);
        let recall =
            core.table.inspect(block, |_, _, shelf| store.recall(arena, block, shelf, Mask::span(offsets.clone())));
        recall.read(offsets, &mut [0; PAGE], &mut Vec::new())?;
        core.budget.forget_unserved(page);
        wake(core, page);
    }
    Ok(())
}

impl Evictor<'_> {
    fn step(&mut self, segments: &mut Segments) -> Result<Done, Error> {
        let (core, limit) = (self.core, self.core.budget.limit());
        segments.release_unused(core);
        let pressing = limit.filter(|_| core.budget.is_pressed());
        // What the guest has given back costs nothing to lose, and needs no store.
        if pressing.is_some() && core.table.pending.sum() > 0 {
            shootdown::drain_all(core)?;
            if !core.budget.is_pressed() {
                core.budget.lower_ceiling(0);
                return Ok(Done::Work);
            }
        }
        if segments.staged() > staging_share(limit) {
            return self.write(segments);
        }
        let compacted = match self.compactor.step(core, segments)? {
            Compaction::Idle => Done::Nothing,
            Compaction::Progressed => Done::Work,
            Compaction::NeedsRoom => return self.write(segments),
        };
        let Some(limit) = pressing else {
            core.budget.lower_ceiling(0);
            return Ok(compacted);
        };
        self.victims.mend_one(core);
        let (before, mut evicted) = (segments.staged(), 0);
        while evicted < BLOCK_PAGES / 2 {
            let Some(victim) = self.victims.peek(core, limit.pages()) else { break };
            match evict(core, segments, victim.block, |flags, shelf| self.victims.take(flags, shelf))? {
                Some(0) => return Ok(Done::Work),
                Some(pages) => evicted += pages,
                None => return self.write(segments),
            }
        }
        core.budget.lower_ceiling(evicted.saturating_sub((segments.staged() - before) as u64 * SEGMENT_PAGES));
        Ok(if evicted > 0 { Done::Work } else { compacted })
    }

    fn write(&self, segments: &mut Segments) -> Result<Done, Error> {
        segments.write_oldest(self.core)?;
        self.core.budget.lower_ceiling(SEGMENT_PAGES);
        Ok(Done::Write)
    }
}

/// It takes the segments anew for each block, so that the evictor can serve a limit meanwhile.
pub(super) fn evict_all(core: &Core, store: &Store, mut progress: impl FnMut(ByteSize)) -> Result<ByteSize, Error> {
    shootdown::drain_all(core)?;
    let mut evicted = 0;
    for (block, _) in core.table.existing(core.layout.extent()) {
        if !core.table.read(block).0.resident.any() {
            continue;
        }
        // A touch returns before its fill is published.
        core.table.update_when(core.drain_arena(), block, |pages, _| !pages.filling.any(), |_, _| ());
        let mut segments = store.segments.lock();
        evicted += loop {
            match evict(core, &mut segments, block, |_, _| Mask::ALL)? {
                Some(pages) => break pages,
                None => segments.write_oldest(core)?,
            }
        };
        while segments.staged() > 1 {
            segments.write_oldest(core)?;
        }
        progress(ByteSize::from_pages(evicted));
    }
    let mut segments = store.segments.lock();
    segments.release_unused(core);
    (0..segments.staged()).try_for_each(|_| segments.write_oldest(core))?;
    Ok(ByteSize::from_pages(evicted))
}
