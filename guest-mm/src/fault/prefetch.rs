//! Filling the pages of a working set.

use rustix::fs::{Advice, fadvise};

use super::{Faults, Pager};
use crate::addr::BlockId;
use crate::config::cores;
use crate::error::host_call;
use crate::helpers::{share_out, shares};
use crate::host::{BLOCK, PAGE};
use crate::map::Origin;
use crate::mask::Mask;
use crate::memory_file::{Image, Piece};
use crate::table::Pages;
use crate::{ArenaId, Error, PageRange, PageSet, WorkingSet};

impl Faults {
    /// Pages that are no longer the `image`'s are left alone, and so are lent blocks.
    pub(crate) fn prefetch(&self, image: &Image, set: &WorkingSet) -> Result<PageSet, Error> {
        let pieces = Vec::from_iter(set.pieces.iter().filter(|piece| !self.table.read(piece.block).1.is_lent));
        // Only advice: the reads then overlap the fills.
        let _ = fadvise(&set.file, 0, None, Advice::Sequential);
        let fill = |pieces| self.pager(ArenaId(0)).prefetch(image, set, pieces);
        let (parts, mut filled) = (shares(&pieces, cores()).collect(), PageSet::default());
        share_out("prefetch", parts, || (), fill)
            .into_iter()
            .try_for_each(|part| part.map(|part| filled.unite(&part)))?;
        Ok(filled)
    }
}

impl Pager<'_> {
    fn prefetch(&mut self, image: &Image, set: &WorkingSet, pieces: &[&Piece]) -> Result<PageSet, Error> {
        let (mut bytes, mut filled) = (vec![0; BLOCK], PageSet::default());
        for piece in pieces {
            if let Some(shared) = self.faults.backings.of_block(piece.block).shared_pages(piece.block) {
                filled.add(piece.block, self.map_block(piece.block, piece.pages & shared)?);
                continue;
            }
            let packed = if set.is_trusted {
                set.read(piece, &mut bytes).map_err(Error::WorkingSet)?
            } else {
                let read = image.read_packed(piece.block, piece.pages, &mut bytes);
                read.map_err(host_call("read the image of", piece.block.range()))?
            };
            filled.add(piece.block, self.prefetch_block(piece.block, piece.pages, packed)?);
        }
        Ok(filled)
    }

    /// Those of a block's `pages` that the map gives the memory file's content.
    fn of_image(&self, block: BlockId, pages: PageRange) -> Mask {
        let mut mask = Mask::NONE;
        let mut next = pages.start;
        while let Some(rest) = PageRange::between(next, pages.end) {
            let extent = self.extent(rest.first(), rest);
            if let Some((range, Origin::Image)) = extent {
                mask |= Mask::of(block, range);
            }
            next = extent.map_or(next + 1, |(range, _)| range.end);
        }
        mask
    }

    /// Those of a block's `wanted` pages that are absent, and may be filled from the memory file. Call it under the block's lock.
    fn fillable(&self, block: BlockId, wanted: Mask, pages: &Pages) -> Mask {
        let free = pages.vacant() & !pages.ballooned & !pages.protected;
        wanted & free & self.of_image(block, self.faults.backings.of_block(block).clip(block))
    }

    /// Maps a shared image's pages as a fault on the first `wanted` one would, which brings the rest. Returns those that have come.
    fn map_block(&mut self, block: BlockId, wanted: Mask) -> Result<Mask, Error> {
        let table = &self.faults.table;
        let absent = table.update(self.arena, block, |pages, _| self.fillable(block, wanted, pages));
        absent.ranges(block).take(1).try_for_each(|run| self.serve(run.first(), false))?;
        Ok(absent & table.read(block).0.resident)
    }

    /// `packed` holds the `wanted` pages side by side. Returns those that it has filled.
    fn prefetch_block(&self, block: BlockId, wanted: Mask, packed: &[u8]) -> Result<Mask, Error> {
        let Faults { table, backings, budget, .. } = self.faults;
        let backing = backings.of_block(block);
        let claimed = table.update(self.arena, block, |pages, flags| {
            let claimed = self.fillable(block, wanted, pages);
            // Under a limit, it would only push out what came before it.
            let fits = claimed.any() && !budget.is_pressed() && self.mark(pages, flags, claimed, false);
            if fits { claimed } else { Mask::NONE }
        });
        let result = claimed.runs().try_for_each(|run| {
            let from = &packed[(wanted & Mask::span(0..run.start)).count() as usize * PAGE..];
            backing.copy_in(block.pages(run), false, |offset| from[offset..].into())
        });
        self.publish(block, claimed, result.is_err(), |_| {}).and(result).map(|()| claimed)
    }
}
