//! A pager's pool of zeroed huge frames.

use std::io;

use super::window::MAX_FRAMES;
use crate::addr::BLOCK_PAGES;
use crate::backing::Backing;
use crate::budget::Budget;
use crate::counter::Counter;
use crate::host::{Advice, BLOCK, Mapping, Span};
use crate::{ArenaId, HostNode, PageRange};

pub(super) struct HugePagePool<'c> {
    /// Mapped on demand. Unmapping it when idle also sheds any page table that a split or a
    /// shortage of huge pages left in it, which would keep that frame small for good.
    frames: Option<Mapping>,
    /// Where they lie. A move takes a frame as it is, whatever the policy at its new place.
    node: Option<HostNode>,
    /// The first so many frames are zeroed and resident.
    ready: usize,
    /// How many the next fault is expected to take.
    wanted: usize,
    budget: &'c Budget,
    /// The pages of all pools.
    pooled: &'c Counter,
    arena: ArenaId,
}

impl<'c> HugePagePool<'c> {
    pub(super) fn new(budget: &'c Budget, pooled: &'c Counter, arena: ArenaId) -> Self {
        Self { frames: None, node: None, ready: 0, wanted: 0, budget, pooled, arena }
    }

    pub(super) fn is_short(&self) -> bool {
        self.ready < self.wanted
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.frames.is_some()
    }

    /// Gives up the frames that are not for blocks on `node`.
    fn turn_to(&mut self, node: Option<HostNode>) {
        if std::mem::replace(&mut self.node, node) != node {
            self.empty();
        }
    }

    /// Notes the demand, and says how much of it to plan for: all that the limit and the host allow, and at least one.
    ///
    /// A stream that outruns the pool waits here for the rest. Answering with fewer frames would bring its next fault
    /// sooner, and on each fault the host zeroes a huge page only to throw it away.
    pub(super) fn offer(&mut self, wanted: usize, node: Option<HostNode>) -> usize {
        self.turn_to(node);
        self.wanted = wanted;
        while wanted > 1 && self.is_short() {
            self.refill_one();
        }
        self.ready.clamp(1, wanted)
    }

    /// Zeroes one more frame. A failure only means that fills copy instead, until the next demand.
    pub(super) fn refill_one(&mut self) {
        let budget = self.budget;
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
                self.node.map(|node| frames.all().bind(node)).transpose()?;
                none.insert(frames)
            }
        };
        frames.all().part(self.ready * BLOCK, BLOCK).advise(Advice::PopulateWrite)
    }

    /// Moves frames into whole blocks that have been claimed, and so are charged, once `load` has filled them. Any
    /// failure is left to a copy, which skips the pages that are there, and names a read that fails.
    pub(super) fn move_into(
        &mut self,
        backing: &Backing,
        pages: PageRange,
        load: impl FnOnce(Span<'_>) -> bool,
    ) -> bool {
        self.turn_to(backing.node_of(pages.first().block()));
        let frames = self.take((pages.pages() / BLOCK_PAGES) as usize);
        let moved = frames.is_some_and(|frames| load(frames) && backing.move_in(pages, frames));
        if !moved {
            self.empty();
        }
        moved
    }

    fn take(&mut self, count: usize) -> Option<Span<'_>> {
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
        self.pooled.track(self.arena, before, after);
        self.budget.refund(self.arena, before.saturating_sub(after));
        self.ready = ready;
    }
}
