//! Moving a restored address space from its memory file to a copy.

use std::fs::File;
use std::sync::Arc;

use super::Image;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, BLOCK, PAGE};
use crate::space::Core;
use crate::table::Mask;
use crate::{AddressSpace, Error, Paging};

impl AddressSpace {
    /// Goes on from `copy`, which must equal the memory file of the restore. That file may change or shrink
    /// afterwards. Nobody may touch guest memory during the call, and the contents stay as they are.
    ///
    /// # Errors
    /// After [`Error::Host`] memory may have been lost, and the guest must not run again.
    pub fn replace_memory_file(&self, copy: Arc<File>) -> Result<(), Error> {
        let core = &*self.core;
        let image = core.image.as_ref().filter(|_| matches!(core.host.paging, Paging::Managed | Paging::File));
        let image = image.ok_or(Error::Unsupported("the memory was not restored from a memory file"))?;
        image.replace(copy);
        if core.managed() {
            return Ok(());
        }
        let (_all, _no_drain) = (core.modes.global_write(), core.shootdowns.hold_drains());
        let mut buffers = [(); 2].map(|()| vec![0; BLOCK]);
        let mut blocks = core.layout.regions.iter().flat_map(|region| region.range.blocks());
        blocks.try_for_each(|block| remap(core, image, block, &mut buffers))
    }
}

/// A page that the guest has written must move too, since truncating a file also drops the private copies of its pages.
fn remap(core: &Core, image: &Image, block: BlockId, [held, saved]: &mut [Vec<u8>; 2]) -> Result<(), Error> {
    let (pages, touched) = (core.host.clip(block), core.host.touched(block)?);
    let (span, file) = (core.host.span(pages), image.file());
    for run in touched.runs() {
        let part = &mut held[run.start * PAGE..run.end * PAGE];
        span.after(run.start * PAGE).volatile().copy_to(part);
    }
    image.layout.read_block(&file, block, touched, saved).map_err(host_call("read the image of", pages))?;
    span.map_file(&file, image.layout.offset(pages.first())).map_err(host_call("map", pages))?;
    // As for the mapping that this replaces, with whose other blocks it must merge again.
    let _ = span.advise(Advice::SmallPages);

    let mut written = Mask::NONE;
    let differs = |&page: &usize| held[page * PAGE..][..PAGE] != saved[page * PAGE..][..PAGE];
    touched.runs().flatten().filter(differs).for_each(|page| written.insert(page));
    for run in written.runs() {
        span.after(run.start * PAGE).volatile().copy_from(&held[run.start * PAGE..run.end * PAGE]);
    }
    Ok(())
}
