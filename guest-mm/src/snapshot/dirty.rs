//! Which pages may have changed since they were last asked for.

use std::sync::OnceLock;
// Relaxed throughout: the owner asks once it has brought every writer to rest, which orders them.
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::addr::{BLOCK_PAGES, BlockId};
use crate::space::Core;
use crate::table::{Mask, PageTable};
use crate::{AddressSpace, PageRange, PageSet};

/// Blocks whose bits are allocated together: 128 MiB of guest memory in 4 KiB.
const CHUNK_BLOCKS: u64 = 64;

type Chunk = [[AtomicU64; Mask::WORDS]; CHUNK_BLOCKS as usize];

pub(crate) struct Dirty(Box<[OnceLock<Box<Chunk>>]>);

impl Dirty {
    /// For the pages of `extent` and below.
    pub(crate) fn new(extent: PageRange) -> Self {
        Self((0..extent.end.div_ceil(CHUNK_BLOCKS * BLOCK_PAGES)).map(|_| OnceLock::new()).collect())
    }

    fn mark(&self, block: BlockId, mask: Mask) {
        let Some(chunk) = self.0.get((block.0 / CHUNK_BLOCKS) as usize) else { return };
        let chunk = chunk.get_or_init(|| Box::new(std::array::from_fn(|_| Default::default())));
        for (word, bits) in chunk[(block.0 % CHUNK_BLOCKS) as usize].iter().zip(mask.words()) {
            if word.load(Relaxed) & bits != bits {
                word.fetch_or(bits, Relaxed);
            }
        }
    }

    pub(super) fn take(&self) -> PageSet {
        let mut set = PageSet::default();
        for (index, chunk) in (0..).zip(&self.0).filter_map(|(index, chunk)| Some((index, chunk.get()?))) {
            for (block, words) in (index * CHUNK_BLOCKS..).map(BlockId).zip(chunk.iter()) {
                set.add(block, Mask::from_words(words.each_ref().map(|word| word.swap(0, Relaxed))));
            }
        }
        set
    }
}

impl Core {
    #[inline]
    pub(crate) fn mark_dirty(&self, range: PageRange) {
        self.dirty.iter().for_each(|dirty| PageTable::all(range).for_each(|(block, mask)| dirty.mark(block, mask)));
    }

    pub(crate) fn mark_block_dirty(&self, block: BlockId, mask: Mask) {
        self.dirty.iter().for_each(|dirty| dirty.mark(block, mask));
    }
}

impl AddressSpace {
    /// Notes a write through [`Self::host_memory`], such as a vCPU's. Writes through an
    /// [`Access`](crate::Access), and changes of the map, are noted without it.
    pub fn mark_dirty(&self, range: PageRange) {
        self.core.mark_dirty(range);
    }

    /// The pages that may have changed since the last call, or since the start. `None` without
    /// [`Config::track_dirty`](crate::Config::track_dirty). Nobody may write meanwhile.
    pub fn take_dirty(&self) -> Option<PageSet> {
        self.core.dirty.as_ref().map(Dirty::take)
    }
}
