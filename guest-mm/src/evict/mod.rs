//! Eviction: which pages go to the cold store, and when.
//!
//! Threads: the evictor, or a caller of [`Evictor::evict_all`], holds the store's segments while it works. Its helpers
//! compress and encrypt further blocks, and write earlier segments, at the same time.
//! Guarantees: a page is unmapped only once its copy is whole (I1). Whoever evicts needs no pager, and no lock of
//! the map (I10).

mod ahead;
mod eviction;
mod thread;
mod victims;
mod wake;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::addr::BLOCK_PAGES;
use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::{ColdBlock, Store, Table};
use crate::delegation::Delegation;
use crate::events::{Event, Events};
use crate::fault::Faults;
use crate::host::IoBuffer;
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::mask::Mask;
use crate::reclaim::Reclaim;
use crate::table::{Flags, is_filled};
use crate::{ArenaId, ByteSize, Error};

pub(crate) struct Evictor {
    pub(crate) store: Arc<Store>,
    /// That of drains, which take turns with evictions.
    pub(crate) arena: ArenaId,
    /// The most that evict side by side.
    pub(crate) threads: usize,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) reclaim: Arc<Reclaim>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) delegation: Arc<Delegation>,
    pub(crate) events: Arc<Events>,
    pub(crate) faults: Arc<Faults>,
    pub(crate) sleep: wake::Sleep,
    pub(crate) on_shortage: Arc<OnShortage>,
}

pub(crate) type OnShortage = OnceLock<Box<dyn Fn() + Send + Sync>>;

impl Evictor {
    /// How long faults have waited for cold pages and for room.
    pub(crate) fn stalled_for(&self) -> Duration {
        Duration::from_nanos(self.events.sum(Event::StallNanosecond)) + self.budget.starved_for()
    }

    fn note_shortage(&self) {
        self.events.add(self.arena, Event::Shortage, 1);
        self.on_shortage.get().inspect(|tell| tell());
    }

    pub(crate) fn evict_all(&self, progress: impl FnMut(ByteSize)) -> Result<ByteSize, Error> {
        if !(self.budget.is_far() && self.budget.try_charge(self.arena, BLOCK_PAGES)) {
            return self.evict_each(None, progress);
        }
        let mut bounce = IoBuffer::default();
        bounce.make_huge();
        let result = self.evict_each(Some(&mut bounce), progress);
        drop(bounce);
        self.budget.refund(self.arena, BLOCK_PAGES);
        result
    }

    /// It takes the segments anew for each round, so that the evictor's thread can serve a limit meanwhile.
    fn evict_each(
        &self,
        mut bounce: Option<&mut IoBuffer>,
        mut progress: impl FnMut(ByteSize),
    ) -> Result<ByteSize, Error> {
        let Self { store, table, .. } = self;
        self.reclaim.drain_all()?;
        self.delegation.recall_all(self.arena)?;
        self.settle_credit()?;
        self.fall_asleep();
        let turns = |block| table.read(block).0.private().count().div_ceil(self.budget.eviction_grain()) as usize;
        let blocks = table.existing(self.map.layout.extent());
        let blocks = blocks.flat_map(|(block, _)| std::iter::repeat_n(block, turns(block)));
        let mut blocks = blocks.take_while(|_| self.sleep.is_asleep());
        let (mut round, mut evicted) = (VecDeque::new(), 0);
        loop {
            for block in blocks.by_ref().take(self.threads - round.len()) {
                self.delegation.recall(self.arena, block)?;
                // A touch returns before its fill is published.
                table.update_when(self.arena, block, is_filled, |_, _| ());
                round.push_back(block);
            }
            let (mut segments, most) = (store.segments.lock(), round.len());
            if most == 0 {
                segments.release_unused(store);
                let all = segments.staged();
                segments.write(store, all, bounce)?;
                segments.release_unused(store);
                return Ok(ByteSize::from_pages(evicted));
            }
            let victims = std::iter::from_fn(|| round.pop_front()).map(|block| (block, all_pages));
            let full = segments.staged().saturating_sub(self.threads);
            let (written, pages) = segments
                .write_while(store, full, bounce.as_deref_mut(), |segments| self.evict(segments, most, victims));
            written?;
            match pages? {
                Some(pages) => evicted += pages,
                None if full == 0 => segments.write(store, 1, bounce.as_deref_mut())?,
                None => {}
            }
            progress(ByteSize::from_pages(evicted));
        }
    }
}

pub(crate) fn all_pages(_: &Flags, _: Option<&ColdBlock>) -> Mask {
    Mask::ALL
}
