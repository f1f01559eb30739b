//! Addresses, sizes and ranges.

use std::fmt;

const PAGE_SHIFT: u32 = 12;
/// Pages in a block, the 2 MiB that one huge page covers.
pub(crate) const BLOCK_PAGES: u64 = 512;
/// x86_64 has at most 52 physical address bits, so page arithmetic below this cannot overflow.
const PAGE_LIMIT: u64 = 1 << (52 - PAGE_SHIFT);

/// A guest-physical address.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gpa(u64);

impl Gpa {
    /// Wraps a raw address.
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The raw address.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The page that holds this address.
    pub const fn gfn(self) -> Gfn {
        Gfn(self.0 >> PAGE_SHIFT)
    }
}

impl fmt::Display for Gpa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

impl fmt::Debug for Gpa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<Gpa> for vm_memory::GuestAddress {
    fn from(address: Gpa) -> Self {
        Self(address.0)
    }
}

impl From<vm_memory::GuestAddress> for Gpa {
    fn from(address: vm_memory::GuestAddress) -> Self {
        Self(address.0)
    }
}

/// A guest frame number: a guest-physical address divided by 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gfn(pub(crate) u64);

impl Gfn {
    /// The page's number.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The page's first address.
    pub const fn gpa(self) -> Gpa {
        Gpa(self.0 << PAGE_SHIFT)
    }

    pub(crate) const fn block(self) -> BlockId {
        BlockId(self.0 / BLOCK_PAGES)
    }

    /// The page's position in its block.
    pub(crate) const fn offset(self) -> usize {
        (self.0 % BLOCK_PAGES) as usize
    }

    pub(crate) const fn range(self) -> PageRange {
        PageRange::raw(self.0, self.0 + 1)
    }
}

impl From<u32> for Gfn {
    fn from(number: u32) -> Self {
        Self(number.into())
    }
}

/// The number of a 2 MiB block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockId(pub(crate) u64);

impl BlockId {
    pub(crate) const fn page(self, offset: usize) -> Gfn {
        Gfn(self.0 * BLOCK_PAGES + offset as u64)
    }

    pub(crate) const fn range(self) -> PageRange {
        PageRange::raw(self.0 * BLOCK_PAGES, (self.0 + 1) * BLOCK_PAGES)
    }

    /// The pages at these positions in the block.
    pub(crate) fn pages(self, offsets: std::ops::Range<usize>) -> PageRange {
        let base = self.0 * BLOCK_PAGES;
        PageRange::raw(base + offsets.start as u64, base + offsets.end as u64)
    }
}

/// An amount of memory. Constructors and arithmetic saturate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(u64);

impl ByteSize {
    /// Nothing.
    pub const ZERO: Self = Self(0);
    /// One 4 KiB page.
    pub const PAGE: Self = Self::from_pages(1);
    /// One 2 MiB block.
    pub const BLOCK: Self = Self::from_pages(BLOCK_PAGES);

    /// So many bytes.
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    /// So many 4 KiB pages.
    pub const fn from_pages(pages: u64) -> Self {
        Self(pages.saturating_mul(1 << PAGE_SHIFT))
    }

    /// So many mebibytes.
    pub const fn from_mib(mib: u64) -> Self {
        Self(mib.saturating_mul(1 << 20))
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }

    /// The size in whole pages, rounded down.
    pub const fn pages(self) -> u64 {
        self.0 >> PAGE_SHIFT
    }

    /// The size in whole mebibytes, rounded down.
    pub const fn mib(self) -> u64 {
        self.0 >> 20
    }

    /// The sum of both.
    pub const fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    /// What is left after taking `other` away.
    pub const fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for ByteSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, Self::saturating_add)
    }
}

impl fmt::Display for ByteSize {
    /// Uses the largest unit that shows the size exactly or with at least four digits.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        for (shift, name) in units {
            let whole = self.0 >> shift;
            if whole > 0 && whole << shift == self.0 {
                return f.pad(&format!("{whole} {name}"));
            }
            if whole >= 100 || (whole > 0 && shift <= 20) {
                let value = self.0 as f64 / (1u64 << shift) as f64;
                return f.pad(&format!("{value:.1} {name}"));
            }
        }
        f.pad(&format!("{} B", self.0))
    }
}

/// Why an address and a size make no [`PageRange`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RangeError {
    /// The size is zero.
    #[error("the range at {0} is empty")]
    Empty(Gpa),
    /// The address or the size is no multiple of 4 KiB.
    #[error("{1} at {0} is not aligned to 4 KiB pages")]
    Unaligned(Gpa, ByteSize),
    /// The range ends beyond 52 address bits.
    #[error("{1} at {0} ends beyond the physical address space")]
    TooHigh(Gpa, ByteSize),
}

/// Consecutive guest pages. Never empty, and never wraps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageRange {
    pub(crate) start: u64,
    pub(crate) end: u64,
}

impl PageRange {
    /// The pages of an aligned range.
    pub fn new(at: Gpa, size: ByteSize) -> Result<Self, RangeError> {
        if !(at.0 | size.0).is_multiple_of(ByteSize::PAGE.0) {
            return Err(RangeError::Unaligned(at, size));
        }
        Self::covering(at, size)
    }

    /// Every page that holds at least one of the bytes.
    pub fn covering(at: Gpa, size: ByteSize) -> Result<Self, RangeError> {
        if size.0 == 0 {
            return Err(RangeError::Empty(at));
        }
        at.0.checked_add(size.0)
            .map(|end| end.div_ceil(ByteSize::PAGE.0))
            .filter(|&end| end <= PAGE_LIMIT)
            .map(|end| Self::raw(at.gfn().0, end))
            .ok_or(RangeError::TooHigh(at, size))
    }

    pub(crate) const fn raw(start: u64, end: u64) -> Self {
        debug_assert!(start < end);
        Self { start, end }
    }

    pub(crate) fn between(start: u64, end: u64) -> Option<Self> {
        (start < end).then_some(Self { start, end })
    }

    /// The first page.
    pub const fn first(self) -> Gfn {
        Gfn(self.start)
    }

    /// The first address.
    pub const fn start(self) -> Gpa {
        Gfn(self.start).gpa()
    }

    /// The address after the last.
    pub const fn end(self) -> Gpa {
        Gfn(self.end).gpa()
    }

    /// The number of pages.
    pub const fn pages(self) -> u64 {
        self.end - self.start
    }

    /// The size of the range.
    pub const fn size(self) -> ByteSize {
        ByteSize::from_pages(self.pages())
    }

    /// Each page in turn.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = Gfn> {
        (self.start..self.end).map(Gfn)
    }

    /// Whether `page` is in the range.
    pub const fn contains(self, page: Gfn) -> bool {
        self.start <= page.0 && page.0 < self.end
    }

    /// Whether all of `other` is in the range.
    pub const fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// The pages that are in both ranges.
    pub fn intersect(self, other: Self) -> Option<Self> {
        Self::between(self.start.max(other.start), self.end.min(other.end))
    }

    pub(crate) fn blocks(self) -> impl Iterator<Item = BlockId> {
        (self.start / BLOCK_PAGES..self.end.div_ceil(BLOCK_PAGES)).map(BlockId)
    }

    /// Cuts the range into pieces of `pages`; the last may be shorter.
    pub(crate) fn chunks(self, pages: u64) -> impl Iterator<Item = Self> {
        (self.start..self.end).step_by(pages as usize).map(move |start| Self::raw(start, self.end.min(start + pages)))
    }

    /// The parts of the range that `taken`, which is sorted and lies inside it, leaves free.
    pub(crate) fn gaps(self, taken: impl Iterator<Item = Self>) -> impl Iterator<Item = Self> {
        let mut from = self.start;
        taken
            .map(|range| (range.start, range.end))
            .chain([(self.end, self.end)])
            .filter_map(move |(start, end)| Self::between(std::mem::replace(&mut from, end), start))
    }
}

impl fmt::Display for PageRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.start(), self.end())
    }
}

impl fmt::Debug for PageRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The positions in `sorted`, whose ranges are disjoint, of those that overlap `range`.
pub(crate) fn overlapping(sorted: &[PageRange], range: PageRange) -> std::ops::Range<usize> {
    let first = sorted.partition_point(|other| other.end <= range.start);
    let count = sorted[first..].iter().take_while(|other| other.start < range.end).count();
    first..first + count
}

/// Names an arena, and with it the per-arena state that an operation uses.
///
/// Any thread may use any arena. Threads that use different ones share no cache line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ArenaId(pub usize);

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_checked_when_built() {
        let (at, page) = (Gpa::new(0x1fff), ByteSize::PAGE);
        assert_eq!(PageRange::covering(at, page), Ok(PageRange::raw(1, 3)));
        assert_eq!(PageRange::new(at, page), Err(RangeError::Unaligned(at, page)));
        assert_eq!(PageRange::covering(at, ByteSize::ZERO), Err(RangeError::Empty(at)));
        for high in [Gpa::new(u64::MAX), Gpa::new(1 << 52)] {
            assert_eq!(PageRange::covering(high, page), Err(RangeError::TooHigh(high, page)));
        }
    }

    #[test]
    fn sizes_print_without_hiding_a_difference() {
        let shown = |bytes| ByteSize::new(bytes).to_string();
        assert_eq!(shown(0), "0 B");
        assert_eq!(shown(4096), "4 KiB");
        assert_eq!(shown(3 << 19), "1.5 MiB");
        assert_eq!(shown(1026 << 20), "1026 MiB");
        assert_eq!(shown(8 << 30), "8 GiB");
    }
}
