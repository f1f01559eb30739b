//! Lets a stress run see what the devices do to guest memory.

use std::time::Duration;

use guest_mm::{ArenaId, PageRange};

/// A request that changes guest memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Operation {
    /// Pages go into the balloon.
    Inflate,
    /// Pages leave it.
    Deflate,
    /// Free pages are reported.
    Report,
    /// Hotplug memory is plugged.
    Plug,
    /// Hotplug memory is unplugged.
    Unplug,
    /// The arena call that finds a free range and plugs it.
    Alloc,
    /// The arena call that plugs a given range.
    Map,
    /// The arena call that unplugs one.
    Free,
    /// The arena call that forbids writes.
    Protect,
    /// The arena call that allows them again.
    Unprotect,
}

/// Hears of each request that was carried out, on the thread that served it and before the guest does.
pub trait Observer: Send + Sync {
    /// `took` is the time in the address space.
    fn served(&self, arena: ArenaId, operation: Operation, ranges: Vec<PageRange>, took: Duration);
}
