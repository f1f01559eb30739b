//! Refuses a fork that would run the host or the cgroup out of memory, since the parent would be killed for it.
//!
//! The image is written by the parent, and its size is known only once its pages of zeros have been left out. So the
//! memory that is left is looked at before the clones start, and again while the image grows.

use std::io::{self, PipeReader, Read};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::broker::{self, Request};
use guest_mm::ByteSize;

use crate::config::VmConfig;

/// What is left to the parent, and covers the block that is being written.
const MARGIN: u64 = ByteSize::from_mib(8).bytes();

/// What the host and the cgroups have left.
pub(crate) fn free_memory() -> io::Result<ByteSize> {
    let mut bytes = [0; 8];
    broker::open::<PipeReader>(Request::FreeMemory)?.read_exact(&mut bytes)?;
    Ok(ByteSize::new(u64::from_le_bytes(bytes)))
}

pub(super) struct Admission {
    /// The margin and the clones' processes.
    overhead: u64,
    /// The most that the new layer may take.
    room: Option<ByteSize>,
    /// How large the image may get before the next look.
    next_look: u64,
}

impl Admission {
    /// Fails if not even the clones' processes fit.
    pub(super) fn new(parent: &VmConfig, clones: usize, room: Option<ByteSize>) -> Result<Self> {
        let overhead = MARGIN + parent.overhead(ByteSize::ZERO).bytes() * clones as u64;
        let mut this = Self { overhead, room, next_look: 0 };
        this.look(0).map(|()| this)
    }

    /// The image `holds` so many bytes, or is about to.
    fn look(&mut self, holds: u64) -> Result<()> {
        let free = free_memory().context("cannot tell whether the clones fit into memory")?;
        let needed = self.overhead;
        ensure!(
            needed <= free.bytes(),
            "the fork does not fit into memory: its image and clones need more than {} MiB, and the host or the \
             cgroup has {} MiB left: give it more, or fork fewer clones",
            ByteSize::new(holds + needed).mib(),
            ByteSize::new(holds + free.bytes()).mib(),
        );
        // Half is left for whatever else grows meanwhile.
        self.next_look = holds + (free.bytes() - needed) / 2;
        Ok(())
    }

    /// The same if a look is due.
    pub(super) fn admit(&mut self, holds: ByteSize) -> Result<()> {
        if let Some(room) = self.room.filter(|&room| holds > room) {
            bail!("the fork does not fit: its new layer needs more than the {room} that there is room for");
        }
        if holds.bytes() < self.next_look { Ok(()) } else { self.look(holds.bytes()) }
    }
}
