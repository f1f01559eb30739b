//! Eviction: which pages go to the cold store, and when.
//!
//! Threads: the evictor, or a caller of [`Evictor::evict_all`], holds the store's segments while it works.
//! Guarantees: a page is unmapped only once its copy is whole (I1). Whoever evicts needs no pager, and no lock of
//! the map (I10).

mod eviction;
mod thread;
mod victims;

use std::sync::Arc;

use crate::addr::BLOCK_PAGES;
use crate::backing::Backings;
use crate::budget::Budget;
use crate::cold::{Store, Table};
use crate::delegation::Delegation;
use crate::events::Events;
use crate::host::IoBuffer;
use crate::live_copy::LiveCopy;
use crate::map::Map;
use crate::mask::Mask;
use crate::reclaim::Reclaim;
use crate::table::is_filled;
use crate::{ArenaId, ByteSize, Error};

pub(crate) struct Evictor {
    pub(crate) store: Arc<Store>,
    /// That of drains, which take turns with evictions.
    pub(crate) arena: ArenaId,
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) reclaim: Arc<Reclaim>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) delegation: Arc<Delegation>,
    pub(crate) events: Arc<Events>,
}

impl Evictor {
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

    /// It takes the segments anew for each block, so that the evictor's thread can serve a limit meanwhile.
    fn evict_each(
        &self,
        mut bounce: Option<&mut IoBuffer>,
        mut progress: impl FnMut(ByteSize),
    ) -> Result<ByteSize, Error> {
        let Self { store, table, .. } = self;
        self.reclaim.drain_all()?;
        let mut evicted = 0;
        for (block, _) in table.existing(self.map.layout.extent()) {
            if !table.read(block).0.resident.any() {
                continue;
            }
            self.delegation.recall(self.arena, block)?;
            // A touch returns before its fill is published.
            table.update_when(self.arena, block, is_filled, |_, _| ());
            let mut segments = store.segments.lock();
            evicted += loop {
                match self.evict(&mut segments, block, |_, _| Mask::ALL)? {
                    Some(pages) => break pages,
                    None => segments.write_oldest(store, bounce.as_deref_mut())?,
                }
            };
            while segments.staged() > 1 {
                segments.write_oldest(store, bounce.as_deref_mut())?;
            }
            progress(ByteSize::from_pages(evicted));
        }
        let mut segments = store.segments.lock();
        segments.release_unused(store);
        (0..segments.staged()).try_for_each(|_| segments.write_oldest(store, bounce.as_deref_mut()))?;
        Ok(ByteSize::from_pages(evicted))
    }
}
