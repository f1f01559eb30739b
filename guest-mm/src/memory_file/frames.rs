//! A compressed memory file, of which any part can be read by itself.
//!
//! The data of each 64 KiB of guest memory is one *frame*: its pages that are not zeros, side by side, as one LZ4 block. A
//! frame that would not shrink is stored as it is. The [`Manifest`] says where each lies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::PAGE;
use crate::mask::Mask;
use crate::{Gfn, PageSet};

const FRAME_PAGES: usize = 16;
/// What lies before is left to the owner of the file.
const FIRST_FRAME: u64 = 1 << 20;

/// Where one lies in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Of its first byte.
    pub offset: u64,
    /// As it is stored.
    pub length: u32,
}

/// The pages of each frame of a block that has this `data`.
fn parts(data: Mask) -> impl Iterator<Item = Mask> {
    let starts = (0..BLOCK_PAGES as usize).step_by(FRAME_PAGES);
    starts.map(move |start| data & Mask::span(start..start + FRAME_PAGES)).filter(Mask::any)
}

fn bytes_of(pages: Range<usize>) -> Range<usize> {
    pages.start * PAGE..pages.end * PAGE
}

/// Whether `frames` could be those of `data`.
pub(super) fn fit(frames: &[Frame], data: &PageSet) -> bool {
    let sizes = || data.blocks().flat_map(|(_, data)| parts(data)).map(|part| part.count() * PAGE as u64);
    let fits = |(frame, size): (&Frame, u64)| u64::from(frame.length) <= size && frame.offset <= i64::MAX as u64 / 2;
    frames.len() == sizes().count() && frames.iter().zip(sizes()).all(fits)
}

/// The length of a file that has these.
pub(super) fn file_size(frames: &[Frame]) -> u64 {
    let ends = frames.iter().map(|frame| frame.offset + u64::from(frame.length));
    ends.fold(FIRST_FRAME, u64::max).next_multiple_of(PAGE as u64)
}

/// The frames of a file, by block.
#[derive(Debug)]
pub(crate) struct Frames(BTreeMap<BlockId, (Mask, Box<[Frame]>)>);

impl Frames {
    /// They must [`fit`].
    pub(super) fn new(mut frames: &[Frame], data: &PageSet) -> Self {
        let mut take = |data| frames.split_off(..parts(data).count()).expect("they were checked").into();
        Self(data.blocks().map(|(block, data)| (block, (data, take(data)))).collect())
    }

    /// Gives `take` each page of `mask` that has data, with its place in its block.
    pub(super) fn read(
        &self,
        file: &File,
        block: BlockId,
        mask: Mask,
        mut take: impl FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        let Some((data, frames)) = self.0.get(&block) else { return Ok(()) };
        let (mut stored, mut expanded) = (Vec::new(), Vec::new());
        for (part, frame) in parts(*data).zip(frames).filter(|(part, _)| (*part & mask).any()) {
            let size = part.count() as usize * PAGE;
            stored.resize(frame.length as usize, 0);
            file.read_exact_at(&mut stored, frame.offset)?;
            let pages = if stored.len() == size {
                &stored
            } else {
                expanded.resize(size, 0);
                if lz4_flex::block::decompress_into(&stored, &mut expanded).ok() != Some(size) {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                &expanded
            };
            let wanted = part.runs().flatten().zip(pages.chunks(PAGE)).filter(|(place, _)| mask.has(*place));
            wanted.for_each(|(place, page)| take(place, page));
        }
        Ok(())
    }
}

/// Appends the frames of blocks, which come in any order.
pub(super) struct Compressor {
    frames: BTreeMap<Gfn, Frame>,
    end: u64,
}

impl Compressor {
    pub(super) fn new() -> Self {
        Self { frames: BTreeMap::new(), end: FIRST_FRAME }
    }

    /// The pages of `data` lie at their places in a block's worth of `bytes`.
    pub(super) fn write(&mut self, file: &File, block: BlockId, data: Mask, bytes: &[u8]) -> io::Result<()> {
        let (mut pages, mut stored) = (Vec::new(), Vec::new());
        for part in parts(data) {
            pages.clear();
            part.runs().for_each(|run| pages.extend_from_slice(&bytes[bytes_of(run)]));
            let compressed = lz4_flex::block::compress(&pages);
            let frame = if compressed.len() < pages.len() { &compressed } else { &pages };
            let first = part.ranges(block).next().expect("a frame has pages").first();
            self.frames.insert(first, Frame { offset: self.end + stored.len() as u64, length: frame.len() as u32 });
            stored.extend_from_slice(frame);
        }
        file.write_all_at(&stored, self.end).map(|()| self.end += stored.len() as u64)
    }

    pub(super) fn finish(self, file: &File) -> io::Result<Vec<Frame>> {
        let frames = Vec::from_iter(self.frames.into_values());
        file.set_len(file_size(&frames)).map(|()| frames)
    }
}
