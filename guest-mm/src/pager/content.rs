//! What an absent page is filled with.

use super::Pager;
use crate::extents::Entry;
use crate::source::SourceRef;
use crate::table::{Mask, Pages};
use crate::{Gfn, Paging};

pub(super) enum Content<'c> {
    Zeros,
    /// A copy of the memory file, which may go into huge frames.
    Image,
    /// The shared image's own pages, those of this mask. They lie in a single block.
    Shared(Mask),
    /// A copy of this. The pages lie in a single block.
    Source(SourceRef<'c>),
}

impl Content<'_> {
    pub(super) fn fits_frames(&self) -> bool {
        matches!(self, Self::Zeros | Self::Image)
    }
}

impl<'c> Pager<'c> {
    /// For a page of `entry`, with the pages of its block that one fill can serve with it. Call it under
    /// the block's lock. `None` if the source has just been replaced.
    pub(super) fn content(&self, page: Gfn, entry: Entry, pages: &Pages) -> Option<(Content<'c>, Mask)> {
        let (core, offset) = (self.core, page.offset());
        let (is_resident, protected) = (pages.resident.has(offset), pages.protected);
        let alike = if protected.has(offset) { protected } else { !protected };
        let data = || core.image.as_ref().map_or(Mask::NONE, |image| image.data.of(page.block()));
        Some(match entry.source {
            // The host may unmap a shared page at any time, and no private one.
            source if core.host.paging == Paging::SharedImage && (source.is_some() || is_resident) => match data() {
                data if data.has(offset) => (Content::Shared(data), alike & data),
                data => (Content::Zeros, alike & !data),
            },
            // A resident page has had its source's bytes. If it faults again, it was all zeros.
            Some(_) if is_resident => (Content::Zeros, alike),
            Some(_) if core.is_image(entry) => (Content::Image, alike),
            Some(source) => (Content::Source(core.sources.try_get(self.arena, source)?), alike),
            None => (Content::Zeros, alike),
        })
    }
}
