//! Telling a guest's own pages from those of an image that it shares.

use super::Backing;
use crate::Error;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{PAGE, Pagemap, Wanted, install};
use crate::mask::Mask;

impl Backing {
    fn found(&self, block: BlockId, wanted: Wanted) -> Result<Mask, Error> {
        let (pages, mut mask) = (self.clip(block), Mask::NONE);
        let result = Pagemap::get().map(|map| map.for_each(self.span(pages), wanted, |page| mask.insert(page)));
        result.expect("the caller has made sure of it").map(|()| mask).map_err(host_call("inspect", pages))
    }

    /// The pages of `block` that the host has mapped from a file just now, as far as it tells.
    pub(crate) fn of_a_file(&self, block: BlockId) -> Result<Mask, Error> {
        if self.shared.has_pagemap { self.found(block, Wanted::OfAFile) } else { Ok(Mask::NONE) }
    }

    /// Whether it is a private mapping of an image, of which the host tells what has been copied.
    pub(crate) fn maps_an_image(&self) -> bool {
        self.mode().maps_a_file() && self.shared.has_pagemap
    }

    /// Those of `mask` that are copies in memory, and without which the mapping would show what the image has there.
    pub(crate) fn copies(&self, block: BlockId, mask: Mask) -> Result<Mask, Error> {
        let Some(image) = self.image().filter(|_| self.maps_an_image()) else { return Ok(Mask::NONE) };
        // Only a plain file's holes are the image's zeros. A pager fills those, and a higher layer may have made them.
        let shown = if image.layers().is_none() && !self.is_trapped() { mask } else { mask & image.mappable(block) };
        if shown.any() { Ok(shown & self.found(block, Wanted::Copied)?) } else { Ok(Mask::NONE) }
    }

    /// Those of `claimed`, which are resident and write-protected, that are still the shared image's.
    pub(crate) fn unwritten(&self, block: BlockId, claimed: Mask) -> Result<Mask, Error> {
        let mappable = claimed & self.shared_pages(block).unwrap_or(Mask::NONE);
        if !mappable.any() {
            return Ok(Mask::NONE);
        }
        let mut written = mappable & self.found(block, Wanted::Private)?;
        // The page map shows the protection of an unmapped page as it does a page in swap. Only the first can be mapped over.
        for offset in (written & !self.found(block, Wanted::Mapped)?).runs().flatten() {
            let page = block.page(offset);
            let map = |_, _| self.uffd(page).map_cached(self.span(page.range()), true);
            if !install(PAGE, PAGE, map).map_err(host_call("map the image of", page.range()))? {
                written &= !Mask::of(block, page.range());
            }
        }
        Ok(mappable & !written)
    }
}
