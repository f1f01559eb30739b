//! Reading cold pages, for a fault or a save.

use std::ops::Range;

use super::Store;
use super::block::{ColdBlock, RecordRun};
use super::segments::Segment;
use crate::addr::BlockId;
use crate::host::{FilePart, IoBuffer, PAGE};
use crate::mask::Mask;
use crate::refcache::Ref;
use crate::{ArenaId, Stall};

/// The most pages that are read at once, which bounds the buffer of every reader but a wake's.
pub(crate) const STRIDE: usize = 64;

/// The records of some pages in one run. Their segment is not reused while this lives.
pub(super) struct Piece<'s> {
    pub(super) segment: Ref<'s, Segment>,
    pub(super) run: RecordRun,
    pub(super) pages: Mask,
}

impl Piece<'_> {
    /// Visits those `within` a stride, each with a copy of its record.
    pub(super) fn visit(
        &self,
        (store, block): (&Store, BlockId),
        within: Mask,
        scratch: &mut IoBuffer,
        mut visit: impl FnMut(usize, &mut [u8]) -> Result<(), Stall>,
    ) -> Result<(), Stall> {
        let records = Vec::from_iter(self.run.records(self.pages & within));
        let Some(((page, first), (_, last))) = records.first().zip(records.last()) else { return Ok(()) };
        let bytes = self.segment.read(&store.file, first.start..last.end, scratch);
        let bytes = bytes.map_err(|error| Stall::of_read(block.page(*page).gpa(), &error))?;
        records.iter().try_for_each(|(page, at)| visit(*page, &mut bytes[at.start - first.start..at.end - first.start]))
    }
}

/// Cold pages of one block, as they were when it was made.
pub(crate) struct ColdRead<'s> {
    store: &'s Store,
    pub(crate) block: BlockId,
    pub(super) pieces: Vec<Piece<'s>>,
}

impl Store {
    /// Call it under the block's lock.
    pub(crate) fn begin_read(
        &self,
        arena: ArenaId,
        block: BlockId,
        cold: Option<&ColdBlock>,
        wanted: Mask,
    ) -> ColdRead<'_> {
        let runs = cold.iter().flat_map(|cold| &cold.runs).filter(|held| (held.live & wanted).any());
        let pieces = runs.map(|held| Piece {
            segment: self.counted.try_get(arena, held.run.segment).expect("a live record keeps its segment"),
            run: held.run.clone(),
            pages: held.live & wanted,
        });
        ColdRead { store: self, block, pieces: pieces.collect() }
    }
}

impl ColdRead<'_> {
    /// The pages that are not all zeros.
    pub(crate) fn data(&self) -> Mask {
        self.pieces.iter().fold(Mask::NONE, |all, piece| all | piece.pages)
    }

    /// What it reads from the file, if that is one part and may be fetched ahead.
    pub(crate) fn file_part(&self) -> Option<FilePart> {
        let [piece] = &self.pieces[..] else { return None };
        let all = piece.run.records(piece.pages).map(|(_, at)| at).reduce(|first, last| first.start..last.end)?;
        self.store.file.part(piece.segment.slot()?, &all)
    }

    /// Puts its [`Self::data`] among `offsets` in their places in `into`,
    /// which starts with the first of those.
    pub(crate) fn read(&self, offsets: Range<usize>, into: &mut [u8], scratch: &mut IoBuffer) -> Result<(), Stall> {
        let first = offsets.start;
        self.visit(offsets, scratch, |offset, bytes| into[(offset - first) * PAGE..][..PAGE].copy_from_slice(bytes))
    }

    /// Gives `found` the offset and the bytes of each of those.
    pub(crate) fn visit(
        &self,
        offsets: Range<usize>,
        scratch: &mut IoBuffer,
        mut found: impl FnMut(usize, &[u8]),
    ) -> Result<(), Stall> {
        let mut room = [0; PAGE];
        self.pieces.iter().try_for_each(|piece| {
            piece.visit((self.store, self.block), Mask::span(offsets.clone()), scratch, |offset, record| {
                let page = self.block.page(offset);
                let bytes = self.store.codec.decode(page, piece.run.evicted_at, record, &mut room);
                bytes.map(|bytes| found(offset, bytes)).ok_or(Stall::Damaged(page.gpa()))
            })
        })
    }
}
