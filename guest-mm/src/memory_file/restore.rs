//! What an address space starts from.

use std::fs::File;
use std::sync::Arc;

use super::{FileLayout, Image};
use crate::{Manifest, Region};

/// What an address space starts from, if it is not empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restore {
    /// As the save returned it.
    pub manifest: Arc<Manifest>,
    /// The memory file. The space trusts it, so check it with [`Manifest::verify`], and call
    /// [`AddressSpace::replace_memory_file`](crate::AddressSpace::replace_memory_file) before it may change.
    /// With [`Paging::External`](crate::Paging::External) the handler has it instead.
    pub file: Option<Arc<File>>,
    /// Fills one page for each fault and notes it, until
    /// [`AddressSpace::finish_recording`](crate::AddressSpace::finish_recording). Needs [`Paging::Managed`](crate::Paging::Managed).
    pub record: bool,
}

impl Restore {
    /// Without recording.
    pub fn new(manifest: Arc<Manifest>, file: Option<Arc<File>>) -> Self {
        Self { manifest, file, record: false }
    }

    pub(crate) fn image(&self, regions: &[Region]) -> Option<Image> {
        Some(Image::new(self.file.clone()?, FileLayout::of(regions), self.manifest.data.clone()))
    }
}
