//! Memory as a stack of layers in the host's memory, which a VM and its clones share.
//!
//! A layer's file is laid out as a memory file, and has only the pages that differ from the layers below. Its table follows
//! them once it is whole. Until then a clone asks the parent for the entry of each block that it needs, and the answer comes
//! when that block is there.
//!
//! Lock order: a layer's supplier, and then its table. Neither is modelled, since no model has layers.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{SealFlags, fcntl_get_seals};
use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, send};

use super::FileLayout;
use crate::addr::BlockId;
use crate::host::PAGE;
use crate::mask::Mask;
use crate::{ByteSize, PageRange, PageSet, Region};

/// How much may lie above a `lowest` layer, which is all that guests share. A fork or a save that would pass this starts anew,
/// and so never costs more than nine times the change.
pub(crate) fn room_above(lowest: ByteSize) -> ByteSize {
    ByteSize::new(lowest.bytes() / 8).max(ByteSize::from_mib(16))
}

/// What a layer has of one block. The layers below have the other pages.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) data: Mask,
    pub(crate) zeros: Mask,
}

impl Entry {
    pub(crate) const BYTES: usize = 2 * Mask::BYTES;

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        self.data.to_bytes().chain(self.zeros.to_bytes()).collect()
    }

    fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        let [data, zeros] = [0, 1].map(|place| Mask::from_bytes(&bytes.as_chunks().0[place]));
        Self { data, zeros }
    }

    fn pages(self) -> Mask {
        self.data | self.zeros
    }
}

/// A table starts with this, and the number of its records. Each is a block's number and its entry.
const WHOLE: [u8; 8] = *b"BELLLAYR";
const HEADER: usize = 16;
const RECORD: usize = 8 + Entry::BYTES;

#[derive(Debug, Default)]
struct Table {
    entries: BTreeMap<BlockId, Entry>,
    /// Otherwise a block without an entry has yet to be asked for.
    is_whole: bool,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub(crate) file: Arc<File>,
    /// Where the table starts in the file.
    table_at: u64,
    table: RwLock<Table>,
    /// The parent's end answers one question at a time, and is closed once the layer is whole.
    supplier: Mutex<Option<Arc<OwnedFd>>>,
}

fn unfinished() -> io::Error {
    io::Error::other("the parent has ended, or has given the fork up, before its memory was copied")
}

impl Layer {
    /// The length of a file with room for the entries of so many `blocks`.
    pub(crate) fn file_size(layout: &FileLayout, blocks: usize) -> u64 {
        layout.size().bytes() + (HEADER + blocks * RECORD).next_multiple_of(PAGE) as u64
    }

    pub(crate) fn table_of(entries: &BTreeMap<BlockId, Entry>) -> Vec<u8> {
        let records =
            entries.iter().flat_map(|(block, entry)| block.0.to_le_bytes().into_iter().chain(entry.to_bytes()));
        WHOLE.into_iter().chain((entries.len() as u64).to_le_bytes()).chain(records).collect()
    }

    pub(crate) fn whole(file: Arc<File>, layout: &FileLayout, entries: BTreeMap<BlockId, Entry>) -> Self {
        let table = Table { entries, is_whole: true }.into();
        Self { file, table_at: layout.size().bytes(), table, supplier: Mutex::default() }
    }

    fn read_table(&self) -> io::Result<()> {
        let mut header = [[0; 8]; 2];
        self.file.read_exact_at(header.as_flattened_mut(), self.table_at)?;
        if header[0] != WHOLE {
            return Err(unfinished());
        }
        let (mut entries, mut records) = (BTreeMap::new(), [[0; RECORD]; 64]);
        let count = u64::from_le_bytes(header[1]) as usize;
        for first in (0..count).step_by(records.len()) {
            let records = &mut records[..(count - first).min(64)];
            self.file.read_exact_at(records.as_flattened_mut(), self.table_at + (HEADER + first * RECORD) as u64)?;
            entries.extend(records.iter().filter_map(|record| {
                Some((BlockId(u64::from_le_bytes(*record.first_chunk()?)), Entry::from_bytes(record.last_chunk()?)))
            }));
        }
        *self.table.write() = Table { entries, is_whole: true };
        Ok(())
    }

    fn knows(&self, block: BlockId) -> bool {
        let table = self.table.read();
        table.is_whole || table.entries.contains_key(&block)
    }

    fn await_block(&self, block: BlockId) -> io::Result<()> {
        if self.knows(block) {
            return Ok(());
        }
        let mut supplier = self.supplier.lock();
        if let Some(link) = supplier.as_ref().filter(|_| !self.knows(block)) {
            let mut answer = [0; Entry::BYTES];
            let asked = retry_on_intr(|| send(link, &block.0.to_le_bytes(), SendFlags::NOSIGNAL));
            match asked.and_then(|_| retry_on_intr(|| rustix::io::read(link, &mut answer))) {
                Ok(Entry::BYTES) => _ = self.table.write().entries.insert(block, Entry::from_bytes(&answer)),
                _ => *supplier = None,
            }
        }
        if self.knows(block) { Ok(()) } else { self.read_table() }
    }

    fn await_whole(&self) -> io::Result<()> {
        let link = self.supplier.lock().clone();
        if let Some(link) = link {
            // With no events asked for, only its end counts.
            retry_on_intr(|| poll(&mut [PollFd::new(&link, PollFlags::empty())], None))?;
        }
        let mut supplier = self.supplier.lock();
        *supplier = None;
        if self.table.read().is_whole { Ok(()) } else { self.read_table() }
    }

    fn entry(&self, block: BlockId) -> Entry {
        self.table.read().entries.get(&block).copied().unwrap_or_default()
    }

    fn set_of(&self, choose: fn(Entry) -> Mask) -> PageSet {
        let mut set = PageSet::default();
        self.table.read().entries.iter().for_each(|(&block, &entry)| set.add(block, choose(entry)));
        set
    }
}

/// The memory of one moment. A layer is freed with the last of these that has it, in any process.
///
/// A clone maps the lowest layer, and shares its pages until it writes them. It copies a page of any other on first touch.
#[derive(Clone, Debug, Default)]
pub struct Layers(pub(crate) Vec<Arc<Layer>>);

impl Layers {
    /// The most that a stack has.
    pub const MOST: usize = 8;

    /// A clone's, from the files and the link that [`NewLayer`](crate::NewLayer) has given its parent.
    pub fn open(files: Vec<File>, mut link: Option<OwnedFd>, regions: &[Region]) -> io::Result<Self> {
        let (table_at, count) = (FileLayout::of(regions).size().bytes(), files.len());
        let open = |(place, file): (usize, File)| {
            let is_sealed = fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
            if !is_sealed || file.metadata()?.len() <= table_at {
                return Err(io::Error::other("a layer of the memory is not sealed, or has the wrong length"));
            }
            let supplier = link.take_if(|_| place + 1 == count).map(Arc::new);
            let is_whole = supplier.is_none();
            let layer = Layer { file: file.into(), table_at, table: RwLock::default(), supplier: supplier.into() };
            is_whole.then(|| layer.read_table()).transpose().map(|_| Arc::new(layer))
        };
        files.into_iter().enumerate().map(open).collect::<io::Result<_>>().map(Self)
    }

    /// How many there are.
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// The host's memory that they take, as far as they are known.
    pub fn size(&self) -> ByteSize {
        self.0.iter().map(|layer| layer.set_of(|entry| entry.data).size()).sum()
    }

    /// The size of each, with a number that no other layer on this host has while it lives. `None` until all are whole.
    pub fn census(&self) -> Option<Vec<(u64, ByteSize)>> {
        let about = |layer: &Arc<Layer>| rustix::fs::fstat(&*layer.file).ok().filter(|_| layer.table.read().is_whole);
        self.0
            .iter()
            .map(|layer| about(layer).map(|it| (it.st_ino, ByteSize::new(it.st_blocks as u64 * 512))))
            .collect()
    }

    /// Those that both have.
    pub fn shared_with(&self, other: &Self) -> Self {
        let pairs = self.0.iter().zip(&other.0).take_while(|(ours, theirs)| Arc::ptr_eq(ours, theirs));
        Self(pairs.map(|(ours, _)| ours.clone()).collect())
    }

    /// The pages in which they may differ from their lowest `count`.
    pub fn changes_above(&self, count: usize) -> PageSet {
        let mut changed = PageSet::default();
        self.0[count..].iter().for_each(|layer| changed.unite(&layer.set_of(Entry::pages)));
        changed
    }

    pub(crate) fn lowest(&self, count: usize) -> Self {
        Self(self.0[..count].into())
    }

    /// Waits until the parent has copied all of the memory.
    ///
    /// # Errors
    /// If it has ended before that.
    pub fn await_whole(&self) -> io::Result<()> {
        self.0.last().map_or(Ok(()), |layer| layer.await_whole())
    }

    /// The other methods know a block only after this.
    pub(crate) fn await_block(&self, block: BlockId) -> io::Result<()> {
        self.0.last().map_or(Ok(()), |layer| layer.await_block(block))
    }

    /// Each layer, from the highest down, with the pages of `block` whose data is in it.
    fn sources(&self, block: BlockId) -> impl Iterator<Item = (&Layer, Mask)> {
        self.0.iter().rev().scan(Mask::NONE, move |hidden, layer| {
            let entry = layer.entry(block);
            let own = entry.data & !*hidden;
            *hidden |= entry.pages();
            Some((&**layer, own))
        })
    }

    /// The pages of `block` that are not zeros.
    pub(crate) fn data_of(&self, block: BlockId) -> Mask {
        self.sources(block).fold(Mask::NONE, |all, (_, own)| all | own)
    }

    /// Those of them that are the lowest layer's.
    pub(crate) fn lowest_of(&self, block: BlockId) -> Mask {
        self.sources(block).last().map_or(Mask::NONE, |(_, own)| own)
    }

    /// All blocks that may have data.
    pub(crate) fn blocks(&self) -> Vec<BlockId> {
        Vec::from_iter(self.changes_above(0).blocks().map(|(block, _)| block))
    }

    /// Has `read` fetch each run of the data among the pages of `mask`, from a file.
    pub(crate) fn locate(
        &self,
        block: BlockId,
        mask: Mask,
        mut read: impl FnMut(&File, PageRange) -> io::Result<()>,
    ) -> io::Result<()> {
        self.sources(block)
            .try_for_each(|(layer, own)| (own & mask).ranges(block).try_for_each(|run| read(&layer.file, run)))
    }
}
