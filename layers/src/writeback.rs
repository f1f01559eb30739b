//! Has the host's disk write a growing layer while the guest goes on, so that a flush has less to wait for.
//!
//! A write to a raw image finds its page and its block in place. One to a layer allocates both, and this overlap makes up for that.

#![allow(unsafe_code)] // Neither rustix nor std has `sync_file_range`.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

/// A layer grows by so much between two calls.
pub(crate) const STRIDE: u64 = 2 << 20;

/// A new part of a layer.
pub struct Growth {
    pub(crate) file: Arc<File>,
    pub(crate) bytes: Range<u64>,
}

impl Growth {
    /// It does not wait for the disk, unless that one's queue is full. The next flush still reports any failure.
    pub fn start_writeback(self) {
        let (offset, length) = (self.bytes.start as i64, (self.bytes.end - self.bytes.start) as i64);
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::sync_file_range(self.file.as_raw_fd(), offset, length, libc::SYNC_FILE_RANGE_WRITE) };
    }
}
