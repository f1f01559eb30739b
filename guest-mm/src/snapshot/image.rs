//! A memory file that guest memory starts from.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::addr::BlockId;
use crate::host::PAGE;
use crate::table::Mask;
use crate::{ByteSize, Gfn, Gpa, PageRange, PageSet, Region, Source};

/// Where the regions lie in a memory file: end to end, ascending.
#[derive(Clone, Debug)]
pub(crate) struct FileLayout(Vec<PageRange>);

impl FileLayout {
    pub(crate) fn new(ranges: impl IntoIterator<Item = PageRange>) -> Self {
        Self(ranges.into_iter().collect())
    }

    pub(crate) fn of(regions: &[Region]) -> Self {
        Self::new(regions.iter().map(|region| region.range))
    }

    pub(crate) fn size(&self) -> ByteSize {
        self.0.iter().map(|range| range.size()).sum()
    }

    /// Whether `range` lies in one region.
    pub(crate) fn covers(&self, range: PageRange) -> bool {
        self.0.iter().any(|region| region.covers(range))
    }

    /// Of a page that lies in a region.
    pub(crate) fn offset(&self, page: Gfn) -> u64 {
        ByteSize::from_pages(self.0.iter().map(|range| page.0.clamp(range.start, range.end) - range.start).sum())
            .bytes()
    }

    /// Reads the pages of `mask` to their places in a block's worth of bytes.
    pub(crate) fn read_block(&self, file: &File, block: BlockId, mask: Mask, into: &mut [u8]) -> io::Result<()> {
        mask.runs().try_for_each(|run| {
            let offset = self.offset(block.pages(run.clone()).first());
            file.read_exact_at(&mut into[run.start * PAGE..run.end * PAGE], offset)
        })
    }
}

#[derive(Debug)]
pub(crate) struct Image {
    pub(crate) file: Arc<File>,
    pub(crate) layout: FileLayout,
    /// The other pages are zeros, and are never read.
    pub(crate) data: PageSet,
}

impl Image {
    /// The parts of `range` that hold data.
    pub(crate) fn data_in(&self, range: PageRange) -> impl Iterator<Item = PageRange> {
        range.blocks().flat_map(move |block| (self.data.of(block) & Mask::of(block, range)).ranges(block))
    }
}

impl Source for Arc<Image> {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        let range = PageRange::new(at, ByteSize::new(into.len() as u64)).map_err(io::Error::other)?;
        let place =
            |part: PageRange| (part.start - range.start) as usize * PAGE..(part.end - range.start) as usize * PAGE;
        range.gaps(self.data_in(range)).for_each(|hole| into[place(hole)].fill(0));
        self.data_in(range)
            .try_for_each(|part| self.file.read_exact_at(&mut into[place(part)], self.layout.offset(part.first())))
    }
}
