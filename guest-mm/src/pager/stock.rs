//! A shard's stock of zeroed huge frames.

use std::io;

use super::window::MAX_FRAMES;
use crate::ArenaId;
use crate::addr::BLOCK_PAGES;
use crate::counter::Counter;
use crate::host::{Advice, BLOCK, Mapping, Span};

pub(super) struct Stock<'c> {
    /// Mapped on demand. Unmapping it when idle also sheds any page table that a split or a
    /// shortage of huge pages left in it, which would keep that frame small for good.
    frames: Option<Mapping>,
    /// The first so many frames are zeroed and resident.
    ready: usize,
    /// How many the next fault is expected to take.
    wanted: usize,
    counter: &'c Counter,
    arena: ArenaId,
}

impl<'c> Stock<'c> {
    pub(super) fn new(counter: &'c Counter, arena: ArenaId) -> Self {
        Self { frames: None, ready: 0, wanted: 0, counter, arena }
    }

    pub(super) fn is_short(&self) -> bool {
        self.ready < self.wanted
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.frames.is_some()
    }

    /// Notes the demand, and says how much of it to plan for: what is ready, and at least one.
    pub(super) fn offer(&mut self, wanted: usize) -> usize {
        self.wanted = wanted;
        self.ready.clamp(1, wanted)
    }

    /// Zeroes one more frame. A failure only means that fills copy instead, until the next demand.
    pub(super) fn refill_one(&mut self) {
        match self.populate() {
            Ok(()) => self.set_ready(self.ready + 1),
            Err(_) => self.empty(),
        }
    }

    fn populate(&mut self) -> io::Result<()> {
        let frames = match &mut self.frames {
            Some(frames) => frames,
            none => {
                let frames = Mapping::new(MAX_FRAMES * BLOCK)?;
                frames.all().advise(Advice::HugePages)?;
                none.insert(frames)
            }
        };
        frames.all().part(self.ready * BLOCK, BLOCK).advise(Advice::PopulateWrite)
    }

    /// Takes `count` frames out of the stock. The caller moves them away, or empties the stock.
    pub(super) fn take(&mut self, count: usize) -> Option<Span<'_>> {
        if self.ready == 0 {
            self.refill_one();
        }
        self.set_ready(self.ready.checked_sub(count)?);
        Some(self.frames.as_ref()?.all().part(self.ready * BLOCK, count * BLOCK))
    }

    pub(super) fn empty(&mut self) {
        (self.frames, self.wanted) = (None, 0);
        self.set_ready(0);
    }

    fn set_ready(&mut self, ready: usize) {
        self.counter.track(self.arena, self.ready as u64 * BLOCK_PAGES, ready as u64 * BLOCK_PAGES);
        self.ready = ready;
    }
}
