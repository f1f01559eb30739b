//! What a save found, and checking a memory file against it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::FileLayout;
use crate::host::{BLOCK, PAGE};
use crate::table::Mask;
use crate::{ByteSize, Error, Extent, Gfn, Gpa, PageRange, PageSet, Region};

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
}

/// Why a memory file is not the one that a [`Manifest`] describes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Damage {
    /// It has another length.
    #[error("it has {} bytes, and should have {}", .found.bytes(), .expected.bytes())]
    Size {
        /// The file's.
        found: ByteSize,
        /// That of the regions.
        expected: ByteSize,
    },
    /// The page or the 2 MiB block at this address has other contents.
    #[error("what it holds for guest address {0} has the wrong checksum")]
    Contents(Gpa),
    /// The host's reason.
    #[error(transparent)]
    Unreadable(#[from] io::Error),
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
        } else {
            return Ok(());
        };
        Err(Error::Config(flaw))
    }

    /// Checks the file's length and the witnesses, which takes a few small reads. That finds a diff
    /// that was not merged to its end, and most other files, but not damage to any page.
    pub fn spot_check(&self, file: &File, regions: &[Region]) -> Result<(), Damage> {
        let (layout, mut bytes) = (FileLayout::of(regions), [0; PAGE]);
        let (found, expected) = (ByteSize::new(file.metadata()?.len()), layout.size());
        if found != expected {
            return Err(Damage::Size { found, expected });
        }
        self.witnesses.iter().try_for_each(|&(page, sum)| {
            file.read_exact_at(&mut bytes, layout.offset(page))?;
            if crc32fast::hash(&bytes) == sum { Ok(()) } else { Err(Damage::Contents(page.gpa())) }
        })
    }

    /// Checks every page of data too, and tells `progress` how much of that is done.
    pub fn verify(&self, file: &File, regions: &[Region], mut progress: impl FnMut(ByteSize)) -> Result<(), Damage> {
        self.spot_check(file, regions)?;
        let (layout, mut bytes, mut done) = (FileLayout::of(regions), vec![0; BLOCK], 0);
        for ((block, mask), &sum) in self.data.blocks().zip(&self.checksums) {
            layout.read_block(file, block, mask, &mut bytes)?;
            if checksum(&bytes, mask) != sum {
                return Err(Damage::Contents(block.range().start()));
            }
            done += mask.count();
            progress(ByteSize::from_pages(done));
        }
        Ok(())
    }
}
