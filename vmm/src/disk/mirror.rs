//! Copies an image while its guest writes to it.
//!
//! It notes the sum of each chunk that it copies. Where that differs from the image's ledger, it copies again. So a
//! pause reads only what the guest has written since the round before.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bellows_confine::broker::checked::Version;
use rustix::fs::ioctl_ficlone;

use super::Image;
use super::digest::{self, PAGE, PIECE};
use super::image::TOPIC;
use super::ledger::Ledger;

/// A guest that writes faster than they are copied has to be paused for the rest.
const MOST_ROUNDS: usize = 4;
/// So little is left for the pause.
const SMALL_REST: u64 = 8 << 20;

/// Hears before each batch of how far a round has come, and may end it with an error.
pub(crate) type Progress<'a> = &'a dyn Fn(u64) -> io::Result<()>;

pub(crate) struct Mirror {
    image: Arc<Image>,
    copies: Vec<File>,
    /// Of what each copy holds.
    ledger: Ledger,
    /// The file system makes the copies, out of the image's own blocks.
    shares_blocks: bool,
}

/// Leaves out the pages that are zeros.
fn write_sparsely(to: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let are_zeros = Vec::from_iter(bytes.chunks(PAGE).map(digest::is_zeros));
    let mut start = 0;
    for run in are_zeros.chunk_by(|one, next| one == next) {
        let end = (start + run.len() * PAGE).min(bytes.len());
        if !run[0] {
            to.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

impl Mirror {
    /// The `copies` are empty files.
    pub(crate) fn new(image: Arc<Image>, copies: Vec<File>) -> Self {
        Self { image, copies, ledger: Ledger::new(0), shares_blocks: false }
    }

    fn share_blocks(&self) -> io::Result<()> {
        self.copies.iter().try_for_each(|copy| Ok(ioctl_ficlone(copy, self.image.file())?))
    }

    fn copy_chunks(&mut self, chunks: impl IntoIterator<Item = usize>) -> io::Result<()> {
        let mut buffer = [0; PIECE];
        for chunk in chunks {
            let is_blank = self.ledger.sum(chunk) == 0;
            let write = |offset, piece: &[u8]| {
                let write_to =
                    if is_blank { write_sparsely } else { |to: &File, at, all: &[u8]| to.write_all_at(all, at) };
                self.copies.iter().try_for_each(|copy| write_to(copy, offset, piece))
            };
            let sum = digest::read(self.image.file(), self.ledger.chunks.bytes(chunk), &mut buffer, write)?;
            self.ledger.set(chunk, sum);
        }
        Ok(())
    }

    /// Trusts no ledger, and so also finds what another process has written.
    fn copy_all(&mut self, progress: Progress<'_>) -> io::Result<()> {
        self.ledger = Ledger::new(self.image.file().seek(SeekFrom::End(0))?);
        let chunks = self.ledger.chunks;
        self.copies.iter().try_for_each(|copy| copy.set_len(0).and_then(|()| copy.set_len(chunks.disk_bytes)))?;
        while self.ledger.is_in_first_pass() {
            let batch = self.image.tracker.next_data(chunks, self.ledger.first_unread);
            progress(chunks.bytes(batch.start).start.min(chunks.disk_bytes))?;
            self.ledger.first_unread = batch.end;
            self.copy_chunks(batch)?;
        }
        Ok(())
    }

    /// Returns how much that was.
    fn copy_differences(&mut self, theirs: &Ledger, progress: Progress<'_>) -> io::Result<u64> {
        let chunks = self.ledger.chunks;
        if theirs.chunks != chunks {
            return Err(io::Error::other("its size has changed meanwhile"));
        }
        let differing = Vec::from_iter((0..chunks.count()).filter(|&it| theirs.sum(it) != self.ledger.sum(it)));
        for batch in differing.chunks(chunks.per_batch()) {
            progress(chunks.disk_bytes)?;
            self.copy_chunks(batch.iter().copied())?;
        }
        Ok(differing.len() as u64 * chunks.chunk_bytes)
    }

    /// Does most of the work, while the guest runs.
    pub(crate) fn approach(&mut self, progress: Progress<'_>) -> io::Result<()> {
        self.shares_blocks = self.share_blocks().is_ok();
        if self.shares_blocks {
            return Ok(());
        }
        self.copy_all(progress)?;
        for _ in 0..MOST_ROUNDS {
            self.image.catch_up()?;
            if self.copy_differences(&self.image.tracker.ledger_so_far(), progress)? <= SMALL_REST {
                break;
            }
        }
        Ok(())
    }

    /// Makes the copies equal to the image, whose device must be paused.
    pub(crate) fn finish(&mut self, progress: Progress<'_>) -> io::Result<()> {
        let theirs = self.image.tracker.with_ledger(Ledger::clone)?;
        if self.shares_blocks {
            self.ledger = theirs;
            return self.share_blocks();
        }
        self.copy_differences(&theirs, progress)?;
        if self.ledger.digest() != theirs.digest() {
            self.image.tracker.suspect();
            return Err(io::Error::other("another process has written to it"));
        }
        Ok(())
    }

    pub(crate) fn flush(&self) -> io::Result<()> {
        self.copies.iter().try_for_each(File::sync_data)
    }

    /// Spares whoever opens a copy a pass over it. They must have their names, since a new name is a change.
    pub(crate) fn remember(&self) {
        let ledger = self.ledger.to_bytes();
        self.copies.iter().filter_map(Version::of).for_each(|version| version.remember(TOPIC, &ledger));
    }
}
