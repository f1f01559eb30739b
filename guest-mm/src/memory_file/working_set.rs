//! The pages that a restored guest touches first, kept so that a later restore need not fault on them.
//!
//! The file holds the pages themselves, side by side, so one sequential read brings all of them. The
//! idea is REAP's (Ustiugov et al., ASPLOS 2021).

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
// Relaxed: a fault that sees the end late is only filled alone once more.
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Image;
use crate::addr::BlockId;
use crate::host::{BLOCK, PAGE};
use crate::mask::Mask;
use crate::sync::Mutex;
use crate::{ByteSize, Gfn, PageSet};

const MAGIC: [u8; 8] = *b"BELLWSET";
const VERSION: u32 = 1;
/// The magic, the version, the length of the set, the tag and a checksum.
const HEADER: usize = 8 + 4 + 4 + 16 + 4;

pub(crate) struct Recording {
    is_on: AtomicBool,
    pages: Mutex<PageSet>,
}

impl Recording {
    pub(crate) fn new() -> Self {
        Self { is_on: AtomicBool::new(true), pages: Mutex::default() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(crate) fn note(&self, page: Gfn) {
        self.pages.lock().insert(page.range());
    }

    /// Ends it. A further call gives the same pages.
    pub(crate) fn finish(&self) -> PageSet {
        self.is_on.store(false, Relaxed);
        self.pages.lock().clone()
    }
}

/// One block's pages in the file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub(crate) block: BlockId,
    pub(crate) pages: Mask,
    offset: u64,
    checksum: u32,
}

/// An open working set file.
#[derive(Debug)]
pub struct WorkingSet {
    pub(crate) file: File,
    pub(crate) pieces: Vec<Piece>,
    tag: u128,
    /// Whether its pages are known to be the memory file's. Otherwise it only says which ones to read there.
    pub(crate) is_trusted: bool,
}

fn invalid(flaw: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, flaw)
}

/// Where the pages start, after the header, a set of so many blocks and their checksums.
fn data_offset(set_bytes: usize, blocks: usize) -> u64 {
    (HEADER + set_bytes + 4 * blocks).next_multiple_of(PAGE) as u64
}

impl WorkingSet {
    /// Writes those of `pages` that hold data into an empty file, and returns their size.
    pub(crate) fn write(file: &File, tag: u128, image: &Image, pages: &PageSet) -> io::Result<ByteSize> {
        let mut set = PageSet::default();
        pages.blocks().for_each(|(block, mask)| set.add(block, mask & image.data.of(block)));
        let (mut index, mut bytes) = (set.to_bytes(), vec![0; BLOCK]);
        let length = u32::try_from(index.len()).map_err(io::Error::other)?;
        let mut offset = data_offset(index.len(), set.blocks().len());
        for (block, mask) in set.blocks() {
            let packed = image.read_packed(block, mask, &mut bytes)?;
            file.write_all_at(packed, offset)?;
            index.extend(crc32fast::hash(packed).to_le_bytes());
            offset += packed.len() as u64;
        }
        let sum = crc32fast::hash(&index).to_le_bytes();
        let head = [&MAGIC[..], &VERSION.to_le_bytes(), &length.to_le_bytes(), &tag.to_le_bytes(), &sum, &index];
        file.write_all_at(&head.concat(), 0)?;
        file.set_len(offset).map(|()| set.size())
    }

    /// Reads the file's index. `tag` names the memory file, as it did for the recording.
    ///
    /// # Errors
    /// With [`io::ErrorKind::InvalidData`], what is wrong with the file.
    pub fn open(file: File, tag: u128) -> io::Result<Self> {
        let set = Self::open_as_list(file)?.trust_if(tag);
        if set.is_trusted { Ok(set) } else { Err(invalid("it was recorded from another snapshot")) }
    }

    /// The same for a set of any memory file. A prefetch then reads the set's pages from the memory file, which
    /// is slower, and right whatever the set holds.
    pub fn open_as_list(file: File) -> io::Result<Self> {
        let (size, mut header) = (file.metadata()?.len(), [0; HEADER]);
        if file.read_exact_at(&mut header, 0).is_err() || header[..8] != MAGIC {
            return Err(invalid("it is no working set"));
        }
        let word = |at: usize| u32::from_le_bytes(header[at..at + 4].try_into().expect("four bytes"));
        if word(8) != VERSION {
            return Err(invalid("it has a newer format"));
        }
        let tag = u128::from_le_bytes(header[16..32].try_into().expect("sixteen bytes"));
        let (length, damaged) = (word(12) as usize, || invalid("it is truncated or damaged"));
        let blocks = length / PageSet::RECORD;
        let mut offset = Some(data_offset(length, blocks)).filter(|&offset| offset <= size).ok_or_else(damaged)?;
        let mut index = vec![0; length + 4 * blocks];
        file.read_exact_at(&mut index, HEADER as u64)?;
        let set = PageSet::from_bytes(&index[..length])
            .filter(|_| crc32fast::hash(&index) == word(32))
            .ok_or_else(damaged)?;
        let piece = |((block, pages), &sum): ((BlockId, Mask), &[u8; 4])| {
            let next = offset + ByteSize::from_pages(pages.count()).bytes();
            Piece { block, pages, offset: std::mem::replace(&mut offset, next), checksum: u32::from_le_bytes(sum) }
        };
        let pieces = set.blocks().zip(index[length..].as_chunks().0).map(piece).collect();
        if offset == size { Ok(Self { file, pieces, tag, is_trusted: false }) } else { Err(damaged()) }
    }

    /// The tag that it was recorded with.
    pub fn tag(&self) -> u128 {
        self.tag
    }

    /// Has a prefetch use the set's own pages, if it was recorded with `tag`.
    pub fn trust_if(self, tag: u128) -> Self {
        Self { is_trusted: self.tag == tag, ..self }
    }

    /// The size of its pages.
    pub fn size(&self) -> ByteSize {
        ByteSize::from_pages(self.pieces.iter().map(|piece| piece.pages.count()).sum())
    }

    pub(crate) fn check_against(&self, image: &Image) -> io::Result<()> {
        let is_stray = |piece: &Piece| (piece.pages & !image.data.of(piece.block)).any();
        if self.pieces.iter().any(is_stray) { Err(invalid("it has pages that the snapshot lacks")) } else { Ok(()) }
    }

    /// A piece's pages side by side, in a block's worth of bytes.
    pub(crate) fn read<'b>(&self, piece: &Piece, bytes: &'b mut [u8]) -> io::Result<&'b [u8]> {
        let packed = &mut bytes[..piece.pages.count() as usize * PAGE];
        self.file.read_exact_at(packed, piece.offset)?;
        if crc32fast::hash(packed) == piece.checksum { Ok(packed) } else { Err(invalid("it is damaged")) }
    }
}
