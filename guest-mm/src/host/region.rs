//! A region of guest memory as the host maps it.

use vm_memory::{
    GuestAddress, GuestMemoryError, GuestMemoryRegion, GuestMemoryRegionBytes, GuestMemoryResult, MemoryRegionAddress,
    VolatileSlice,
};

use super::mapping::{Mapping, PAGE, Span};
use crate::{Gfn, PageRange};

/// The host mapping of one [`Region`](crate::Region), plugged or not: what a KVM memory slot names.
#[derive(Debug)]
pub struct HostRegion {
    pub(crate) range: PageRange,
    pub(crate) mapping: Mapping,
}

impl HostRegion {
    /// The guest pages that it maps.
    pub fn range(&self) -> PageRange {
        self.range
    }

    /// The host address of its first page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.all().as_ptr()
    }

    pub(crate) fn span(&self, pages: PageRange) -> Span<'_> {
        let offset = (pages.start - self.range.start) as usize * PAGE;
        self.mapping.all().part(offset, pages.pages() as usize * PAGE)
    }

    pub(crate) fn page_at(&self, host_address: usize) -> Option<Gfn> {
        let index = (host_address.checked_sub(self.mapping.all().address())? / PAGE) as u64;
        (index < self.range.pages()).then_some(Gfn(self.range.start + index))
    }
}

impl GuestMemoryRegion for HostRegion {
    type B = ();

    fn len(&self) -> u64 {
        self.range.size().bytes()
    }

    fn start_addr(&self) -> GuestAddress {
        self.range.start().into()
    }

    fn bitmap(&self) {}

    fn get_host_address(&self, at: MemoryRegionAddress) -> GuestMemoryResult<*mut u8> {
        let at = self.check_address(at).ok_or(GuestMemoryError::InvalidBackendAddress)?;
        Ok(self.mapping.all().after(at.0 as usize).as_ptr())
    }

    fn get_slice(&self, at: MemoryRegionAddress, count: usize) -> GuestMemoryResult<VolatileSlice<'_>> {
        Ok(self.mapping.all().volatile().subslice(at.0 as usize, count)?)
    }
}

impl GuestMemoryRegionBytes for HostRegion {}
