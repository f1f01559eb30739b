//! Who has which arena.

use crate::ArenaId;

/// The callers' arenas come first. After them come one for each shard's pager, and one for whoever drains or evicts.
#[derive(Clone, Copy)]
pub(crate) struct ArenaIds {
    pub(crate) callers: usize,
    pub(crate) shards: usize,
}

impl ArenaIds {
    pub(crate) fn count(self) -> usize {
        self.callers + self.shards + 1
    }

    pub(crate) fn pager(self, shard: usize) -> ArenaId {
        ArenaId(self.callers + shard)
    }

    pub(crate) fn reclaimer(self) -> ArenaId {
        self.pager(self.shards)
    }
}
