//! A disk as a stack of layers: sealed ones that many disks share, under one that is private.
//!
//! A disk is a folder. `top.qcow2` takes the guest's writes, and its backing files are the sealed layers. Disks share a
//! layer by hard links, so each folder is whole by itself, and the file system frees a layer with its last user.
//!
//! | Type | Is |
//! |---|---|
//! | [`View`] | Sealed layers, which read as one moment of a disk |
//! | [`Overlay`] | A layer that is being written, over a view |
//! | [`Stack`] | A guest's disk: an overlay in its folder, which can be flushed, sealed and merged while in use |
//! | [`Folder`] | The way to a folder's files, for a process that may open none itself |
//!
//! The crate `imago` reads and writes the tables of qcow2. The data does not pass through it: each view has one map of
//! all its layers, so a read costs the same at any depth.

mod buffers;
mod export;
mod extents;
mod folder;
mod layer;
mod merge;
mod name;
mod overlay;
mod qcow;
mod runs;
mod stack;
mod view;
mod writeback;

use std::io;
use std::ops::Range;

pub use buffers::{Destination, Origin};
pub use export::{runs_of_pages, write_sparsely};
pub use folder::{Folder, Local, Operation, flush_folder};
pub use layer::{Layer, Stamp};
pub use merge::{DEEP, TOO_DEEP};
pub use name::{LayerId, Name};
pub use overlay::Overlay;
pub use stack::{NextTop, Stack};
pub use view::View;
pub use writeback::Growth;

/// A layer holds whole pages, which are its clusters. So no write of a Linux guest's copies anything.
pub const PAGE: u64 = 4096;
/// What the tables of qcow2 can describe with such clusters, with room for the tables themselves.
const LARGEST_DISK: u64 = 4 << 40;
/// What one call reads or writes, where a whole layer is walked.
const PIECE: u64 = 1 << 20;

/// By their numbers.
type Pages = Range<u32>;

/// Fails if a disk of so many bytes cannot have layers.
pub fn check_size(bytes: u64) -> io::Result<()> {
    let flaw = || {
        invalid(format!(
            "a disk of more than {} TiB cannot have layers: leave it out, or copy it yourself",
            LARGEST_DISK >> 40
        ))
    };
    if bytes <= LARGEST_DISK { Ok(()) } else { Err(flaw()) }
}

fn pages_covering(bytes: &Range<u64>) -> Pages {
    (bytes.start / PAGE) as u32..bytes.end.div_ceil(PAGE) as u32
}

fn offset_of(page: u32) -> u64 {
    u64::from(page) * PAGE
}

/// The bytes of `pages` that lie `within`.
fn bytes_of(pages: &Pages, within: &Range<u64>) -> Range<u64> {
    offset_of(pages.start).max(within.start)..offset_of(pages.end).min(within.end)
}

fn pieces(bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    bytes.clone().step_by(PIECE as usize).map(move |start| start..(start + PIECE).min(bytes.end))
}

fn length(bytes: &Range<u64>) -> usize {
    (bytes.end - bytes.start) as usize
}

fn is_zeros(page: &[u8]) -> bool {
    page == &[0; PAGE as usize][..page.len()]
}

fn invalid(flaw: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, flaw.into())
}
