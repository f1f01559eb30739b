//! Where a monitor has the pages of the file.

use std::ops::Range;

use super::{HandlerError, MappedRegion};
use crate::host::{BLOCK, PAGE};
use crate::{ByteSize, Gfn, Gpa, PageRange};

/// A [`MappedRegion`] that has been checked.
#[derive(Clone, Copy)]
pub(super) struct Placement {
    pub(super) pages: PageRange,
    address: usize,
    pub(super) page_bytes: usize,
}

impl Placement {
    fn new(region: &MappedRegion, file: ByteSize) -> Result<Self, &'static str> {
        let &MappedRegion { address, size, offset, page_size } = region;
        if ![ByteSize::PAGE, ByteSize::BLOCK].contains(&page_size) {
            return Err("has pages of neither 4 KiB nor 2 MiB");
        }
        if size == ByteSize::ZERO || !(address | size.bytes() | offset).is_multiple_of(page_size.bytes()) {
            return Err("is empty, or not aligned to its pages");
        }
        address.checked_add(size.bytes()).ok_or("ends past the last address")?;
        let pages = PageRange::new(Gpa::new(offset), size).ok().filter(|pages| pages.end().get() <= file.bytes());
        let pages = pages.ok_or("ends past the end of the memory file")?;
        Ok(Self { pages, address: address as usize, page_bytes: page_size.bytes() as usize })
    }

    pub(super) fn is_huge(self) -> bool {
        self.page_bytes == BLOCK
    }

    fn addresses(self) -> Range<usize> {
        self.address..self.address + self.pages.size().bytes() as usize
    }

    /// Of one of its pages.
    pub(super) fn address_of(self, page: Gfn) -> usize {
        self.address + (page.0 - self.pages.start) as usize * PAGE
    }

    pub(super) fn page_at(self, address: usize) -> Option<Gfn> {
        self.addresses().contains(&address).then(|| Gfn(self.pages.start + ((address - self.address) / PAGE) as u64))
    }

    /// What a discard of `addresses` takes from it: whole host pages only.
    pub(super) fn within(self, addresses: &Range<usize>) -> Option<PageRange> {
        let own = self.addresses();
        let [start, end] = [addresses.start, addresses.end].map(|at| at.clamp(own.start, own.end) - own.start);
        let page = |offset: usize| self.pages.start + (offset / PAGE) as u64;
        PageRange::between(page(start.next_multiple_of(self.page_bytes)), page(end - end % self.page_bytes))
    }
}

/// Checks a monitor's regions against each other, and against a file of this size.
pub(super) fn place(regions: &[MappedRegion], file: ByteSize) -> Result<Vec<Placement>, HandlerError> {
    let guest = regions.iter().fold(ByteSize::ZERO, |sum, region| sum.saturating_add(region.size));
    if guest != file {
        return Err(HandlerError::Size { guest: guest.bytes(), file: file.bytes() });
    }
    let mut placed = Vec::<Placement>::new();
    for region in regions {
        let refuse = |flaw| HandlerError::Region { address: region.address, flaw };
        let new = Placement::new(region, file).map_err(refuse)?;
        let shares_addresses = |old: &Placement| old.address < new.addresses().end && new.address < old.addresses().end;
        if placed.iter().any(|old| old.pages.intersect(new.pages).is_some() || shares_addresses(old)) {
            return Err(refuse("overlaps another"));
        }
        placed.push(new);
    }
    Ok(placed)
}
