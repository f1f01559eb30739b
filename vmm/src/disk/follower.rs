//! Keeps a copy of a raw image up with its guest's writes.
//!
//! It notes the sum of each chunk that it copies. Where that differs from the image's ledger, it copies again. So a
//! pause reads only what the guest has written since the round before.

use std::io::{self, Seek, SeekFrom};
use std::sync::Arc;

use super::RawImage;
use super::digest::{self, Digest, PIECE};
use super::ledger::Ledger;

/// Hears before each batch of how far a round has come, and may end it with an error.
pub(crate) type Progress<'a> = &'a dyn Fn(u64) -> io::Result<()>;

/// Gets each piece with its offset, and whether the copy is all zeros there.
pub(crate) type Writer<'a> = &'a mut dyn FnMut(u64, &[u8], bool) -> io::Result<()>;

pub(crate) struct Follower {
    pub(super) image: Arc<RawImage>,
    /// Of what the copy holds.
    pub(super) ledger: Ledger,
}

impl Follower {
    /// For a copy that is all zeros.
    pub(crate) fn new(image: Arc<RawImage>) -> io::Result<Self> {
        Ok(Self { ledger: Ledger::new(image.file().seek(SeekFrom::End(0))?), image })
    }

    /// Of the copy.
    pub(crate) fn digest(&self) -> Digest {
        self.ledger.digest()
    }

    fn copy_chunks(&mut self, chunks: impl IntoIterator<Item = usize>, write: Writer<'_>) -> io::Result<()> {
        let mut buffer = [0; PIECE];
        for chunk in chunks {
            let is_blank = self.ledger.sum(chunk) == 0;
            let write = |offset, piece: &[u8]| write(offset, piece, is_blank);
            let sum = digest::read(self.image.file(), self.ledger.chunks.bytes(chunk), &mut buffer, write)?;
            self.ledger.set(chunk, sum);
        }
        Ok(())
    }

    fn differing<'l>(&'l self, theirs: &'l Ledger) -> impl Iterator<Item = usize> {
        let chunks = self.ledger.chunks.count().min(theirs.chunks.count());
        (0..chunks).filter(|&it| theirs.sum(it) != self.ledger.sum(it))
    }

    /// Returns how much that was.
    fn copy_differences(&mut self, theirs: &Ledger, write: Writer<'_>, progress: Progress<'_>) -> io::Result<u64> {
        let chunks = self.ledger.chunks;
        if theirs.chunks != chunks {
            return Err(io::Error::other("its size has changed meanwhile"));
        }
        let differing = Vec::from_iter(self.differing(theirs));
        for batch in differing.chunks(chunks.per_batch()) {
            progress(chunks.disk_bytes)?;
            self.copy_chunks(batch.iter().copied(), write)?;
        }
        Ok(differing.len() as u64 * chunks.chunk_bytes)
    }

    /// Copies what has changed, while the guest may write, and returns how much that was. A first round begins with all of the
    /// image. It trusts no ledger, and so also finds what another process has written.
    pub(crate) fn round(&mut self, write: Writer<'_>, progress: Progress<'_>) -> io::Result<u64> {
        let chunks = self.ledger.chunks;
        while self.ledger.is_in_first_pass() {
            let batch = self.image.tracker.next_data(chunks, self.ledger.first_unread);
            progress(chunks.bytes(batch.start).start.min(chunks.disk_bytes))?;
            self.ledger.first_unread = batch.end;
            self.copy_chunks(batch, write)?;
        }
        self.image.catch_up()?;
        self.copy_differences(&self.image.tracker.ledger_so_far(), write, progress)
    }

    /// About how much the next round would copy.
    pub(crate) fn backlog(&self) -> u64 {
        let theirs = self.image.tracker.ledger_so_far();
        self.differing(&theirs).count() as u64 * theirs.chunks.chunk_bytes + theirs.backlog_bytes()
    }

    /// Makes the copy equal to the image, whose device must be paused.
    pub(super) fn finish(&mut self, write: Writer<'_>, progress: Progress<'_>) -> io::Result<()> {
        let theirs = self.image.tracker.with_ledger(Ledger::clone)?;
        self.copy_differences(&theirs, write, progress)?;
        if self.ledger.digest() != theirs.digest() {
            self.image.tracker.suspect();
            return Err(io::Error::other("another process has written to it"));
        }
        Ok(())
    }
}
