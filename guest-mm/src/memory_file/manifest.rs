//! What a save found.

use super::FileLayout;
use super::frames::{self, Frame, Frames};
use crate::host::PAGE;
use crate::mask::Mask;
use crate::{Error, Extent, Gfn, PageRange, PageSet, Region};

/// All that is saved of an address space, beside the memory file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Manifest {
    /// The index, ascending.
    pub extents: Vec<(PageRange, Extent)>,
    /// The pages in the balloon.
    pub ballooned: PageSet,
    /// The pages that are not all zeros.
    pub data: PageSet,
    /// For each 2 MiB block that has data, ascending: the CRC-32 of those pages, one after the other.
    pub checksums: Vec<u32>,
    /// A few of the pages that each of the latest saves wrote, with their CRC-32.
    pub witnesses: Vec<(Gfn, u32)>,
    /// If the file is compressed, a frame for each 64 KiB of guest memory that has data, ascending.
    pub frames: Option<Vec<Frame>>,
}

/// Of the pages of `mask` in a block's worth of bytes.
pub(super) fn checksum(bytes: &[u8], mask: Mask) -> u32 {
    let mut sum = crc32fast::Hasher::new();
    mask.runs().for_each(|run| sum.update(&bytes[run.start * PAGE..run.end * PAGE]));
    sum.finalize()
}

impl Manifest {
    /// Checks that it could have come from an address space with these regions.
    pub fn check(&self, regions: &[Region]) -> Result<(), Error> {
        let (layout, extents) = (FileLayout::of(regions), self.extents.iter().map(|extent| extent.0));
        let sets = self.data.ranges().chain(self.ballooned.ranges());
        let mut all = extents.chain(sets).chain(self.witnesses.iter().map(|witness| witness.0.range()));
        let flaw = if let Some(stray) = all.find(|&range| !layout.covers(range)) {
            format!("{stray} was saved, and lies in no region")
        } else if !self.extents.is_sorted_by(|a, b| a.0.end <= b.0.start) {
            "the saved extents overlap".into()
        } else if self.checksums.len() != self.data.blocks().len() {
            "the saved checksums are not those of the saved blocks".into()
        } else if self.frames.as_ref().is_some_and(|all| !frames::fit(all, &self.data)) {
            "the saved frames are not those of the saved pages".into()
        } else {
            return Ok(());
        };
        Err(Error::Config(flaw))
    }

    /// A checksum of all that it says about the memory file's contents.
    pub fn fingerprint(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        sum.update(&self.data.to_bytes());
        self.checksums.iter().for_each(|block| sum.update(&block.to_le_bytes()));
        self.frames.iter().flatten().for_each(|frame| sum.update(&frame.offset.to_le_bytes()));
        sum.finalize()
    }

    /// That of the raw file which [`Self::copy`] makes.
    pub fn of_copy(&self) -> Self {
        Self { frames: None, ..self.clone() }
    }

    /// Only the extents and the balloon.
    pub(crate) fn without_contents(&self) -> Self {
        Self { extents: self.extents.clone(), ballooned: self.ballooned.clone(), ..Self::default() }
    }

    pub(super) fn frames_by_block(&self) -> Option<Frames> {
        self.frames.as_ref().map(|frames| Frames::new(frames, &self.data))
    }

    /// The pages that [`Capture::write_diff`](crate::Capture::write_diff) wrote when it returned this, each
    /// with its place in the file for an address. Holes cannot tell that on every file system.
    pub fn written_since(&self, base: &Self, dirty: Option<&PageSet>, regions: &[Region]) -> PageSet {
        let mut pages = PageSet::default();
        for (block, _) in self.data.blocks().chain(base.data.blocks()) {
            let dirty = dirty.map_or(Mask::ALL, |dirty| dirty.of(block));
            pages.add(block, to_write(base.data.of(block), self.data.of(block), dirty));
        }
        FileLayout::of(regions).places(&pages)
    }
}

/// What a diff holds of a block that had the data `before`. A hole in it means that the page is as it
/// was, so zeros must be spelt out.
pub(super) fn to_write(before: Mask, data: Mask, dirty: Mask) -> Mask {
    data & (dirty | !before) | before & !data
}
