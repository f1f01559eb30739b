//! Keeping the file within twice its live bytes, by staging a segment's live records again.
//!
//! A record that is damaged or cannot be read stays where it is, so that repairing the file repairs the page.

use std::ops::ControlFlow;

use super::file::Slot;
use super::recall::{Piece, STRIDE};
use super::segments::{Packing, SEGMENT, Segments};
use crate::Error;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::refcache::Weak;
use crate::space::Core;
use crate::table::Mask;

/// A file of so many slots is left as it is.
const SLACK: u64 = 2;

#[derive(Default)]
pub(super) struct Compactor {
    /// Segments with much garbage, the emptiest last.
    wasteful: Vec<(Slot, Weak)>,
    /// Segments with a record that could not move. They are tried again once there is no other work.
    damaged: Vec<Weak>,
    scratch: Vec<u8>,
}

/// What a try at compaction has come to.
pub(super) enum Compaction {
    /// It is not needed, or not possible just now.
    Idle,
    Progressed,
    NeedsRoom,
}

impl Compactor {
    /// It begins at seven quarters, and so has time to act before the bound.
    pub(super) fn step(&mut self, core: &Core, segments: &mut Segments) -> Result<Compaction, Error> {
        let store = core.store();
        let is_tight = segments.end.0 <= SLACK || segments.end.0 * SEGMENT as u64 <= store.live().bytes() / 4 * 7;
        // A capture keeps the segments that it has yet to read, so moving their records frees nothing.
        if is_tight || core.copy.is_taken() {
            *self = Self::default();
            return Ok(Compaction::Idle);
        }
        let victim = self.choose(core, segments).and_then(|name| store.counted.try_get(core.drain_arena(), name));
        let Some(victim) = victim else {
            self.damaged.clear();
            return Ok(Compaction::Idle);
        };
        let view = store.reverse.synchronize();
        let entries = view.starting_at(victim.serial).take_while(|(serial, _)| **serial == victim.serial);
        let blocks = Vec::from_iter(entries.map(|(_, &block)| block));
        drop(view);
        for &block in &blocks {
            match self.evacuate(core, segments, block, victim.weak())? {
                ControlFlow::Continue(()) => {}
                ControlFlow::Break(outcome) => return Ok(outcome),
            }
        }
        Ok(if blocks.is_empty() { Compaction::Idle } else { Compaction::Progressed })
    }

    /// The last segment if there is a gap for it, and else the emptiest.
    fn choose(&mut self, core: &Core, segments: &Segments) -> Option<Weak> {
        let can_move = |name: &Weak| !self.damaged.contains(name);
        let last = segments.written.last_key_value().map(|(_, &name)| name).filter(can_move);
        if last.is_some() && (segments.written.len() as u64) < segments.end.0 {
            return last;
        }
        self.wasteful.retain(|(slot, name)| segments.written.get(slot) == Some(name) && can_move(name));
        if self.wasteful.is_empty() {
            let live = |name| core.store().counted.links(name) as usize;
            let all = segments.written.iter().map(|(&slot, &name)| (slot, name)).filter(|(_, name)| can_move(name));
            self.wasteful = all.filter(|&(_, name)| live(name) < SEGMENT / 8 * 5).collect();
            self.wasteful.sort_by_cached_key(|&(_, name)| std::cmp::Reverse(live(name)));
            self.wasteful.drain(..self.wasteful.len() / 4 * 3);
        }
        self.wasteful.last().map(|&(_, name)| name)
    }

    /// Moves the records that a block has in the segment `from`.
    fn evacuate(
        &mut self,
        core: &Core,
        segments: &mut Segments,
        block: BlockId,
        from: Weak,
    ) -> Result<ControlFlow<Compaction>, Error> {
        let (store, arena) = (core.store(), core.drain_arena());
        let recall = core
            .table
            .update_shelf(arena, block, |_, _, shelf| store.recall(arena, block, shelf.as_deref(), Mask::ALL));
        for piece in recall.pieces.iter().filter(|piece| piece.parcel.segment == from) {
            let copied = segments.with_room(core, |segments| self.copy(core, segments, block, piece));
            let Some((packing, moved)) = copied.map_err(Error::Thread)? else {
                return Ok(ControlFlow::Break(Compaction::NeedsRoom));
            };
            // Only a fault on one of the others has to stop the guest.
            if moved != piece.pages && !self.damaged.contains(&from) {
                self.damaged.push(from);
            }
            // Pages may have come back meanwhile. None has been evicted anew, as that needs the segments.
            core.table.update_shelf(arena, block, |_, _, shelf| {
                let Some(shelf) = shelf else { return };
                let live = shelf.shed(store, arena, moved, Some(from));
                packing.parcels().for_each(|parcel| shelf.add(store, arena, block, parcel, live));
            });
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Stages the records that are whole, as they are, and says whose those were.
    fn copy(&mut self, core: &Core, segments: &mut Segments, block: BlockId, piece: &Piece<'_>) -> (Packing, Mask) {
        let (store, era) = (core.store(), piece.parcel.era);
        let mut packing = Packing::default();
        let mut copied = Mask::NONE;
        for start in (0..BLOCK_PAGES as usize).step_by(STRIDE) {
            let stage = |offset, record: &mut [u8]| {
                if store.codec.is_whole(block.page(offset), era, record) {
                    segments.pack(core, &mut packing, (offset, era), record);
                    copied.insert(offset);
                }
                Ok(())
            };
            // What cannot be read is left out too.
            let _ = piece.visit((store, block), Mask::span(start..start + STRIDE), &mut self.scratch, stage);
        }
        (packing, copied)
    }
}
