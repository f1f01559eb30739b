//! Writing a capture to a memory file, whole or as a diff.

use std::collections::BTreeMap;
use std::fs::File;

use super::manifest::{checksum, to_write};
use super::{Capture, FileLayout};
use crate::addr::BlockId;
use crate::host::{BLOCK, PAGE};
use crate::table::Mask;
use crate::{ByteSize, Error, Gfn, Manifest, PageSet};

/// The witnesses that each save adds, and the most that are kept.
const NEW_WITNESSES: usize = 8;
const WITNESSES: usize = 32;

fn page_of(bytes: &[u8], offset: usize) -> &[u8] {
    &bytes[offset * PAGE..][..PAGE]
}

/// Those of the pages of `mask` that are not all zeros.
pub(crate) fn nonzero(bytes: &[u8], mask: Mask) -> Mask {
    let mut found = Mask::NONE;
    mask.runs().flatten().filter(|&offset| page_of(bytes, offset) != [0; PAGE]).for_each(|offset| found.insert(offset));
    found
}

struct Writer<'a> {
    file: &'a File,
    layout: FileLayout,
    bytes: Vec<u8>,
    /// Each block's data, and its checksum.
    blocks: BTreeMap<BlockId, (Mask, u32)>,
    /// Those of earlier saves, kept current.
    witnesses: Vec<(Gfn, u32)>,
    /// The last page that was written in each block.
    candidates: BTreeMap<Gfn, u32>,
}

impl Writer<'_> {
    /// `bytes` holds the pages that were `read`. The others are zeros.
    fn write(&mut self, block: BlockId, read: Mask, dirty: Mask) -> Result<(), Error> {
        let (data, before) = (nonzero(&self.bytes, read), self.blocks.remove(&block).unwrap_or_default().0);
        (before & !read).runs().for_each(|run| self.bytes[run.start * PAGE..run.end * PAGE].fill(0));
        let changed = to_write(before, data, dirty);
        self.layout.write_block(self.file, block, changed, &self.bytes).map_err(Error::Output)?;
        let sum = |page: Gfn| crc32fast::hash(page_of(&self.bytes, page.offset()));
        let outdated =
            self.witnesses.iter_mut().filter(|(page, _)| page.block() == block && changed.has(page.offset()));
        outdated.for_each(|witness| witness.1 = sum(witness.0));
        self.candidates.extend(changed.ranges(block).last().map(|run| Gfn(run.end - 1)).map(|page| (page, sum(page))));
        self.blocks.extend(data.any().then(|| (block, (data, checksum(&self.bytes, data)))));
        Ok(())
    }

    /// The new witnesses are spread from the first write to the last, which a merge that stops short lacks.
    fn finish(mut self, mut manifest: Manifest) -> Manifest {
        let (last, step) = (self.candidates.pop_last(), self.candidates.len().div_ceil(NEW_WITNESSES - 1).max(1));
        let new = Vec::from_iter(self.candidates.into_iter().step_by(step).chain(last));
        self.witnesses.retain(|old| !new.contains(old));
        manifest.witnesses = new.into_iter().chain(self.witnesses).take(WITNESSES).collect();
        for (block, (data, sum)) in self.blocks {
            manifest.data.add(block, data);
            manifest.checksums.push(sum);
        }
        manifest
    }
}

impl Capture<'_> {
    /// The length of a memory file.
    pub fn file_size(&self) -> ByteSize {
        FileLayout::of(&self.core.layout.regions).size()
    }

    /// Writes every page that is not all zeros into `file`, which must read as zeros and is not flushed.
    /// `progress` hears how much of [`Self::size`] is done.
    ///
    /// # Errors
    /// After [`Error::Output`] the guest is unharmed.
    pub fn write(self, file: &File, progress: impl FnMut(ByteSize)) -> Result<Manifest, Error> {
        self.write_diff(file, &Manifest::default(), None, progress)
    }

    /// Writes only what differs from `base`, which is the manifest of an earlier save, or the one
    /// that the space was restored from. Laid over that save's file, the writes give a full one.
    ///
    /// `dirty` is all that [`AddressSpace::take_dirty`](crate::AddressSpace::take_dirty) has given
    /// since `base`. Without it, every page counts as changed.
    pub fn write_diff(
        mut self,
        file: &File,
        base: &Manifest,
        dirty: Option<&PageSet>,
        mut progress: impl FnMut(ByteSize),
    ) -> Result<Manifest, Error> {
        let blocks = base.data.blocks().zip(&base.checksums).map(|((block, data), &sum)| (block, (data, sum)));
        let mut writer = Writer {
            file,
            layout: FileLayout::of(&self.core.layout.regions),
            bytes: vec![0; BLOCK],
            blocks: blocks.collect(),
            witnesses: base.witnesses.clone(),
            candidates: BTreeMap::new(),
        };
        let emptied = Vec::from_iter(base.data.blocks().filter(|&(block, _)| !self.pages_of(block).any()));
        let mut done = 0;
        while let Some(block) = self.next() {
            let (pages, dirty) = (self.pages_of(block), dirty.map_or(Mask::ALL, |dirty| dirty.of(block)));
            if (dirty | base.data.of(block) & !pages).any() {
                self.read(block, &mut writer.bytes)?;
                writer.write(block, pages, dirty)?;
            } else {
                self.pass(block)?;
            }
            done += pages.count();
            progress(ByteSize::from_pages(done));
        }
        emptied.into_iter().try_for_each(|(block, _)| writer.write(block, Mask::NONE, Mask::NONE))?;
        Ok(writer.finish(std::mem::take(&mut self.map)))
    }
}
