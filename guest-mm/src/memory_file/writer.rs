//! Writing a capture to a memory file, whole or as a diff.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;

use super::FileLayout;
use super::frames::Compressor;
use super::manifest::{checksum, to_write};
use crate::addr::BlockId;
use crate::host::{BLOCK, PAGE};
use crate::mask::Mask;
use crate::{BlockPages, Gfn, Manifest, PageSet, Sink};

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

/// Those in which two blocks' worth of bytes differ.
pub(crate) fn differing(one: &[u8], other: &[u8], mask: Mask) -> Mask {
    let (mut found, differs) = (Mask::NONE, |&offset: &usize| page_of(one, offset) != page_of(other, offset));
    mask.runs().flatten().filter(differs).for_each(|offset| found.insert(offset));
    found
}

/// How pages reach the file.
enum Output {
    Raw,
    Compressed(Compressor),
    /// They are there already.
    None,
}

/// Writes what differs from an earlier save, which for a full file is one of nothing.
pub(crate) struct Writer<'a> {
    file: &'a File,
    layout: FileLayout,
    output: Output,
    /// What may have changed since that save. `None` for all.
    dirty: Option<&'a PageSet>,
    /// Each block's data, and its checksum.
    blocks: BTreeMap<BlockId, (Mask, u32)>,
    /// The blocks that had data, and that the capture has not offered so far.
    emptied: BTreeSet<BlockId>,
    /// Those of earlier saves, kept current.
    witnesses: Vec<(Gfn, u32)>,
    /// The last page that was written in each block.
    candidates: BTreeMap<Gfn, u32>,
}

impl Sink for Writer<'_> {
    fn wants(&mut self, BlockPages { block, mask }: BlockPages) -> bool {
        self.emptied.remove(&block);
        let before = self.blocks.get(&block).map_or(Mask::NONE, |earlier| earlier.0);
        (self.dirty_in(block) | before & !mask).any()
    }

    fn take(&mut self, BlockPages { block, mask }: BlockPages, bytes: &mut [u8]) -> io::Result<()> {
        let data = nonzero(bytes, mask);
        let (before, _) = self.blocks.remove(&block).unwrap_or_default();
        (before & !mask).runs().for_each(|run| bytes[run.start * PAGE..run.end * PAGE].fill(0));
        let changed = to_write(before, data, self.dirty_in(block));
        match &mut self.output {
            Output::Raw => self.layout.write_block(self.file, block, changed, bytes)?,
            Output::Compressed(compressor) => compressor.write(self.file, block, changed, bytes)?,
            Output::None => {}
        }
        let sum = |page: Gfn| crc32fast::hash(page_of(bytes, page.offset()));
        let outdated =
            self.witnesses.iter_mut().filter(|(page, _)| page.block() == block && changed.has(page.offset()));
        outdated.for_each(|witness| witness.1 = sum(witness.0));
        self.candidates.extend(changed.ranges(block).last().map(|run| Gfn(run.end - 1)).map(|page| (page, sum(page))));
        self.blocks.extend(data.any().then(|| (block, (data, checksum(bytes, data)))));
        Ok(())
    }
}

impl<'a> Writer<'a> {
    pub(crate) fn new(file: &'a File, layout: FileLayout, base: &Manifest, dirty: Option<&'a PageSet>) -> Self {
        let blocks = base.data.blocks().zip(&base.checksums).map(|((block, data), &sum)| (block, (data, sum)));
        Self {
            file,
            layout,
            output: Output::Raw,
            dirty,
            blocks: blocks.collect(),
            emptied: base.data.blocks().map(|(block, _)| block).collect(),
            witnesses: base.witnesses.clone(),
            candidates: BTreeMap::new(),
        }
    }

    /// For a full file.
    pub(crate) fn compressing(self) -> Self {
        Self { output: Output::Compressed(Compressor::new()), ..self }
    }

    /// For a file that is whole, and lacks only its manifest.
    pub(crate) fn only_describing(self) -> Self {
        Self { output: Output::None, ..self }
    }

    fn dirty_in(&self, block: BlockId) -> Mask {
        self.dirty.map_or(Mask::ALL, |dirty| dirty.of(block))
    }

    /// Adds what the file holds to `manifest`.
    pub(crate) fn finish(mut self, mut manifest: Manifest) -> io::Result<Manifest> {
        let mut zeros = vec![0; BLOCK];
        for block in std::mem::take(&mut self.emptied) {
            self.take(BlockPages { block, mask: Mask::NONE }, &mut zeros)?;
        }
        // The new witnesses are spread from the first write to the last, which a merge that stops short lacks.
        let last = self.candidates.pop_last();
        let step = self.candidates.len().div_ceil(NEW_WITNESSES - 1).max(1);
        let new = Vec::from_iter(self.candidates.into_iter().step_by(step).chain(last));
        self.witnesses.retain(|old| !new.contains(old));
        manifest.witnesses = new.into_iter().chain(self.witnesses).take(WITNESSES).collect();
        for (block, (data, sum)) in self.blocks {
            manifest.data.add(block, data);
            manifest.checksums.push(sum);
        }
        if let Output::Compressed(compressor) = self.output {
            manifest.frames = Some(compressor.finish(self.file)?);
        }
        Ok(manifest)
    }
}
