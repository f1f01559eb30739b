//! The parts of the guest-physical address space, and what their ranges can be.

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
