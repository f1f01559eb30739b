//! A space without threads, whose pagers and reclaimer a [trace](crate::trace) plays too.

use std::sync::Arc;

use crate::{AddressSpace, Config, Error, Gfn};

impl AddressSpace {
    /// A touch that [`Self::trapping_shard`] names a shard for would wait for ever.
    pub fn played(config: &Config) -> Result<Self, Error> {
        Self::without_threads(config, Arc::new(|error| panic!("{error}")))
    }

    /// Whether a touch of `page` faults.
    pub fn is_absent(&self, page: Gfn) -> Result<bool, Error> {
        Ok(!self.backings.of(page).in_core(page.block())?.has(page.offset()))
    }

    /// The shard whose pager would get that fault. `None` if the host kernel serves it.
    pub fn trapping_shard(&self, page: Gfn) -> Option<usize> {
        (!self.table.read(page.block()).1.is_delegated).then(|| self.backings.of(page).shard(page))
    }

    /// Does what that pager would.
    pub fn play_pager(&self, shard: usize, page: Gfn) -> Result<(), Error> {
        self.faults.pager(self.arenas.pager(shard)).serve(page, false)
    }

    /// Does what the reclaimer would when a target is reached.
    pub fn play_reclaimer(&self) -> Result<(), Error> {
        self.reclaim.drain_all()
    }
}
