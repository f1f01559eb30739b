//! The sum of each chunk of a disk, and which of them are out of date. It does no I/O.

use std::collections::BTreeSet;
use std::ops::Range;

use super::digest::{Digest, PIECE};

/// A larger disk has larger chunks, so that the sums never take more than 8 MiB.
const MOST_CHUNKS: u64 = 1 << 20;
/// What is read in one turn, of written chunks and of unread ones each.
const BATCH_BYTES: u64 = 1 << 20;
/// A chunk's number and its sum, as they are stored.
const RECORD: usize = 12;

/// How a disk is cut into chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunks {
    pub(super) disk_bytes: u64,
    pub(super) chunk_bytes: u64,
}

impl Chunks {
    pub(super) fn of(disk_bytes: u64) -> Self {
        Self { disk_bytes, chunk_bytes: disk_bytes.div_ceil(MOST_CHUNKS).next_power_of_two().max(PIECE as u64) }
    }

    pub(super) fn count(self) -> usize {
        self.disk_bytes.div_ceil(self.chunk_bytes) as usize
    }

    pub(super) fn bytes(self, chunk: usize) -> Range<u64> {
        let start = chunk as u64 * self.chunk_bytes;
        start..(start + self.chunk_bytes).min(self.disk_bytes)
    }

    /// Those that hold any of these bytes.
    pub(super) fn covering(self, bytes: Range<u64>) -> Range<usize> {
        (bytes.start / self.chunk_bytes) as usize..bytes.end.min(self.disk_bytes).div_ceil(self.chunk_bytes) as usize
    }

    /// The chunks of one turn, from the one that holds the byte `offset`.
    pub(super) fn batch_at(self, offset: u64) -> Range<usize> {
        let first = ((offset / self.chunk_bytes) as usize).min(self.count());
        first..(first + self.per_batch()).min(self.count())
    }

    pub(super) fn per_batch(self) -> usize {
        BATCH_BYTES.div_ceil(self.chunk_bytes) as usize
    }
}

#[derive(Clone)]
pub(super) struct Ledger {
    pub(super) chunks: Chunks,
    /// Those of holes are never written, and so take no memory.
    sums: Vec<u64>,
    total: u64,
    /// How far the first pass has come.
    pub(super) first_unread: usize,
    written: BTreeSet<usize>,
}

impl Ledger {
    /// Of a disk of which nothing has been read.
    pub(super) fn new(disk_bytes: u64) -> Self {
        let chunks = Chunks::of(disk_bytes);
        Self { chunks, sums: vec![0; chunks.count()], total: 0, first_unread: 0, written: BTreeSet::new() }
    }

    pub(super) fn is_in_first_pass(&self) -> bool {
        self.first_unread < self.chunks.count()
    }

    /// What must be read again because it was written.
    pub(super) fn backlog_bytes(&self) -> u64 {
        self.written.len() as u64 * self.chunks.chunk_bytes
    }

    pub(super) fn backlog_batches(&self) -> usize {
        self.written.len().div_ceil(self.chunks.per_batch())
    }

    pub(super) fn is_current(&self) -> bool {
        !self.is_in_first_pass() && self.written.is_empty()
    }

    pub(super) fn is_current_at(&self, chunk: usize) -> bool {
        chunk < self.first_unread && !self.written.contains(&chunk)
    }

    pub(super) fn mark_written(&mut self, bytes: Range<u64>) {
        self.written.extend(self.chunks.covering(bytes));
    }

    /// Zeroing cannot change a chunk that is known to be zeros. One that is not yet known will be read anyway.
    pub(super) fn mark_zeroed(&mut self, bytes: Range<u64>) {
        self.written.extend(self.chunks.covering(bytes).filter(|&chunk| self.sums[chunk] != 0));
    }

    /// Up to a batch of the written chunks. One that is written from now on is marked anew.
    pub(super) fn take_written(&mut self) -> Vec<usize> {
        std::iter::from_fn(|| self.written.pop_first()).take(self.chunks.per_batch()).collect()
    }

    pub(super) fn sum(&self, chunk: usize) -> u64 {
        self.sums[chunk]
    }

    pub(super) fn set(&mut self, chunk: usize, sum: u64) {
        if self.sums[chunk] != sum {
            self.total = self.total.wrapping_sub(self.sums[chunk]).wrapping_add(sum);
            self.sums[chunk] = sum;
        }
    }

    /// It is the disk's if the ledger is current.
    pub(super) fn digest(&self) -> Digest {
        Digest { bytes: self.chunks.disk_bytes, sum: self.total.to_be_bytes() }
    }

    /// Of a current one: the chunks that are not zeros, and last the sum of all.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (chunk, sum) in (0u32..).zip(&self.sums).filter(|(_, sum)| **sum != 0) {
            bytes.extend(chunk.to_le_bytes());
            bytes.extend(sum.to_le_bytes());
        }
        bytes.extend(self.total.to_le_bytes());
        bytes
    }

    pub(super) fn from_bytes(disk_bytes: u64, bytes: &[u8]) -> Option<Self> {
        let (records, total) = bytes.split_last_chunk()?;
        let mut ledger = Self::new(disk_bytes);
        ledger.first_unread = ledger.chunks.count();
        for record in records.chunks(RECORD) {
            let (chunk, sum) = record.split_first_chunk()?;
            let chunk = Some(u32::from_le_bytes(*chunk) as usize).filter(|&chunk| chunk < ledger.sums.len())?;
            ledger.set(chunk, u64::from_le_bytes(sum.try_into().ok()?));
        }
        (ledger.total == u64::from_le_bytes(*total)).then_some(ledger)
    }
}
