//! Discard and write-zeroes requests, which name a range of the disk and carry no data.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{Errno, retry_on_intr};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP};

use super::disk::SECTOR;

/// The most that one request may cover. The disk's thread does it in one step, which a pause has to wait for.
pub(super) const MOST_SECTORS: u32 = (32 << 20) / SECTOR as u32;
/// The host frees no less than a page.
pub(super) const ALIGNMENT_SECTORS: u32 = 4096 / SECTOR as u32;
/// What one call writes where the host cannot zero a range by itself.
const PIECE: usize = 128 << 10;

/// What the guest wants of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zeroing {
    /// Its space goes back to the host if it can, and it may then hold zeros.
    Discard,
    /// It holds zeros, and gives its space back if it can.
    Unmapped,
    /// It holds zeros, and keeps its space.
    Allocated,
}

impl Zeroing {
    /// `None` for flags that a request of this `kind` cannot have.
    pub(super) fn new(kind: u32, flags: u32) -> Option<Self> {
        match (kind == VIRTIO_BLK_T_DISCARD, flags) {
            (true, 0) => Some(Self::Discard),
            (false, 0) => Some(Self::Allocated),
            (false, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => Some(Self::Unmapped),
            _ => None,
        }
    }

    pub(super) fn apply(self, file: &File, bytes: Range<u64>) -> io::Result<()> {
        let mode = if self == Self::Allocated { FallocateFlags::ZERO_RANGE } else { FallocateFlags::PUNCH_HOLE };
        let zero = || fallocate(file, mode | FallocateFlags::KEEP_SIZE, bytes.start, bytes.end - bytes.start);
        match retry_on_intr(zero) {
            // The second is for an empty range, or for part of a block device's sector.
            Err(Errno::OPNOTSUPP | Errno::INVAL) if self == Self::Discard => Ok(()),
            Err(Errno::OPNOTSUPP | Errno::INVAL) => write_zeros(file, bytes),
            result => Ok(result?),
        }
    }
}

fn write_zeros(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let zeros = vec![0; PIECE];
    let piece = |offset: u64| &zeros[..PIECE.min((bytes.end - offset) as usize)];
    bytes.clone().step_by(PIECE).try_for_each(|offset| file.write_all_at(piece(offset), offset))
}
