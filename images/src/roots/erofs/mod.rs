//! Writes an uncompressed EROFS image, to be the lower layer of an overlay and to be mapped with DAX.
//!
//! In order, it holds the superblock, the files' data as it arrived, the inodes, and the directories and link targets
//! that do not fit beside their inodes. A file's data fills whole blocks of its own, as DAX requires.

mod format;
mod inodes;

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::tree::{Extent, Kind, Tree};
use format::BLOCK;
use inodes::Inodes;

/// The guest maps persistent memory in such steps.
const ALIGNMENT: u64 = 2 << 20;
const BUFFER: usize = 256 << 10;
const FIRST_DATA_BLOCK: u32 = 1;
const UNWRITABLE: &str = "cannot write to the cache";

pub struct Writer<'f> {
    file: &'f File,
    next_block: u32,
    buffer: Vec<u8>,
}

fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

fn blocks(bytes: u64) -> u32 {
    bytes.div_ceil(BLOCK as u64).try_into().expect("the limits keep an image far smaller")
}

impl<'f> Writer<'f> {
    pub fn new(file: &'f File) -> Result<Self> {
        file.set_len(0).context(UNWRITABLE)?;
        Ok(Self { file, next_block: FIRST_DATA_BLOCK, buffer: Vec::with_capacity(BUFFER) })
    }

    /// Stores the next `bytes` of `data`, which the caller has charged to its budget.
    pub fn append(&mut self, data: &mut impl Read, bytes: u64) -> Result<Extent> {
        let extent = Extent { block: self.next_block, bytes };
        for done in (0..bytes).step_by(BUFFER) {
            let wanted = (bytes - done).min(BUFFER as u64);
            self.buffer.clear();
            ensure!(data.take(wanted).read_to_end(&mut self.buffer)? as u64 == wanted, "its data ends early");
            if self.buffer.chunks(BLOCK).any(|block| *block != [0; BLOCK][..block.len()]) {
                self.file.write_all_at(&self.buffer, offset(extent.block) + done).context(UNWRITABLE)?;
            }
        }
        self.next_block += blocks(bytes);
        Ok(extent)
    }

    pub fn finish(mut self, mut tree: Tree) -> Result<()> {
        let inodes = Inodes::of(&tree);
        self.compact(&mut tree, &inodes).and_then(|()| self.write_metadata(&tree, &inodes)).context(UNWRITABLE)
    }

    /// Moves the files that still have a name down over those that have none.
    fn compact(&mut self, tree: &mut Tree, inodes: &Inodes) -> std::io::Result<()> {
        self.file.set_len(offset(self.next_block))?;
        let mut files = Vec::from_iter(inodes.nodes().filter_map(|node| match tree[node].kind {
            Kind::File(extent) if extent.bytes > 0 => Some((node, extent)),
            _ => None,
        }));
        files.sort_by_key(|(_, extent)| extent.block);
        self.buffer.resize(BUFFER, 0);
        self.next_block = FIRST_DATA_BLOCK;
        for (node, old) in files {
            let length = offset(blocks(old.bytes));
            if old.block != self.next_block {
                for done in (0..length).step_by(BUFFER) {
                    let chunk = &mut self.buffer[..(length - done).min(BUFFER as u64) as usize];
                    self.file.read_exact_at(chunk, offset(old.block) + done)?;
                    self.file.write_all_at(chunk, offset(self.next_block) + done)?;
                }
                tree[node].kind = Kind::File(Extent { block: self.next_block, ..old });
            }
            self.next_block += blocks(old.bytes);
        }
        self.file.set_len(offset(self.next_block))
    }

    fn write_metadata(&self, tree: &Tree, inodes: &Inodes) -> std::io::Result<()> {
        let mut output = BufWriter::with_capacity(BUFFER, self.file);
        output.seek(SeekFrom::Start(offset(self.next_block)))?;
        let end = inodes.write(tree, self.next_block, &mut output)?;
        output.flush()?;
        let superblock = format::superblock(inodes.nodes().count() as u64, self.next_block, end);
        self.file.write_all_at(&superblock, format::SUPERBLOCK_OFFSET)?;
        self.file.set_len(offset(end).next_multiple_of(ALIGNMENT))
    }
}
