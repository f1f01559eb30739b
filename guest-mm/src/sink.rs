//! Where a capture goes: one stream of blocks, for a file, an image in memory or a socket.

use std::io;

use crate::BlockPages;
use crate::PageRange;

/// Takes the blocks of a [`Capture`](crate::Capture), each once and in any order. It must not touch guest memory.
pub trait Sink {
    /// A block that somebody waits for at the sink's end, which then goes before the others. It is asked before each block.
    fn awaited(&mut self) -> Option<PageRange> {
        None
    }

    /// Whether the block is to be read and given to [`Self::take`]. A diff does without those that are unchanged.
    fn wants(&mut self, _pages: BlockPages) -> bool {
        true
    }

    /// `bytes` is as long as a block, and has `pages` in their places. The block's other pages are zeros, and their places are the sink's to use.
    ///
    /// # Errors
    /// One ends the capture, with [`Error::Output`](crate::Error::Output).
    fn take(&mut self, pages: BlockPages, bytes: &mut [u8]) -> io::Result<()>;
}
