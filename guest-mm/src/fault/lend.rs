//! Blocks of managed memory that are a private mapping of the memory file.
//!
//! A restore *lends* a block to the host's cache where that holds a good part of its working set, which saves copying it. The block
//! counts as delegated. But no userfaultfd can trap or write-protect a file's mapping, so only a guest at rest can have it
//! recalled. That sets the mapping aside and claims the block. The written pages then come back while the guest runs.
//!
//! Threads: whoever holds a [`Recall`] copies. It waits for nothing but the host.
//! Lock order: the list of lent runs, and then the two-level lock.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::fstatfs;

use super::Faults;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::{Backing, CacheSurvey, SetAside};
use crate::error::OnFailure;
use crate::map::Entry;
use crate::mask::Mask;
use crate::memory_file::{Image, Piece};
use crate::reclaim::Reclaim;
use crate::table::Pages;
use crate::{ArenaId, Error, Extent, PageRange, PageSet, WorkingSet};

/// A restore and a recall have none of their own.
const ARENA: ArenaId = ArenaId(0);
/// Each may add two host mappings, and two more during its recall.
const MAX_BLOCKS: usize = 8192;
/// Fewer of a block's pages are copied sooner than mapped.
const LEAST_PAGES: u64 = 16;

/// Not modelled, since no model has a memory file.
#[derive(Default)]
pub(crate) struct Loans {
    /// A recall holds it to its end.
    runs: Mutex<Vec<PageRange>>,
    /// Those that are lent or on their way back. Relaxed: whoever relies on there being none has held `runs` since.
    blocks: AtomicUsize,
}

impl Loans {
    pub(crate) fn any(&self) -> bool {
        self.blocks.load(Relaxed) > 0
    }

    /// Waits for a recall that is under way, and says whether another is needed.
    pub(crate) fn await_recall(&self) -> bool {
        !self.lock().is_empty()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<PageRange>> {
        self.runs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For what needs every fault trapped.
    pub(crate) fn require_none(&self) -> Result<(), Error> {
        refuse_if(self.any())
    }

    /// The same, for what can wait for a recall, and can bear one that begins later.
    pub(crate) fn await_none(&self) -> Result<(), Error> {
        refuse_if(self.await_recall())
    }
}

fn refuse_if(are_lent: bool) -> Result<(), Error> {
    if are_lent { Err(Error::Unsupported("blocks are lent to the host's cache: recall them first")) } else { Ok(()) }
}

impl Faults {
    /// Lends the blocks that suit it, and maps their pages of the `set`, which it returns.
    pub(crate) fn lend(&self, image: &Image, set: &WorkingSet) -> Result<PageSet, Error> {
        let (mut runs, mut pages) = (self.loans.lock(), PageSet::default());
        // A tmpfs fills a hole that is touched, and may have no room for that.
        let maps_holes = fstatfs(&**image.file()).is_ok_and(|about| about.f_type != libc::TMPFS_MAGIC);
        for backing in self.backings.iter() {
            let Some(view) = backing.lendable_view(image) else { continue };
            let mut survey = CacheSurvey::default();
            let suits = |&&Piece { block, pages, .. }: &&Piece| {
                let is_safe = maps_holes || image.data_of(block).is_full();
                is_safe
                    && pages.count() >= LEAST_PAGES
                    && survey.is_cached(backing, view.all(), block, pages)
                    && self.claim_loan(block)
            };
            let inside = set.pieces.iter().filter(|piece| backing.range().covers(piece.block.range()));
            let inside = inside.take(MAX_BLOCKS - self.loans.blocks.load(Relaxed));
            let lent = Vec::from_iter(inside.filter(suits).map(|it| (it.block, it.pages)));
            self.loans.blocks.fetch_add(lent.len(), Relaxed);
            for run in lent.chunk_by(|one, next| one.0.0 + 1 == next.0.0) {
                let run = PageRange::raw(run[0].0.range().start, run[run.len() - 1].0.range().end);
                backing.lend(image, run)?;
                runs.push(run);
            }
            self.backings.touch(&lent, Some);
            lent.into_iter().for_each(|(block, mask)| pages.add(block, mask));
        }
        Ok(pages)
    }

    /// Marks a block as lent, if all of it is untouched RAM of the memory file's.
    fn claim_loan(&self, block: BlockId) -> bool {
        let of_the_file = Entry { extent: Extent::Ram, source: self.map.image };
        self.table.update(ARENA, block, |pages, flags| {
            let extent = self.map.query(ARENA, block.range().first(), block.range());
            let fits = *pages == Pages::default()
                && extent.is_some_and(|(range, entry)| range.covers(block.range()) && entry == of_the_file)
                && self.budget.try_charge(ARENA, Mask::ALL.count());
            if fits {
                (pages.resident, flags.is_delegated, flags.is_lent) = (Mask::ALL, true, true);
            }
            fits
        })
    }

    /// The pages of lent blocks that the host has not mapped.
    pub(crate) fn untouched_loans(&self) -> Result<u64, Error> {
        let absent = |(block, _)| {
            let (pages, flags) = self.table.read(block);
            let backed = || self.backings.of_block(block).resident(block, pages.resident, &flags);
            Ok(if flags.is_lent { (!backed()?).count() } else { 0 })
        };
        if self.loans.any() { self.table.existing(self.map.layout.extent()).map(absent).sum() } else { Ok(0) }
    }

    /// Counts all memory as lent, which is a mapping of the memory file that no pager has seen. Returns its regions.
    fn take_over(&self) -> Vec<PageRange> {
        self.backings.switch_to_pagers();
        let mut blocks = Vec::from_iter(self.map.entries().into_iter().flat_map(|(range, _)| range.blocks()));
        blocks.dedup();
        self.loans.blocks.fetch_add(blocks.len(), Relaxed);
        self.budget.force_charge(blocks.len() as u64 * BLOCK_PAGES);
        for block in blocks {
            self.table.update(ARENA, block, |pages, flags| (pages.resident, flags.is_lent) = (Mask::ALL, true));
        }
        self.backings.iter().map(Backing::range).collect()
    }

    /// The guest is at rest. It first waits for the end of an earlier recall. With `takes_over`, no discard may be pending.
    pub(crate) fn recall_loans<'s>(
        &'s self,
        reclaim: &Reclaim,
        takes_over: bool,
        on_failure: &'s OnFailure,
    ) -> Recall<'s> {
        let mut recall =
            Recall { faults: self, runs: self.loans.lock(), aside: Vec::new(), blocks: BTreeMap::new(), on_failure };
        let takes_over = takes_over && self.backings.awaits_pagers();
        if takes_over || !recall.runs.is_empty() {
            let _at_rest = (self.map.two_level.global_write(), reclaim.hold_drains());
            if takes_over {
                *recall.runs = self.take_over();
            }
            let stripes = |run: PageRange| self.backings.of(run.first()).stripes(run);
            for run in std::mem::take(&mut *recall.runs).into_iter().flat_map(stripes) {
                recall.set_aside(run).unwrap_or_else(&**on_failure);
            }
        }
        recall
    }
}

/// The pages that the guest has written in lent blocks, on their way back. Dropping it moves them, and until then a touch of
/// such a block waits.
#[must_use = "the guest can go on before this is dropped"]
pub struct Recall<'s> {
    faults: &'s Faults,
    runs: MutexGuard<'s, Vec<PageRange>>,
    aside: Vec<SetAside>,
    /// Those that are claimed, each with its place in `aside` and its plugged pages.
    blocks: BTreeMap<BlockId, (usize, Mask)>,
    on_failure: &'s OnFailure,
}

impl Recall<'_> {
    /// After an error the guest's own bytes may be gone.
    fn set_aside(&mut self, run: PageRange) -> Result<(), Error> {
        let Faults { map, table, backings, .. } = self.faults;
        let lent = table.existing(run).map(|(block, _)| block).filter(|&block| table.read(block).1.is_lent);
        let lent = Vec::from_iter(lent);
        for &block in &lent {
            table.update(ARENA, block, |pages, flags| {
                (pages.filling, flags.is_delegated, flags.is_lent) = (Mask::ALL, false, false);
            });
        }
        // What the guest has given back and taken again has read as the file since, and must go on doing so (I1).
        let of_the_file =
            |entry: Entry| if entry.extent == Extent::Ram { Entry { source: map.image, ..entry } } else { entry };
        map.lock(ARENA, run).rewrite(run, of_the_file);
        let backing = backings.of(run.first());
        let (first, moved) = (self.aside.len(), backing.set_aside(run)?);
        for block in lent {
            let place = first + moved.partition_point(|it| it.range.end <= block.range().start);
            self.blocks.insert(block, (place, map.plugged_in(ARENA, block, backing.clip(block))));
        }
        self.aside.extend(moved);
        Ok(())
    }

    /// Those that the guest waits for, or else the lowest few. A look at all of them is so paid for by many.
    fn next_blocks(&self) -> Vec<BlockId> {
        let (all, is_awaited) =
            (|| self.blocks.keys().copied(), |&block: &BlockId| self.faults.table.read(block).1.parked);
        all().filter(is_awaited).chain(all().take(1 + self.blocks.len() / 256)).collect()
    }
}

impl Drop for Recall<'_> {
    fn drop(&mut self) {
        let pager = self.faults.pager(ARENA);
        while !self.blocks.is_empty() {
            for block in self.next_blocks() {
                let Some((place, plugged)) = self.blocks.remove(&block) else { continue };
                let written = self.faults.backings.of_block(block).bring_back(&self.aside[place], block, plugged);
                let release =
                    |written: Mask| pager.release(block, Mask::ALL, !written, |it| it.has_host_table = written.any());
                let count = |()| _ = self.faults.loans.blocks.fetch_sub(1, Relaxed);
                written.and_then(release).map_or_else(&**self.on_failure, count);
            }
        }
    }
}
