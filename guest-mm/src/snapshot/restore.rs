//! Building an address space as a save found it.

use std::fs::File;
use std::sync::Arc;

use super::{FileLayout, Image};
use crate::extents::Entry;
use crate::space::Core;
use crate::{Arena, ArenaId, Config, Error, Extent, Manifest, PageSize, Paging};

/// What an address space starts from, if it is not empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restore {
    /// As the save returned it.
    pub manifest: Arc<Manifest>,
    /// The memory file. The space trusts it, so check it with [`Manifest::verify`], and call
    /// [`AddressSpace::replace_memory_file`](crate::AddressSpace::replace_memory_file) before it may change.
    /// With [`Paging::External`] the handler has it instead.
    pub file: Option<Arc<File>>,
    /// Fills one page for each fault and notes it, until
    /// [`AddressSpace::finish_recording`](crate::AddressSpace::finish_recording). Needs [`Paging::Managed`].
    pub record: bool,
}

impl Restore {
    /// Without recording.
    pub fn new(manifest: Arc<Manifest>, file: Option<Arc<File>>) -> Self {
        Self { manifest, file, record: false }
    }
}

impl Config {
    pub(crate) fn validate_restore(&self) -> Result<(), Error> {
        let (restore, refuse) = (self.restore.as_ref(), |flaw| Err(Error::Unsupported(flaw)));
        restore.map(|restore| restore.manifest.check(&self.regions)).transpose()?;
        let (has_file, records) = restore.map_or((false, false), |restore| (restore.file.is_some(), restore.record));
        match self.paging {
            Some(Paging::External) if restore.is_none() || has_file => {
                refuse("external paging needs a manifest, and no file")
            }
            Some(Paging::File | Paging::SharedImage) if !has_file => refuse("this paging mode needs a memory file"),
            paging if restore.is_some() && !has_file && paging != Some(Paging::External) => {
                refuse("a restore needs a memory file, or external paging")
            }
            paging if records && paging != Some(Paging::Managed) => {
                refuse("recording a working set needs managed paging")
            }
            _ if has_file && self.page_size == PageSize::Hugetlb => {
                refuse("a memory file cannot back hugetlb pages: use a handler, or other pages")
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn image(&self) -> Option<Arc<Image>> {
        let restore = self.restore.as_ref()?;
        let (file, layout) = (restore.file.clone()?, FileLayout::of(&self.regions));
        Some(Arc::new(Image::new(file, layout, restore.manifest.data.clone())))
    }
}

impl Core {
    pub(crate) fn is_image(&self, entry: Entry) -> bool {
        entry.source.is_some() && entry.source == self.image_source
    }

    /// On a space that is wholly unplugged. It touches no guest memory.
    pub(crate) fn restore(&self, manifest: &Manifest) -> Result<(), Error> {
        let arena = Arena::new(self, ArenaId(0));
        for &(range, extent) in &manifest.extents {
            let mut cursor = arena.lock(range)?;
            cursor.plug_with(range, self.image_source)?;
            if extent == Extent::ReadOnly {
                cursor.protect(range)?;
            }
        }
        manifest.ballooned.blocks().for_each(|(block, mask)| arena.restore_balloon(block, mask));
        self.dirty.iter().for_each(|dirty| drop(dirty.take()));
        Ok(())
    }
}
