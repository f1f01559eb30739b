//! Files that the guest has in its address space beside its memory.

use std::sync::Arc;

use vm_memory::GuestRegionCollection;

use crate::error::host_call;
use crate::host::{Mapping, PAGE, Protection};
use crate::{Error, FileRegion, HostRegion, PageRange};

pub(crate) struct FileRegions {
    pub(crate) memory: GuestRegionCollection<HostRegion>,
    /// Ascending, each with whether it is writable.
    regions: Vec<(Arc<HostRegion>, bool)>,
}

fn map(&FileRegion { range, ref file, is_writable }: &FileRegion) -> std::io::Result<HostRegion> {
    let mapping = Mapping::new(range.size().bytes() as usize)?;
    let held = file.metadata()?.len().min(range.size().bytes()) as usize;
    let protection = if is_writable { Protection::ReadWrite } else { Protection::Read };
    mapping.all().protect(protection)?;
    mapping.all().part(0, held.next_multiple_of(PAGE)).share_file(file, protection)?;
    Ok(HostRegion { range, mapping })
}

impl FileRegions {
    pub(super) fn new(files: &[FileRegion]) -> Result<Self, Error> {
        let map =
            |it: &FileRegion| Ok((Arc::new(map(it).map_err(host_call("map the file for", it.range))?), it.is_writable));
        let regions = files.iter().map(map).collect::<Result<Vec<_>, Error>>()?;
        // It refuses only an empty list, since they were validated.
        let memory = GuestRegionCollection::from_arc_regions(regions.iter().map(|it| it.0.clone()).collect());
        Ok(Self { memory: memory.unwrap_or_default(), regions })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&HostRegion, bool)> {
        self.regions.iter().map(|(region, is_writable)| (&**region, *is_writable))
    }

    /// Whether `pages` are writable, if one of them has all of those.
    #[inline]
    pub(crate) fn is_writable(&self, pages: PageRange) -> Option<bool> {
        self.iter().find(|(region, _)| region.range.covers(pages)).map(|(_, is_writable)| is_writable)
    }
}
