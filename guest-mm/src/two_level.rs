//! The two-level lock: one reader-writer lock per arena. A local mode takes the caller's own, and
//! a global mode takes all of them in ascending order.
//!
//! | | GR | GW | LR | LW |
//! |---|---|---|---|---|
//! | GR | yes | no | yes | no |
//! | GW | no | no | no | no |
//! | LR | yes | no | yes | other arenas |
//! | LW | no | no | other arenas | other arenas |

use crate::ArenaId;
use crate::sync::{CachePadded, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub(crate) type Read<'a> = RwLockReadGuard<'a, ()>;
pub(crate) type Write<'a> = RwLockWriteGuard<'a, ()>;

pub(crate) struct TwoLevelLock(Box<[CachePadded<RwLock<()>>]>);

impl TwoLevelLock {
    pub(crate) fn new(arenas: usize) -> Self {
        Self((0..arenas).map(|_| CachePadded::default()).collect())
    }

    /// A lock of one part serves every arena.
    fn part(&self, arena: ArenaId) -> &RwLock<()> {
        &self.0[arena.0.min(self.0.len() - 1)]
    }

    pub(crate) fn local_read(&self, arena: ArenaId) -> Read<'_> {
        self.part(arena).read()
    }

    pub(crate) fn local_write(&self, arena: ArenaId) -> Write<'_> {
        self.part(arena).write()
    }

    pub(crate) fn global_read(&self) -> Vec<Read<'_>> {
        self.0.iter().map(|lock| lock.read()).collect()
    }

    pub(crate) fn global_write(&self) -> Vec<Write<'_>> {
        self.0.iter().map(|lock| lock.write()).collect()
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn modes_exclude_each_other_as_tabled() {
        let lock = TwoLevelLock::new(2);
        // Whether LR and LW could be had, on arena 0 and then on arena 1.
        let open = || {
            [0, 1].map(|i| {
                let readable = lock.0[i].try_read().is_some();
                (readable, lock.0[i].try_write().is_some())
            })
        };
        let held = lock.local_read(ArenaId(0));
        assert_eq!(open(), [(true, false), (true, true)]);
        drop(held);
        let held = lock.local_write(ArenaId(0));
        assert_eq!(open(), [(false, false), (true, true)]);
        drop(held);
        let held = lock.global_read();
        assert_eq!(open(), [(true, false); 2]);
        drop(held);
        let _held = lock.global_write();
        assert_eq!(open(), [(false, false); 2]);
    }
}
