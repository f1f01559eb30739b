//! Keeping the file within twice its live bytes, by staging a segment's live records again.
//!
//! A record that is damaged or cannot be read stays where it is, so that repairing the file repairs the page.

use std::ops::ControlFlow;

use super::file::Slot;
use super::read::{Piece, STRIDE};
use super::segments::Segments;
use super::{NewRuns, Packer, Store, Table};
use crate::Error;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::IoBuffer;
use crate::mask::Mask;
use crate::refcache::Weak;

/// A file of so many slots is left as it is.
const SLACK: u64 = 2;

#[derive(Default)]
pub(crate) struct Compactor {
    /// Segments with much garbage, the emptiest last.
    wasteful: Vec<(Slot, Weak)>,
    /// Segments with a record that could not move. They are tried again once there is no other work.
    damaged: Vec<Weak>,
    scratch: IoBuffer,
}

/// What a try at compaction has come to.
pub(crate) enum Compaction {
    /// It is not needed, or not possible just now.
    Idle,
    Progressed,
    NeedsRoom,
}

impl Compactor {
    /// It begins at seven quarters, and so has time to act before the bound.
    pub(crate) fn step(&mut self, store: &Store, table: &Table, segments: &mut Segments) -> Result<Compaction, Error> {
        let is_tight = segments.end.0 <= SLACK || segments.footprint() <= store.live().bytes() / 4 * 7;
        if is_tight {
            *self = Self::default();
            return Ok(Compaction::Idle);
        }
        let victim = self.choose(store, segments).and_then(|name| store.counted.try_get(store.arena, name));
        let Some(victim) = victim else {
            self.damaged.clear();
            return Ok(Compaction::Idle);
        };
        let view = store.reverse.synchronize();
        let entries = view.starting_at(victim.serial).take_while(|(serial, _)| **serial == victim.serial);
        let blocks = Vec::from_iter(entries.map(|(_, &block)| block));
        drop(view);
        for &block in &blocks {
            match self.evacuate(store, table, segments, block, victim.weak())? {
                ControlFlow::Continue(()) => {}
                ControlFlow::Break(outcome) => return Ok(outcome),
            }
        }
        Ok(if blocks.is_empty() { Compaction::Idle } else { Compaction::Progressed })
    }

    /// The last segment if there is a gap for it, and else the emptiest.
    fn choose(&mut self, store: &Store, segments: &Segments) -> Option<Weak> {
        let can_move = |name: &Weak| !self.damaged.contains(name);
        let last = segments.written.last_key_value().map(|(_, &name)| name).filter(can_move);
        if last.is_some() && (segments.written.len() as u64) < segments.end.0 {
            return last;
        }
        self.wasteful.retain(|(slot, name)| segments.written.get(slot) == Some(name) && can_move(name));
        if self.wasteful.is_empty() {
            let live = |name| store.counted.links(name) as u64;
            let all = segments.written.iter().map(|(&slot, &name)| (slot, name)).filter(|(_, name)| can_move(name));
            self.wasteful = all.filter(|&(slot, name)| live(name) < segments.capacity(slot) / 8 * 5).collect();
            self.wasteful.sort_by_cached_key(|&(_, name)| std::cmp::Reverse(live(name)));
            self.wasteful.drain(..self.wasteful.len() / 4 * 3);
        }
        self.wasteful.last().map(|&(_, name)| name)
    }

    /// Moves the records that a block has in the segment `from`.
    fn evacuate(
        &mut self,
        store: &Store,
        table: &Table,
        segments: &mut Segments,
        block: BlockId,
        from: Weak,
    ) -> Result<ControlFlow<Compaction>, Error> {
        let arena = store.arena;
        let read = table
            .update_attached(arena, block, |_, _, cold| store.begin_read(arena, block, cold.as_deref(), Mask::ALL));
        let pieces = read.pieces.iter().filter(|piece| piece.run.segment == from);
        let mut left = Vec::from_iter(pieces.map(|piece| (piece, piece.pages)));
        while let Some((piece, pages)) = left.pop() {
            let copied = segments.with_packers(store, 1, |packers| {
                let part = pages.lowest(packers[0].grain);
                (part, self.copy(store, &mut packers[0], (block, part), piece))
            });
            let Some((part, (new_runs, moved))) = copied.map_err(Error::Thread)? else {
                return Ok(ControlFlow::Break(Compaction::NeedsRoom));
            };
            left.extend((part != pages).then_some((piece, pages & !part)));
            // Only a fault on one of the others has to stop the guest.
            if moved != part && !self.damaged.contains(&from) {
                self.damaged.push(from);
            }
            // Pages may have come back meanwhile. None has been evicted anew, as that needs the segments.
            table.update_attached(arena, block, |_, _, cold| {
                let Some(cold) = cold else { return };
                let live = cold.drop_records(store, arena, moved, Some(from));
                new_runs.runs().for_each(|run| cold.add(store, arena, block, run, live));
            });
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Stages the records that are whole, as they are, and says whose those were.
    fn copy(
        &mut self,
        store: &Store,
        packer: &mut Packer<'_>,
        (block, part): (BlockId, Mask),
        piece: &Piece<'_>,
    ) -> (NewRuns, Mask) {
        let evicted_at = piece.run.evicted_at;
        let mut new_runs = NewRuns::new(block, evicted_at);
        let mut copied = Mask::NONE;
        for start in (0..BLOCK_PAGES as usize).step_by(STRIDE) {
            let stage = |offset, record: &mut [u8]| {
                if store.codec.is_whole(block.page(offset), evicted_at, record) {
                    packer.stage_record(&mut new_runs, offset, record);
                    copied.insert(offset);
                }
                Ok(())
            };
            // What cannot be read is left out too.
            let _ = piece.visit((store, block), part & Mask::span(start..start + STRIDE), &mut self.scratch, stage);
        }
        (new_runs, copied)
    }
}
