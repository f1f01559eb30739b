//! A sparse set of guest pages.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::mask::Mask;
use crate::{ByteSize, Gfn, Gpa, PageRange};

/// Some pages of one 2 MiB block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockPages {
    pub(crate) block: BlockId,
    pub(crate) mask: Mask,
}

impl BlockPages {
    /// The bytes of a block's number, and of a bit for each of its pages.
    pub(crate) const BYTES: usize = 8 + Mask::BYTES;

    /// The whole block.
    pub fn block(self) -> PageRange {
        self.block.range()
    }

    /// The pages, ascending.
    pub fn ranges(self) -> impl Iterator<Item = PageRange> {
        self.mask.ranges(self.block)
    }

    /// The size of all of them.
    pub fn size(self) -> ByteSize {
        ByteSize::from_pages(self.mask.count())
    }

    /// As one block of [`PageSet::to_bytes`].
    pub fn to_bytes(self) -> Vec<u8> {
        self.block.0.to_le_bytes().into_iter().chain(self.mask.to_bytes()).collect()
    }

    /// Undoes that. `None` if it cannot have made these bytes, or they name no page.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (number, bits) = bytes.split_first_chunk()?;
        let (number, mask) = (u64::from_le_bytes(*number), Mask::from_bytes(bits.try_into().ok()?));
        let range = PageRange::new(Gpa::new(number.checked_mul(ByteSize::BLOCK.bytes())?), ByteSize::BLOCK).ok()?;
        mask.any().then_some(Self { block: BlockId(range.start / BLOCK_PAGES), mask })
    }
}

/// Any pages. It takes a bit for each page of the 2 MiB blocks in which it has one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PageSet(BTreeMap<BlockId, Mask>);

impl PageSet {
    pub(crate) const RECORD: usize = BlockPages::BYTES;

    /// The pages of a file that are not wholly in a hole, each with its place there for an address. That is
    /// all of them where the file system tells of no holes.
    pub fn stored_in(file: &File) -> io::Result<Self> {
        let (length, mut stored, mut at) = (file.metadata()?.len(), Self::default(), 0);
        while at < length {
            let (start, end) = match seek(file, SeekFrom::Data(at)) {
                Ok(start) => (start, seek(file, SeekFrom::Hole(start))?),
                Err(Errno::NXIO) => break,
                Err(Errno::INVAL | Errno::OPNOTSUPP) => (at, length),
                Err(error) => return Err(error.into()),
            };
            let pages = PageRange::covering(Gpa::new(start), ByteSize::new(end.min(length).saturating_sub(start)));
            stored.insert(pages.map_err(|_| io::Error::other("it is changing"))?);
            at = end;
        }
        Ok(stored)
    }

    /// Adds every page of `range`.
    pub fn insert(&mut self, range: PageRange) {
        Mask::per_block(range).for_each(|(block, mask)| self.add(block, mask));
    }

    /// Adds every page of `other`.
    pub fn unite(&mut self, other: &Self) {
        other.blocks().for_each(|(block, mask)| self.add(block, mask));
    }

    /// Whether `page` is in the set.
    pub fn contains(&self, page: Gfn) -> bool {
        self.of(page.block()).has(page.offset())
    }

    /// The size of all its pages.
    pub fn size(&self) -> ByteSize {
        ByteSize::from_pages(self.0.values().map(Mask::count).sum())
    }

    /// Its pages, ascending. No range crosses a 2 MiB boundary.
    pub fn ranges(&self) -> impl Iterator<Item = PageRange> {
        self.blocks().flat_map(|(block, mask)| mask.ranges(block))
    }

    /// The same, a block at a time.
    pub fn by_block(&self) -> impl ExactSizeIterator<Item = BlockPages> {
        self.blocks().map(|(block, mask)| BlockPages { block, mask })
    }

    /// Those of them that lie in `range`.
    pub fn within(&self, range: PageRange) -> impl Iterator<Item = BlockPages> {
        let parts = Mask::per_block(range).map(|(block, mask)| BlockPages { block, mask: mask & self.of(block) });
        parts.filter(|part| part.mask.any())
    }

    /// For each block that has a page, ascending: its address divided by 2 MiB, in 8 bytes, and then
    /// 64 bytes with a bit for each page. Both are little-endian. This encoding never changes.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.by_block().flat_map(BlockPages::to_bytes).collect()
    }

    /// Undoes [`Self::to_bytes`]. `None` if that cannot have made these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (records, []) = bytes.as_chunks::<{ Self::RECORD }>() else { return None };
        let entry = |record: &[u8; Self::RECORD]| BlockPages::from_bytes(record).map(|it| (it.block, it.mask));
        let entries: Vec<_> = records.iter().map(entry).collect::<Option<_>>()?;
        entries.is_sorted_by(|a, b| a.0 < b.0).then(|| Self(entries.into_iter().collect()))
    }

    pub(crate) fn add(&mut self, block: BlockId, mask: Mask) {
        if mask.any() {
            *self.0.entry(block).or_default() |= mask;
        }
    }

    pub(crate) fn of(&self, block: BlockId) -> Mask {
        self.0.get(&block).copied().unwrap_or_default()
    }

    /// Ascending, and none of them empty.
    pub(crate) fn blocks(&self) -> impl ExactSizeIterator<Item = (BlockId, Mask)> {
        self.0.iter().map(|(&block, &mask)| (block, mask))
    }
}

impl FromIterator<PageRange> for PageSet {
    fn from_iter<I: IntoIterator<Item = PageRange>>(ranges: I) -> Self {
        let mut set = Self::default();
        ranges.into_iter().for_each(|range| set.insert(range));
        set
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    const RECORD: usize = PageSet::RECORD;

    #[test]
    fn the_encoding_is_fixed_and_checked() {
        let set = PageSet::from_iter([PageRange::raw(512 + 9, 512 + 11)]);
        let mut bytes = [0; RECORD];
        (bytes[0], bytes[9]) = (1, 0b110);
        assert_eq!(set.to_bytes(), bytes);
        assert_eq!(PageSet::from_bytes(&bytes), Some(set));
        for wrong in [&bytes[1..], &[bytes; 2].concat(), &[0; RECORD], &[0xff; RECORD]] {
            assert_eq!(PageSet::from_bytes(wrong), None);
        }
    }
}
