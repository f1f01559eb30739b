//! Files that the guest has in its address space beside its memory.
//!
//! They lie in one window, whose mapping lasts as long as the space. So a slice of it stays mapped when its file goes.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use vm_memory::GuestRegionCollection;

use crate::error::host_call;
use crate::host::{Mapping, PAGE, Protection, Span};
use crate::{Error, FileRegion, HostRegion, PageRange};

pub(crate) struct FileRegions {
    window: Option<PageRange>,
    /// Of the window, from the first file on.
    memory: OnceLock<GuestRegionCollection<HostRegion>>,
    /// Each with whether it is writable.
    files: RwLock<Vec<(PageRange, bool)>>,
}

fn map(span: Span<'_>, FileRegion { file, is_writable, .. }: &FileRegion) -> io::Result<()> {
    let held = file.metadata()?.len().min(span.len() as u64) as usize;
    let protection = if *is_writable { Protection::ReadWrite } else { Protection::Read };
    span.protect(protection)?;
    span.part(0, held.next_multiple_of(PAGE)).share_file(file, protection)
}

impl FileRegions {
    pub(super) fn new(window: Option<PageRange>) -> Self {
        Self { window, memory: OnceLock::new(), files: RwLock::default() }
    }

    #[inline]
    pub(crate) fn memory(&self) -> Option<&GuestRegionCollection<HostRegion>> {
        self.memory.get()
    }

    fn span(&self, range: PageRange) -> Span<'_> {
        let region = self.memory().and_then(|memory| vm_memory::GuestMemoryBackend::iter(memory).next());
        region.expect("the window is mapped").span(range)
    }

    pub(crate) fn add(&self, region: &FileRegion) -> Result<*mut u8, Error> {
        let (mut files, range) = (self.files.write(), region.range);
        let is_free =
            |window: &PageRange| window.covers(range) && files.iter().all(|it| it.0.intersect(range).is_none());
        let refusal = || Error::Config(format!("{range} is no free part of the window for files"));
        let window = self.window.filter(is_free).ok_or_else(refusal)?;
        if self.memory().is_none() {
            let mapping = Mapping::closed(window.size().bytes() as usize).map_err(host_call("reserve", window))?;
            let host = Arc::new(HostRegion { range: window, mapping });
            self.memory.get_or_init(|| GuestRegionCollection::from_arc_regions(vec![host]).expect("there is one"));
        }
        let span = self.span(range);
        map(span, region).inspect_err(|_| _ = span.map_closed()).map_err(host_call("map the file for", range))?;
        files.push((range, region.is_writable));
        Ok(span.as_ptr())
    }

    pub(crate) fn remove(&self, range: PageRange) -> Result<(), Error> {
        let mut files = self.files.write();
        let refusal = || Error::Config(format!("no file lies at {range}"));
        let place = files.iter().position(|file| file.0 == range).ok_or_else(refusal)?;
        self.span(range).map_closed().map_err(host_call("unmap the file at", range))?;
        files.remove(place);
        Ok(())
    }

    /// Whether `pages` are writable, if one file has all of those.
    #[inline]
    pub(crate) fn is_writable(&self, pages: PageRange) -> Option<bool> {
        self.window.filter(|window| window.covers(pages))?;
        self.files.read().iter().find(|(range, _)| range.covers(pages)).map(|&(_, is_writable)| is_writable)
    }
}
