//! The parts of the guest-physical address space, and what their ranges can be.

use std::fs::File;
use std::sync::Arc;

use crate::{ByteSize, PageRange};

/// What a region is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegionKind {
    /// Plugged from the start.
    Ram,
    /// Unplugged at the start.
    Hotplug {
        /// Kernel paging makes the region inaccessible in pieces of this size, when they are
        /// empty. A multiple of 2 MiB.
        slot: ByteSize,
    },
    /// Unplugged at the start, and handed out by [`Arena::alloc`](crate::Arena::alloc). Half of it
    /// is divided among the arenas, and the rest is shared. There is at most one.
    Pool,
}

/// A part of the guest-physical address space that can hold memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Starts on a 2 MiB boundary and ends below 64 TiB.
    pub range: PageRange,
    /// What it is for.
    pub kind: RegionKind,
}

/// A file that the guest has in its address space, as virtio-pmem gives it. Its pages are those of the host's cache, and so are
/// shared with all who map the file. They count towards no limit, and no capture holds them.
#[derive(Clone, Debug)]
pub struct FileRegion {
    /// Within [the window](crate::Config::file_window). What lies past the file's end reads as zeros at first, and is not kept.
    pub range: PageRange,
    /// It must not be empty, nor become shorter.
    pub file: Arc<File>,
    /// Whether writes are allowed. They reach the file.
    pub is_writable: bool,
}

/// What a plugged range is. An unplugged range has no extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// Memory that reads as zeros, or as its [`Source`](crate::Source), until it is written. Single
    /// pages of it may be in the balloon.
    Ram,
    /// The same, protected against writes.
    ReadOnly,
    /// Memory that went into the balloon as whole 2 MiB blocks.
    Ballooned,
}
