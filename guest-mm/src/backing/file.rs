//! Memory that is restored from a memory file: bringing its pages in early, and moving to a copy.

use std::fs::File;
use std::sync::Arc;

use rustix::fs::{Advice as FileAdvice, fadvise};

use super::cached::{CacheSurvey, FAULT_AROUND, hull};
use super::{Backing, Backings};
use crate::addr::BlockId;
use crate::config::cores;
use crate::error::host_call;
use crate::helpers::{share_out, shares};
use crate::host::{Advice, BLOCK, PAGE};
use crate::mask::Mask;
use crate::memory_file::{Image, differing};
use crate::table::Pages;
use crate::{Error, Layers, PageRange, PageSet, Paging, source};

impl Backings {
    /// The memory file of a restore, unless it is a fork's layers that pagers map.
    pub(crate) fn memory_file(&self) -> Option<&Arc<Image>> {
        self.image().filter(|image| image.layers().is_none() || self.mode().paging != Paging::SharedImage)
    }

    fn layers(&self) -> Option<&Layers> {
        self.image()?.layers()
    }

    /// Waits until a clone's parent has copied `block`. Its fills can be planned only afterwards.
    #[inline]
    pub(crate) fn await_block(&self, block: BlockId) -> Result<(), Error> {
        self.layers().map_or(Ok(()), |layers| layers.await_block(block).map_err(Error::Orphaned))
    }

    /// The same for all blocks.
    pub(crate) fn await_image(&self) -> Result<(), Error> {
        self.layers().map_or(Ok(()), |layers| layers.await_whole().map_err(Error::Orphaned))
    }

    /// Does for a clone what its faults cannot, unless pagers map its image. A plain mapping shows only the lowest layer.
    /// `plugged` has the pages that may be touched.
    pub(crate) fn lay_out_layers(&self, plugged: impl Iterator<Item = PageRange>) -> Result<(), Error> {
        let Some((image, layers)) = self.memory_file().zip(self.layers()) else { return Ok(()) };
        self.await_image()?;
        let (changed, mut bytes) = (layers.changes_above(1), vec![0; BLOCK]);
        let blocks = plugged.filter(|_| self.mode().maps_a_file()).flat_map(Mask::per_block);
        for run in blocks.flat_map(|(block, mask)| (changed.of(block) & mask).ranges(block)) {
            let bytes = &mut bytes[..run.size().bytes() as usize];
            source::read(image, run, bytes)?;
            self.of(run.first()).span(run).volatile().copy_from(bytes);
        }
        Ok(())
    }

    /// Has reads and new mappings use `copy`, and says whether there is a mapping of the earlier file.
    pub(crate) fn replace_memory_file(&self, copy: Arc<File>) -> Result<bool, Error> {
        let image = self.memory_file().ok_or(Error::Unsupported("the memory was not restored from a memory file"))?;
        if self.mode().paging == Paging::SharedImage {
            if !(self.shared.has_pagemap && self.mode().features.write_protect) {
                return Err(Error::Unsupported(
                    "a shared image can move to a copy only with /proc and write protection",
                ));
            }
            image.check_for_sharing(&copy)?;
        }
        image.replace(copy);
        Ok(self.mode().maps_a_file())
    }

    /// Reads these `pages` of a mapped file into the host's cache, and maps them. `hold` gives what keeps a range plugged, if it is.
    pub(crate) fn map_cached<G>(
        &self,
        image: &Image,
        pages: &PageSet,
        hold: impl Fn(PageRange) -> Option<G> + Sync,
    ) -> Result<(), Error> {
        let mut survey = CacheSurvey::default();
        let (cached, others): (Vec<_>, Vec<_>) = pages.blocks().partition(|&(block, mask)| {
            let backing = self.of_block(block);
            // Faults bring in what lies between many short runs anyway, and a few long ones take few calls.
            let is_scattered = mask.run_count() * FAULT_AROUND >= hull(block, mask).pages();
            is_scattered && survey.is_cached(backing, backing.span(backing.range()), block, mask)
        });
        self.touch(&cached, hold);
        let map_all = |blocks: &[(BlockId, Mask)]| {
            let runs = Vec::from_iter(blocks.iter().flat_map(|&(block, mask)| mask.ranges(block)));
            for run in &runs {
                let (offset, length) = (image.layout.offset(run.first()), run.size().bytes().try_into().ok());
                // Only advice: the reads then overlap.
                let _ = fadvise(&**image.file(), offset, length, FileAdvice::WillNeed);
            }
            runs.into_iter().try_for_each(|run| self.map(run))
        };
        share_out("prefetch", shares(&others, cores()).collect(), || (), map_all).into_iter().collect()
    }

    fn map(&self, run: PageRange) -> Result<(), Error> {
        match self.of(run.first()).span(run).advise(Advice::PopulateRead) {
            // Older hosts lack the advice, and leave it to the touch.
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(host_call("read the image of", run)(error)),
            _ => Ok(()),
        }
    }
}

/// Each maps a block from the file that has replaced its own. A page that the guest has written must move too, since truncating a
/// file also drops the private copies of its pages.
impl Backing {
    /// Where the host kernel does the paging.
    pub(crate) fn remap(&self, block: BlockId, [held, saved]: &mut [Vec<u8>; 2]) -> Result<(), Error> {
        let image = self.image().expect("it is mapped");
        let (pages, touched) = (self.clip(block), self.touched(block)?);
        let (span, file) = (self.span(pages), image.file());
        self.copy_out(block, touched, held);
        image.layout.read_block(&file, block, touched, saved).map_err(host_call("read the image of", pages))?;
        span.map_file(&file, image.layout.offset(pages.first())).map_err(host_call("map", pages))?;
        // As for the mapping that this replaces, with whose other blocks it must merge again.
        self.mode().advice.inspect(|&advice| _ = span.advise(advice));
        // The guest gets its pages back even if this fails.
        let bound = self.bind(pages);

        for run in differing(held, saved, touched).runs() {
            span.after(run.start * PAGE).volatile().copy_from(&held[run.start * PAGE..run.end * PAGE]);
        }
        bound
    }

    /// Where pagers do, for a caller that has claimed and write-protected the block. Its `pages` keep their state, but no bar stays.
    pub(crate) fn remap_trapped(&self, block: BlockId, pages: &Pages, held: &mut [u8]) -> Result<(), Error> {
        let own = pages.private() & !self.unwritten(block, pages.private())?;
        self.copy_out(block, own, held);
        self.map_afresh(self.clip(block))?;
        for (alike, protected) in [(pages.unwritable(), true), (!pages.unwritable(), false)] {
            for run in (own & alike).runs() {
                self.copy_in(block.pages(run.clone()), protected, |offset| held[run.start * PAGE + offset..].into())?;
            }
            self.map_shared(block, pages.resident & !own & alike, protected)?;
        }
        Ok(())
    }
}
