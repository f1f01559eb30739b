//! What an address space starts from.

use std::fs::File;
use std::sync::Arc;

use super::{Encoding, FileLayout, Image, Layers};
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
    /// If there are any, the file is the lowest of them.
    layers: Option<Layers>,
}

impl Restore {
    /// Without recording.
    pub fn new(manifest: Arc<Manifest>, file: Option<Arc<File>>) -> Self {
        Self { manifest, file, record: false, layers: None }
    }

    /// A clone's. Only with [`Paging::SharedImage`](crate::Paging::SharedImage) does it start before they are whole.
    pub fn on_layers(manifest: Arc<Manifest>, layers: Layers) -> Self {
        Self { manifest, file: layers.0.first().map(|lowest| lowest.file.clone()), record: false, layers: Some(layers) }
    }

    pub(crate) fn has_layers(&self) -> bool {
        self.layers.is_some()
    }

    pub(crate) fn image(&self, regions: &[Region]) -> Option<Image> {
        let file = self.file.clone()?;
        let encoding = match (&self.layers, self.manifest.frames_by_block()) {
            (Some(layers), _) => Encoding::Layered(layers.clone()),
            (_, Some(frames)) => Encoding::Compressed(Arc::downgrade(&file), frames),
            _ => Encoding::Raw,
        };
        Some(Image::new(file, FileLayout::of(regions), self.manifest.data.clone(), encoding))
    }
}
