//! A shard's stock of zeroed huge frames.

use std::io;

use super::window::MAX_FRAMES;
use crate::ArenaId;
use crate::addr::BLOCK_PAGES;
use crate::host::{Advice, BLOCK, Mapping, Span};
use crate::space::Core;

pub(super) struct Stock<'c> {
    /// Mapped on demand. Unmapping it when idle also sheds any page table that a split or a
    /// shortage of huge pages left in it, which would keep that frame small for good.
    frames: Option<Mapping>,
    /// The first so many frames are zeroed and resident.
    ready: usize,
    /// How many the next fault is expected to take.
    wanted: usize,
    core: &'c Core,
    arena: ArenaId,
}

impl<'c> Stock<'c> {
    pub(super) fn new(core: &'c Core, arena: ArenaId) -> Self {
        Self { frames: None, ready: 0, wanted: 0, core, arena }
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
        let budget = &self.core.budget;
        if budget.is_pressed() || !budget.try_charge(self.arena, BLOCK_PAGES) {
            return self.empty();
        }
        let populated = self.populate();
        self.set_ready(self.ready + 1);
        if populated.is_err() {
            self.empty();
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

    /// Takes `count` frames out of the stock, for pages that have been claimed, and so are charged. The
    /// caller moves them away, or empties the stock.
    pub(super) fn take(&mut self, count: usize) -> Option<Span<'_>> {
        if (self.ready, count) == (0, 1) {
            self.populate().ok()?;
        } else {
            self.set_ready(self.ready.checked_sub(count)?);
        }
        Some(self.frames.as_ref()?.all().part(self.ready * BLOCK, count * BLOCK))
    }

    pub(super) fn empty(&mut self) {
        (self.frames, self.wanted) = (None, 0);
        self.set_ready(0);
    }

    /// A frame that is added has been charged.
    fn set_ready(&mut self, ready: usize) {
        let [before, after] = [self.ready, ready].map(|frames| frames as u64 * BLOCK_PAGES);
        self.core.stocked.track(self.arena, before, after);
        self.core.budget.refund(self.arena, before.saturating_sub(after));
        self.ready = ready;
    }
}
