//! Where the bytes of one block lie, and reading them from there without bringing any page in.

use std::ops::Range;

use crate::Error;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::Backing;
use crate::cold::{ColdRead, STRIDE};
use crate::error::host_call;
use crate::host::{IoBuffer, PAGE};
use crate::mask::Mask;
use crate::source::{self, SourceRef};

/// Pages that are in none of these are zeros.
#[derive(Default)]
pub(crate) struct Places<'s> {
    pub(crate) memory: Mask,
    pub(crate) image: Mask,
    pub(crate) sources: Vec<(SourceRef<'s>, Mask)>,
    pub(crate) cold: Vec<ColdRead<'s>>,
}

fn bytes_of(run: &Range<usize>) -> Range<usize> {
    run.start * PAGE..run.end * PAGE
}

impl Places<'_> {
    pub(crate) fn pages(&self) -> Mask {
        let others = self.sources.iter().map(|source| source.1).chain(self.cold.iter().map(ColdRead::data));
        others.fold(self.memory | self.image, |all, other| all | other)
    }

    /// Reads those in the host's mapping to their places in a block's worth of bytes.
    pub(crate) fn read_memory(&self, backing: &Backing, block: BlockId, into: &mut [u8]) {
        for run in self.memory.runs() {
            backing.span(block.pages(run.clone())).volatile().copy_to(&mut into[bytes_of(&run)]);
        }
    }

    /// The same for the rest, which no guest can change.
    pub(crate) fn read_others(
        &self,
        backing: &Backing,
        block: BlockId,
        into: &mut [u8],
        scratch: &mut IoBuffer,
    ) -> Result<(), Error> {
        if let Some(image) = backing.image() {
            image.read_block(block, self.image, into).map_err(host_call("read the image of", block.range()))?;
        }
        for cold in &self.cold {
            for start in (0..BLOCK_PAGES as usize).step_by(STRIDE) {
                cold.read(start..start + STRIDE, &mut into[start * PAGE..], scratch)?;
            }
        }
        for (from, mask) in &self.sources {
            for run in mask.runs() {
                source::read(from.as_ref(), block.pages(run.clone()), &mut into[bytes_of(&run)])?;
            }
        }
        Ok(())
    }
}
