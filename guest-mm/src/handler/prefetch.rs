//! Bringing in a working set, a block at a time.

use std::io;

use rustix::fs::{Advice, fadvise};

use super::file::Loaded;
use super::fill::{Filler, Halt};
use super::regions::Placement;
use crate::WorkingSet;
use crate::host::{BLOCK, PAGE};
use crate::mask::Mask;

pub(super) struct Prefetch {
    set: WorkingSet,
    next: usize,
    bytes: Vec<u8>,
    /// Whether `bytes` has the next piece already, from a step that met a discard.
    is_read: bool,
    pub(super) on_end: Box<dyn FnOnce(io::Result<()>) + Send>,
}

impl Prefetch {
    pub(super) fn new(set: WorkingSet, on_end: Box<dyn FnOnce(io::Result<()>) + Send>) -> Self {
        // Only advice: the reads then overlap the fills.
        let _ = fadvise(&set.file, 0, None, Advice::Sequential);
        Self { set, next: 0, bytes: vec![0; BLOCK], is_read: false, on_end }
    }

    /// Fills what is still untouched of the next piece. Returns the outcome once there is no more to do.
    pub(super) fn step(&mut self, filler: &mut Filler, regions: &[Placement]) -> Result<Option<io::Result<()>>, Halt> {
        let Some(piece) = self.set.pieces.get(self.next) else { return Ok(Some(Ok(()))) };
        for &region in regions {
            let block = piece.block;
            let wanted = piece.pages & Mask::of(block, region.pages) & filler.target.pages.of(block).untouched();
            if wanted.any() && (region.is_huge() || !self.set.is_trusted) {
                filler.fill(region, block, if region.is_huge() { Mask::ALL } else { wanted })?;
                continue;
            }
            for run in wanted.runs() {
                if !std::mem::replace(&mut self.is_read, true)
                    && let Err(error) = self.set.read(piece, &mut self.bytes)
                {
                    return Ok(Some(Err(error)));
                }
                let before = (piece.pages & Mask::span(0..run.start)).count() as usize;
                filler.target.put(region, block.pages(run), Some(Loaded::Read(&self.bytes[before * PAGE..])))?;
            }
        }
        (self.next, self.is_read) = (self.next + 1, false);
        Ok(None)
    }
}
