//! A set of pages within one block.

use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Not, Range};

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::{Gfn, PageRange};

const BITS: usize = BLOCK_PAGES as usize;
const WORDS: usize = BITS / 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mask([u64; WORDS]);

impl Mask {
    pub(crate) const WORDS: usize = WORDS;
    pub(crate) const BYTES: usize = BITS / 8;
    pub(crate) const NONE: Self = Self([0; WORDS]);
    pub(crate) const ALL: Self = Self([u64::MAX; WORDS]);

    pub(crate) fn span(offsets: Range<usize>) -> Self {
        let below = |bit: usize, word: usize| !u64::MAX.unbounded_shl(bit.saturating_sub(word * 64) as u32);
        Self(std::array::from_fn(|word| below(offsets.end, word) & !below(offsets.start, word)))
    }

    pub(crate) fn from_words(words: [u64; WORDS]) -> Self {
        Self(words)
    }

    pub(crate) fn words(self) -> [u64; WORDS] {
        self.0
    }

    pub(crate) fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self(std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word])))
    }

    pub(crate) fn to_bytes(self) -> impl Iterator<Item = u8> {
        self.0.into_iter().flat_map(u64::to_le_bytes)
    }

    /// The pages of `block` that lie in `range`.
    pub(crate) fn of(block: BlockId, range: PageRange) -> Self {
        let base = block.range().start;
        let offset = |page: u64| page.saturating_sub(base).min(BLOCK_PAGES) as usize;
        Self::span(offset(range.start)..offset(range.end))
    }

    /// Every block of `range`, each with its share of the range.
    pub(crate) fn per_block(range: PageRange) -> impl Iterator<Item = (BlockId, Self)> {
        range.blocks().map(move |block| (block, Self::of(block, range)))
    }

    pub(crate) fn insert(&mut self, offset: usize) {
        self.0[offset / 64] |= 1 << (offset % 64);
    }

    pub(crate) fn has(&self, offset: usize) -> bool {
        self.0[offset / 64] >> (offset % 64) & 1 == 1
    }

    pub(crate) fn any(&self) -> bool {
        *self != Self::NONE
    }

    pub(crate) fn is_full(&self) -> bool {
        *self == Self::ALL
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// The first member at or after `from`, or 512.
    fn next(&self, from: usize) -> usize {
        (from / 64..WORDS)
            .map(|word| (word, self.0[word] & u64::MAX << from.saturating_sub(word * 64)))
            .find(|&(_, bits)| bits != 0)
            .map_or(BITS, |(word, bits)| word * 64 + bits.trailing_zeros() as usize)
    }

    /// The stretches of consecutive members, ascending.
    pub(crate) fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let (gaps, mut from) = (!self, 0);
        std::iter::from_fn(move || {
            let start = self.next(from);
            from = gaps.next(start);
            (start < BITS).then_some(start..from)
        })
    }

    /// The lowest `count` members.
    pub(crate) fn lowest(self, count: u64) -> Self {
        self.runs().flatten().nth(count as usize).map_or(self, |end| self & Self::span(0..end))
    }

    /// The lowest member of each aligned group of `width` that has one.
    pub(crate) fn lowest_of_each(self, width: usize) -> impl Iterator<Item = usize> {
        let from = move |start: usize| Some(self.next(start)).filter(|&member| member < BITS);
        std::iter::successors(from(0), move |&last| from((last + 1).next_multiple_of(width)))
    }

    pub(crate) fn run_count(&self) -> u64 {
        let starts = |word: usize| {
            let carry = word.checked_sub(1).map_or(0, |below| self.0[below] >> 63);
            self.0[word] & !(self.0[word] << 1 | carry)
        };
        Self(std::array::from_fn(starts)).count()
    }

    /// From the first member to the last.
    pub(crate) fn hull(self) -> Option<Range<usize>> {
        let last = self.0.iter().rposition(|&word| word != 0)?;
        Some(self.next(0)..64 * last + self.0[last].ilog2() as usize + 1)
    }

    /// The run that holds `offset`.
    pub(crate) fn run_at(self, offset: usize) -> Option<Range<usize>> {
        self.has(offset).then(|| self.runs().find(|run| run.end > offset))?
    }

    /// The runs, as pages of `block`.
    pub(crate) fn ranges(self, block: BlockId) -> impl Iterator<Item = PageRange> {
        self.runs().map(move |run| block.pages(run))
    }

    /// Groups pages, given in any order, by block.
    pub(crate) fn group(pages: &[Gfn]) -> Vec<(BlockId, Self)> {
        let mut sorted = pages.to_vec();
        sorted.sort_unstable();
        let mask = |pages: &[Gfn]| {
            let mut mask = Self::NONE;
            pages.iter().for_each(|page| mask.insert(page.offset()));
            (pages[0].block(), mask)
        };
        sorted.chunk_by(|a, b| a.block() == b.block()).map(mask).collect()
    }
}

impl Not for Mask {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}

impl BitAnd for Mask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for Mask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl BitAndAssign for Mask {
    fn bitand_assign(&mut self, other: Self) {
        *self = *self & other;
    }
}

impl BitOrAssign for Mask {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn runs_agree_with_a_scan_of_single_bits() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let (mut mask, mut plain) = (Mask::NONE, [false; BITS]);
            for _ in 0..rng.usize(..12) {
                let start = rng.usize(..BITS);
                let span = start..BITS.min(start + rng.usize(1..140));
                mask |= Mask::span(span.clone());
                plain[span].fill(true);
            }
            let members: Vec<_> = (0..BITS).filter(|&bit| plain[bit]).collect();
            let runs: Vec<_> = members.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
            assert_eq!(mask.runs().collect::<Vec<_>>(), runs);
            assert_eq!(mask.run_count(), runs.len() as u64);
            assert_eq!(mask.count(), members.len() as u64);
            assert_eq!(mask.hull(), members.first().zip(members.last()).map(|(&first, &last)| first..last + 1));
            let width = 1 << rng.usize(..8);
            assert!(mask.lowest_of_each(width).eq(members.chunk_by(|a, b| a / width == b / width).map(|it| it[0])));
            let probe = rng.usize(..BITS);
            assert_eq!(mask.run_at(probe), runs.into_iter().find(|run| run.contains(&probe)));
        }
    }
}
