//! What a disk's content is known by. It is part of the snapshot format.
//!
//! Each 4 KiB page that is not all zeros is hashed with its number as the seed, and the hashes are added. So a hole
//! counts as zeros do, and any part of a disk can be summed by itself.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

const PAGE: usize = 4096;
/// What one call reads.
pub(super) const PIECE: usize = 32 << 10;

/// Equal for all faithful copies of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Digest {
    pub(crate) bytes: u64,
    /// Big-endian, as a number is written.
    #[serde(with = "hex")]
    pub(crate) sum: [u8; 8],
}

fn is_zeros(page: &[u8]) -> bool {
    page == &[0; PAGE][..page.len()]
}

/// Of `bytes`, which lie at the page boundary `offset`.
pub(super) fn sum(offset: u64, bytes: &[u8]) -> u64 {
    let pages = (offset / PAGE as u64..).zip(bytes.chunks(PAGE)).filter(|(_, page)| !is_zeros(page));
    pages.map(|(number, page)| XxHash3_64::oneshot_with_seed(number, page)).fold(0, u64::wrapping_add)
}

/// Reads `range`, which starts at a page boundary, and returns its sum. `visit` gets each piece with its offset.
pub(super) fn read(
    file: &File,
    range: Range<u64>,
    buffer: &mut [u8; PIECE],
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<u64> {
    range.clone().step_by(PIECE).try_fold(0u64, |total, offset| {
        let piece = &mut buffer[..(range.end - offset).min(PIECE as u64) as usize];
        file.read_exact_at(piece, offset)?;
        visit(offset, piece)?;
        Ok(total.wrapping_add(sum(offset, piece)))
    })
}

/// Where the hole at `offset` ends, if there is one. `None` if no data follows.
pub(super) fn skip_hole(file: &File, offset: u64) -> Option<u64> {
    match seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => None,
        // A block device knows no holes.
        found => Some(found.unwrap_or(offset).max(offset)),
    }
}
