//! Which pages may have changed since they were last asked for.

use std::sync::OnceLock;
// Relaxed throughout: the owner asks once it has brought every writer to rest, which orders them.
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::mask::Mask;
use crate::{PageRange, PageSet};

/// Blocks whose bits are allocated together: 128 MiB of guest memory in 4 KiB.
const CHUNK_BLOCKS: u64 = 64;

type Chunk = [[AtomicU64; Mask::WORDS]; CHUNK_BLOCKS as usize];

pub(crate) struct DirtyLog {
    is_on: AtomicBool,
    /// They come with its first start.
    chunks: OnceLock<Box<[OnceLock<Box<Chunk>>]>>,
    chunk_count: u64,
}

impl DirtyLog {
    /// For the pages of `extent` and below.
    pub(crate) fn new(extent: PageRange, is_on: bool) -> Self {
        let chunk_count = extent.end.div_ceil(CHUNK_BLOCKS * BLOCK_PAGES);
        let log = Self { is_on: AtomicBool::new(false), chunks: OnceLock::new(), chunk_count };
        log.switch(is_on);
        log
    }

    pub(crate) fn switch(&self, on: bool) {
        if on {
            self.chunks.get_or_init(|| (0..self.chunk_count).map(|_| OnceLock::new()).collect());
        }
        self.is_on.store(on, Relaxed);
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    #[inline]
    pub(crate) fn mark(&self, range: PageRange) {
        if self.is_on() {
            Mask::per_block(range).for_each(|(block, mask)| self.mark_block(block, mask));
        }
    }

    pub(crate) fn mark_block(&self, block: BlockId, mask: Mask) {
        let chunks = self.chunks.get().filter(|_| self.is_on());
        let Some(chunk) = chunks.and_then(|chunks| chunks.get((block.0 / CHUNK_BLOCKS) as usize)) else { return };
        let chunk = chunk.get_or_init(|| Box::new(std::array::from_fn(|_| Default::default())));
        for (word, bits) in chunk[(block.0 % CHUNK_BLOCKS) as usize].iter().zip(mask.words()) {
            if word.load(Relaxed) & bits != bits {
                word.fetch_or(bits, Relaxed);
            }
        }
    }

    pub(crate) fn take(&self) -> PageSet {
        let mut set = PageSet::default();
        for (index, chunk) in
            (0..).zip(self.chunks.get().into_iter().flatten()).filter_map(|(index, chunk)| Some((index, chunk.get()?)))
        {
            for (block, words) in (index * CHUNK_BLOCKS..).map(BlockId).zip(chunk.iter()) {
                set.add(block, Mask::from_words(words.each_ref().map(|word| word.swap(0, Relaxed))));
            }
        }
        set
    }
}
