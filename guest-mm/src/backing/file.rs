//! Memory that is restored from a memory file: bringing its pages in early, and moving to a copy.

use std::fs::File;
use std::sync::Arc;

use rustix::fs::{Advice as FileAdvice, fadvise};
use vm_memory::VolatileMemory;

use super::{Backing, Backings};
use crate::addr::BlockId;
use crate::config::cores;
use crate::error::host_call;
use crate::helpers::{share_out, shares};
use crate::host::{Advice, BLOCK, PAGE, Span, faults_of_this_thread};
use crate::mask::Mask;
use crate::memory_file::{Image, differing};
use crate::{Error, Layers, PageRange, PageSet, Paging, source};

/// The pages that Linux maps for one fault on a cached file.
const FAULT_AROUND: u64 = 16;
/// One fault may map a whole folio of the cache instead. So [`Backings::touch`] tries these distances between its loads.
const STRIDES: [usize; 4] = [128, 64, 32, FAULT_AROUND as usize];
/// It goes no finer once fewer than one in so many further loads have faulted.
const RARELY: usize = 256;
/// A block counts as cached if so many of its first pages are.
const SAMPLE_PAGES: u64 = 32;

impl Backings {
    /// The memory file of a restore, unless it is an image that clones share.
    pub(crate) fn memory_file(&self) -> Option<&Arc<Image>> {
        self.image().filter(|_| self.mode().paging != Paging::SharedImage)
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

    /// Goes on from `copy`. `at_rest` gives what keeps changes and drains away, for as long as a mapping is replaced.
    pub(crate) fn replace_memory_file<G>(&self, copy: Arc<File>, at_rest: impl FnOnce() -> G) -> Result<(), Error> {
        let image = self.memory_file().ok_or(Error::Unsupported("the memory was not restored from a memory file"))?;
        image.replace(copy);
        if !self.mode().maps_a_file() {
            return Ok(());
        }
        let _at_rest = at_rest();
        let mut buffers = [(); 2].map(|()| vec![0; BLOCK]);
        self.iter().try_for_each(|backing| {
            backing.range().blocks().try_for_each(|block| remap(backing, image, block, &mut buffers))
        })
    }

    /// Reads these `pages` of a mapped file into the host's cache, and maps them. `hold` gives what keeps a range plugged, if it is.
    pub(crate) fn map_cached<G>(
        &self,
        image: &Image,
        pages: &PageSet,
        hold: impl Fn(PageRange) -> Option<G> + Sync,
    ) -> Result<(), Error> {
        let blocks = Vec::from_iter(pages.blocks());
        let is_cached = |block, mask: Mask| {
            let backing = self.of_block(block);
            // Faults bring in what lies between many short runs anyway, and a few long ones take few calls.
            let is_scattered = mask.run_count() * FAULT_AROUND >= hull(block, mask).pages();
            is_scattered && backing.is_cached(backing.span(backing.range()), block, mask)
        };
        let map_all = |blocks: &[(BlockId, Mask)]| {
            let (cached, others): (Vec<_>, Vec<_>) = blocks.iter().partition(|&&(block, mask)| is_cached(block, mask));
            let runs = Vec::from_iter(others.into_iter().flat_map(|(block, mask)| mask.ranges(block)));
            for run in &runs {
                let (offset, length) = (image.layout.offset(run.first()), run.size().bytes().try_into().ok());
                // Only advice: the reads then overlap.
                let _ = fadvise(&**image.file(), offset, length, FileAdvice::WillNeed);
            }
            self.touch(&cached, &hold);
            runs.into_iter().try_for_each(|run| self.map(run))
        };
        share_out("prefetch", shares(&blocks, cores()).collect(), || (), map_all).into_iter().collect()
    }

    /// Maps cached pages by their faults. Advice has the host go through each page afterwards, which takes three times as long.
    pub(crate) fn touch<G>(&self, blocks: &[(BlockId, Mask)], hold: impl Fn(PageRange) -> Option<G>) {
        let touch_each = |stride: usize, block: BlockId, mask: Mask| {
            let _held = hold(hull(block, mask))?;
            let offsets = mask.hull()?;
            let (first, pages) = (offsets.start, self.of_block(block).span(block.pages(offsets)).volatile());
            let load = |offset| _ = pages.get_ref::<u8>((offset - first) * PAGE).expect("it is in the hull").load();
            Some(mask.lowest_of_each(stride).map(load).count())
        };
        let mut coarser = 0;
        for stride in STRIDES {
            let before = faults_of_this_thread();
            let loads: usize = blocks.iter().filter_map(|&(block, mask)| touch_each(stride, block, mask)).sum();
            if faults_of_this_thread() - before < loads.saturating_sub(coarser) / RARELY {
                break;
            }
            coarser = loads;
        }
    }

    fn map(&self, run: PageRange) -> Result<(), Error> {
        match self.of(run.first()).span(run).advise(Advice::PopulateRead) {
            // Older hosts lack the advice, and leave it to the touch.
            Err(error) if error.raw_os_error() != Some(libc::EINVAL) => Err(host_call("read the image of", run)(error)),
            _ => Ok(()),
        }
    }
}

impl Backing {
    /// Whether the host has the pages of `mask` in its cache. `view` maps the region's part of the file.
    pub(crate) fn is_cached(&self, view: Span<'_>, block: BlockId, mask: Mask) -> bool {
        let hull = hull(block, mask);
        // Asking about each page would take longer than mapping it. A wrong guess only costs a slower read.
        let pages = hull.pages().min(SAMPLE_PAGES);
        let sample = view.part((hull.start - self.range().start) as usize * PAGE, pages as usize * PAGE);
        sample.pages_in_core().is_ok_and(|count| count == pages)
    }
}

fn hull(block: BlockId, mask: Mask) -> PageRange {
    block.pages(mask.hull().expect("a set has no empty block"))
}

/// A page that the guest has written must move too, since truncating a file also drops the private copies of its pages.
fn remap(backing: &Backing, image: &Image, block: BlockId, [held, saved]: &mut [Vec<u8>; 2]) -> Result<(), Error> {
    let (pages, touched) = (backing.clip(block), backing.touched(block)?);
    let (span, file) = (backing.span(pages), image.file());
    for run in touched.runs() {
        let part = &mut held[run.start * PAGE..run.end * PAGE];
        span.after(run.start * PAGE).volatile().copy_to(part);
    }
    image.layout.read_block(&file, block, touched, saved).map_err(host_call("read the image of", pages))?;
    span.map_file(&file, image.layout.offset(pages.first())).map_err(host_call("map", pages))?;
    // As for the mapping that this replaces, with whose other blocks it must merge again.
    backing.mode().advice.inspect(|&advice| _ = span.advise(advice));

    for run in differing(held, saved, touched).runs() {
        span.after(run.start * PAGE).volatile().copy_from(&held[run.start * PAGE..run.end * PAGE]);
    }
    Ok(())
}
