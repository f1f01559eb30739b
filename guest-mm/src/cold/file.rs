//! The store's file: a page with its mark, and then a slot for each segment.
//!
//! It stays out of the host's page cache, which would hold as much as was evicted, and would report a
//! failed write only after the pages had gone.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, OnceLock};

use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_setfl};

use super::segments::SEGMENT;
use crate::host::{FilePart, IoBuffer, PAGE, Span, reads_async};
use crate::{PageRange, Stall};

/// How the file of a cold store begins. Its contents mean nothing once its address space has gone.
pub const COLD_STORE_MAGIC: &[u8] = b"guest-mm cold store\n";

/// The place of one segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(pub(super) u64);

impl Slot {
    pub(super) fn offset(self) -> u64 {
        PAGE as u64 + self.0 * SEGMENT as u64
    }

    /// In the index of slots, where a page stands for one.
    pub(super) fn place(self) -> PageRange {
        PageRange::raw(self.0, self.0 + 1)
    }
}

fn whole_pages(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / PAGE * PAGE..bytes.end.next_multiple_of(PAGE)
}

pub(super) struct StoreFile {
    file: Arc<File>,
    is_direct: bool,
    /// Whether it may be read ahead of a fill.
    is_async: OnceLock<bool>,
}

impl StoreFile {
    pub(super) fn new(file: File) -> Result<Self, Stall> {
        let mut scratch = IoBuffer::default();
        let header = scratch.get(PAGE).map_err(Stall::of_write)?;
        header[..COLD_STORE_MAGIC.len()].copy_from_slice(COLD_STORE_MAGIC);
        let is_direct = fcntl_setfl(&file, OFlags::DIRECT).is_ok() && file.write_all_at(header, 0).is_ok();
        if !is_direct {
            let plain = fcntl_setfl(&file, OFlags::empty()).map_err(io::Error::from);
            plain.and_then(|()| file.write_all_at(header, 0)).map_err(Stall::of_write)?;
        }
        let this = Self { file: file.into(), is_direct, is_async: OnceLock::new() };
        this.truncate(Slot(0));
        Ok(this)
    }

    /// `bytes` are whole pages. They may go by way of a `bounce` buffer that the disk is quicker with.
    pub(super) fn write(&self, slot: Slot, bytes: Span<'_>, bounce: Option<&mut IoBuffer>) -> Result<(), Stall> {
        let written = match bounce.filter(|_| self.is_direct).and_then(|bounce| bounce.get(bytes.len()).ok()) {
            Some(copy) => {
                bytes.volatile().copy_to(copy);
                self.file.write_all_at(copy, slot.offset())
            }
            None => bytes.write_to(&self.file, slot.offset()),
        };
        let flush = |()| if self.is_direct { Ok(()) } else { self.file.sync_data() };
        written.and_then(flush).map_err(Stall::of_write)?;
        self.uncache(slot);
        Ok(())
    }

    /// Frees what an earlier segment has left in the slot, where the file system can.
    pub(super) fn clear(&self, slot: Slot) {
        let _ = fallocate(
            &self.file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            slot.offset(),
            SEGMENT as u64,
        );
    }

    pub(super) fn allow_async(&self) -> bool {
        *self.is_async.get_or_init(|| self.is_direct && reads_async(&self.file))
    }

    /// What [`Self::read`] reads for these `bytes` of a slot, if that may be fetched ahead.
    pub(super) fn part(&self, slot: Slot, bytes: &Range<usize>) -> Option<FilePart> {
        let pages = whole_pages(bytes);
        let part =
            || FilePart { file: self.file.clone(), offset: slot.offset() + pages.start as u64, len: pages.len() };
        (self.is_async.get() == Some(&true)).then(part)
    }

    pub(super) fn read<'s>(
        &self,
        slot: Slot,
        bytes: Range<usize>,
        scratch: &'s mut IoBuffer,
    ) -> io::Result<&'s mut [u8]> {
        let is_fetched = self.part(slot, &bytes).is_some_and(|part| scratch.take_fetched(&part));
        let Range { start, end } = whole_pages(&bytes);
        let pages = scratch.get(end - start)?;
        if !is_fetched {
            let mut read = || self.file.read_exact_at(pages, slot.offset() + start as u64);
            // A file system may hand the error of an earlier write to the next call.
            read().or_else(|_| read())?;
        }
        self.uncache(slot);
        Ok(&mut pages[bytes.start - start..bytes.end - start])
    }

    fn uncache(&self, slot: Slot) {
        if !self.is_direct {
            let _ = fadvise(&self.file, slot.offset(), (SEGMENT as u64).try_into().ok(), Advice::DontNeed);
        }
    }

    /// Cuts off `first` and the slots after it, and says whether it could. If not, they are only reused.
    pub(super) fn truncate(&self, first: Slot) -> bool {
        self.file.set_len(first.offset()).is_ok()
    }
}
