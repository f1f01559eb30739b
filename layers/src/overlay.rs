//! A layer while it is written.
//!
//! Guarantee: its tables name a cluster only after its data has been written, and no cluster ever serves a second page. So
//! whichever of its tables a kill or a crash leaves, each page reads as flushed, or as one of its later writes.
//! Known gap: after a crash of the host, a page whose first write was not flushed may read as zeros, as under QEMU.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, fallocate};

use crate::extents::{Content, Extents, place_of};
use crate::qcow::{self, Ordering, Tables};
use crate::{Destination, Folder, Growth, Layer, LayerId, Name, Operation, Origin, View};
use crate::{PAGE, Pages, bytes_of, is_zeros, length, pages_covering, writeback};

/// A qcow2 file that has only what has been written through this.
pub(crate) struct Top {
    pub(crate) file: Arc<File>,
    tables: Tables,
    ordering: Arc<Ordering>,
    pub(crate) extents: Extents,
    /// The host has been asked to write the file up to here.
    written_back: u64,
}

impl Top {
    /// `file` is empty.
    pub(crate) fn create(file: File, bytes: u64, below: Option<Name>) -> io::Result<Self> {
        let file = Arc::new(file);
        let (tables, ordering) = qcow::create(file.clone(), bytes, below)?;
        let top = Self { file, tables, ordering, extents: Extents::new(), written_back: 0 };
        top.trim().map(|()| top)
    }

    /// Gives the file a hole for all that it can come to hold. No table that a crash leaves then points past its end.
    pub(crate) fn make_room(&self) -> io::Result<()> {
        let bytes = self.tables.size();
        self.file.set_len((self.ordering.end.load(Relaxed) + bytes + bytes / 128).next_multiple_of(PAGE) + 16 * PAGE)
    }

    pub(crate) fn trim(&self) -> io::Result<()> {
        self.file.set_len(self.ordering.end.load(Relaxed).next_multiple_of(PAGE))
    }

    /// After this the file is whole, for as long as the host's cache lasts.
    pub(crate) fn write_tables(&self) -> io::Result<()> {
        self.tables.flush()
    }

    pub(crate) fn take_growth(&mut self) -> Option<Growth> {
        let (start, end) = (self.written_back, self.ordering.end.load(Relaxed));
        let take = || Growth { file: self.file.clone(), bytes: std::mem::replace(&mut self.written_back, end)..end };
        (end - start >= writeback::STRIDE).then(take)
    }

    /// Gives whole pages their clusters, of which those that have one keep it.
    fn allocate(&mut self, bytes: Range<u64>, from: &mut impl Origin) -> io::Result<()> {
        let mut at = bytes.start;
        while at < bytes.end {
            let prepared = self.tables.prepare_data_mapping(at, bytes.end - at, true)?;
            let (offset, run) = (prepared.offset(), at..at + prepared.length());
            let pages = pages_covering(&run);
            let content = Content::at(offset, pages.start)?;
            self.ordering.end.fetch_max(offset + prepared.length(), Relaxed);
            from.write_to(&self.file, offset, length(&run))?;
            self.tables.commit_data_mapping(prepared)?;
            self.extents.insert(pages, content);
            at = run.end;
        }
        Ok(())
    }

    /// The cluster that they lie in, if all of these bytes have one run of them.
    fn shift_of(&self, bytes: &Range<u64>) -> Option<u32> {
        let pages = pages_covering(bytes);
        match self.extents.get_key_value(&pages.start)? {
            (run, &Content::Data { shift }) if run.end >= pages.end => Some(shift),
            _ => None,
        }
    }

    /// The clusters stay theirs, and give their space back.
    fn zero(&mut self, pages: Pages) -> io::Result<()> {
        let bytes = bytes_of(&pages, &(0..self.tables.size()));
        self.tables.write_zeroes(bytes.start, bytes.end - bytes.start)?;
        for (run, content) in self.extents.overlapping(&pages) {
            if let Content::Data { shift } = *content {
                let (part, mode) = (bytes_of(run, &bytes), FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE);
                // A file system that cannot only keeps the space.
                let _ = fallocate(&*self.file, mode, place_of(part.start, shift), part.end - part.start);
            }
        }
        self.extents.insert(pages, Content::Zeros);
        Ok(())
    }
}

/// A disk that takes writes: a layer of its own, over a view.
pub struct Overlay {
    pub(crate) below: Arc<View>,
    pub(crate) top: Top,
}

impl Overlay {
    /// One that is to be [sealed](Self::seal) in `folder`.
    pub fn new(folder: &dyn Folder, below: Arc<View>) -> io::Result<Self> {
        let file = folder.get(Operation::Create(Name::Unfinished))?;
        Ok(Self { top: Top::create(file, below.bytes(), below.highest())?, below })
    }

    /// Fills `to` with these bytes of the disk, and says whether any were the top layer's.
    pub(crate) fn read(&self, bytes: Range<u64>, to: &mut impl Destination) -> io::Result<bool> {
        let (mut at, mut used, mut uses_top) = (bytes.start, 0, false);
        let mut read = || {
            for (pages, content) in self.top.extents.overlapping(pages_covering(&bytes)) {
                let part = bytes_of(pages, &bytes);
                if at < part.start {
                    self.below.read_unchecked(at..part.start, to, &mut used)?;
                }
                match *content {
                    Content::Zeros => to.fill_zeros(length(&part)),
                    Content::Data { shift } => {
                        to.read_from(&self.top.file, place_of(part.start, shift), length(&part))?
                    }
                }
                (at, uses_top) = (part.end, true);
            }
            if at < bytes.end { self.below.read_unchecked(at..bytes.end, to, &mut used) } else { Ok(()) }
        };
        let result = read();
        self.below.check(used).and(result).map(|()| uses_top)
    }

    /// Its whole pages, which may be none, and the parts of pages before and after them.
    fn split(&self, bytes: Range<u64>) -> [Range<u64>; 3] {
        let start = bytes.start.next_multiple_of(PAGE).min(bytes.end);
        let end = if bytes.end == self.below.bytes() { bytes.end } else { (bytes.end / PAGE * PAGE).max(start) };
        [bytes.start..start, start..end, end..bytes.end]
    }

    fn write_within_page(&mut self, bytes: Range<u64>, from: &mut impl Origin) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        if let Some(shift) = self.top.shift_of(&bytes) {
            return from.write_to(&self.top.file, place_of(bytes.start, shift), length(&bytes));
        }
        let whole = bytes_of(&pages_covering(&bytes), &(0..self.below.bytes()));
        let page = &mut [0; PAGE as usize][..length(&whole)];
        self.read(whole.clone(), &mut &mut *page)?;
        from.copy_to(&mut page[length(&(whole.start..bytes.start))..][..length(&bytes)]);
        // The rest of the page may have been flushed, and no crash may cost that.
        let allocated = self.top.allocate(whole, &mut &*page);
        self.top.ordering.data_goes_first.store(true, Relaxed);
        allocated
    }

    pub(crate) fn write(&mut self, bytes: Range<u64>, from: &mut impl Origin) -> io::Result<()> {
        if let Some(shift) = self.top.shift_of(&bytes) {
            return from.write_to(&self.top.file, place_of(bytes.start, shift), length(&bytes));
        }
        let [head, whole, tail] = self.split(bytes);
        self.write_within_page(head, from)?;
        self.top.allocate(whole, from)?;
        self.write_within_page(tail, from)
    }

    /// It stores nothing for what was zeros before, so trimming a disk costs what it frees.
    pub(crate) fn zero(&mut self, bytes: Range<u64>) -> io::Result<()> {
        let [head, whole, tail] = self.split(bytes);
        for part in [head, tail] {
            self.write_within_page(part.clone(), &mut &[0; PAGE as usize][..length(&part)])?;
        }
        if whole.is_empty() {
            return Ok(());
        }
        let pages = pages_covering(&whole);
        let own = self.top.extents.overlapping(&pages).filter(|(_, content)| **content != Content::Zeros);
        let own = own.map(|(run, _)| run.start.max(pages.start)..run.end.min(pages.end));
        let lower = self.top.extents.gaps(&pages).flat_map(|gap| self.below.data_in(gap));
        rangemap::RangeSet::from_iter(own.chain(lower)).into_iter().try_for_each(|run| self.top.zero(run))
    }

    /// Makes the disk hold `new` from the page boundary `offset` on, and stores only the pages in which that differs from `old`.
    pub(crate) fn change(&mut self, offset: u64, old: Option<&[u8]>, new: &[u8]) -> io::Result<()> {
        let size = PAGE as usize;
        let verdict = |(place, page): (usize, &[u8])| match old.map(|old| &old[place * size..][..page.len()]) {
            Some(old) if old == page => None,
            None if is_zeros(page) => None,
            _ => Some(is_zeros(page)),
        };
        let (verdicts, mut start) = (Vec::from_iter(new.chunks(size).enumerate().map(verdict)), 0);
        for run in verdicts.chunk_by(|one, next| one == next) {
            let part = start..(start + run.len() * size).min(new.len());
            let bytes = offset + part.start as u64..offset + part.end as u64;
            match run[0] {
                Some(true) => self.zero(bytes)?,
                Some(false) => self.write(bytes, &mut &new[part.clone()])?,
                None => {}
            }
            start = part.end;
        }
        Ok(())
    }

    /// Makes the disk hold `bytes` from the page boundary `offset` on. It stores only the pages that differ.
    pub fn update(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut old = vec![0; bytes.len()];
        self.read(offset..offset + bytes.len() as u64, &mut &mut old[..])?;
        self.change(offset, Some(&old), bytes)
    }

    /// Gives the layer its name in the `folder` that it was made in, unless it is empty.
    pub fn seal(self, folder: &dyn Folder) -> io::Result<Arc<View>> {
        if self.top.extents.is_empty() {
            return folder.apply(Operation::Remove(Name::Unfinished)).map(|()| self.below);
        }
        self.seal_as(folder, Name::Sealed(LayerId::random()?), false)
    }

    /// The same for a copy of a layer that has this `id` elsewhere, empty or not.
    pub fn seal_with(self, folder: &dyn Folder, id: LayerId) -> io::Result<Arc<View>> {
        self.seal_as(folder, Name::Sealed(id), false)
    }

    /// One that `replaces` a layer is made durable first.
    pub(crate) fn seal_as(mut self, folder: &dyn Folder, name: Name, replaces: bool) -> io::Result<Arc<View>> {
        self.top.write_tables().and_then(|()| self.top.trim())?;
        if replaces {
            self.top.file.sync_data()?;
        }
        folder.apply(Operation::Rename(Name::Unfinished, name))?;
        let layer = Layer::new(folder, name, self.top.file.clone(), &self.top.extents)?;
        Arc::make_mut(&mut self.below).push(layer.into(), &self.top.extents);
        Ok(self.below)
    }
}
