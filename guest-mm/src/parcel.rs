//! Some pages of one block, on their way from one address space to another.

use std::io;
use std::ops::Range;

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::PAGE;
use crate::mask::Mask;
use crate::{BlockPages, ByteSize, Gpa, PageRange, Source};

/// What some pages of one block hold. Zeros take no room in it.
#[derive(Clone, Copy, Debug)]
pub struct Parcel<'b> {
    pub(crate) block: BlockId,
    /// The pages that it tells of.
    pub(crate) covered: Mask,
    /// Those of them that are not zeros.
    pub(crate) data: Mask,
    /// Those for which the sender had memory, zeros or not.
    pub(crate) backed: Mask,
    /// The data, side by side.
    pub(crate) bytes: &'b [u8],
}

impl<'b> Parcel<'b> {
    /// The length of [`Self::label`].
    pub const LABEL: usize = BlockPages::BYTES + 2 * Mask::BYTES;

    /// All of it but its [`Self::bytes`]. This encoding never changes.
    pub fn label(&self) -> Vec<u8> {
        self.pages().to_bytes().into_iter().chain(self.data.to_bytes()).chain(self.backed.to_bytes()).collect()
    }

    /// Puts the two together again. `None` if they are no parcel's.
    pub fn from_parts(label: &[u8], bytes: &'b [u8]) -> Option<Self> {
        let (pages, rest) = label.split_at_checked(BlockPages::BYTES)?;
        let (BlockPages { block, mask: covered }, ([data, backed], [])) =
            (BlockPages::from_bytes(pages)?, rest.as_chunks())
        else {
            return None;
        };
        let [data, backed] = [data, backed].map(Mask::from_bytes);
        let fits = !((data | backed) & !covered).any() && data.count() as usize * PAGE == bytes.len();
        fits.then_some(Self { block, covered, data, backed, bytes })
    }

    /// Whether a huge page costs the receiver no more memory than the sender had.
    pub(crate) fn is_dense(&self) -> bool {
        self.backed.is_full() && self.data.any()
    }

    /// The pages that it tells of.
    pub fn pages(&self) -> BlockPages {
        BlockPages { block: self.block, mask: self.covered }
    }

    /// Those that are not zeros, side by side.
    pub fn bytes(&self) -> &'b [u8] {
        self.bytes
    }

    /// Each run of data `within` these pages of its block.
    pub(crate) fn runs(&self, within: Mask) -> impl Iterator<Item = (Range<usize>, &'b [u8])> {
        (self.data & within).runs().map(|run| {
            let start = (self.data & Mask::span(0..run.start)).count() as usize * PAGE;
            (run.clone(), &self.bytes[start..][..run.len() * PAGE])
        })
    }
}

/// Pages that it does not tell of read as zeros.
impl Source for Parcel<'_> {
    fn read(&self, at: Gpa, into: &mut [u8]) -> io::Result<()> {
        let range = PageRange::new(at, ByteSize::new(into.len() as u64)).map_err(io::Error::other)?;
        let (within, first) = (Mask::of(self.block, range), self.block.0 * BLOCK_PAGES);
        let mut done = 0;
        for (run, bytes) in self.runs(within) {
            let start = (first + run.start as u64 - range.start) as usize * PAGE;
            into[done..start].fill(0);
            done = start + bytes.len();
            into[start..done].copy_from_slice(bytes);
        }
        into[done..].fill(0);
        Ok(())
    }
}
