//! A fault that the hugetlb pool has no page for.
//!
//! Trying again would hold whoever faulted for as long as the pool stays empty, and KVM waits for its
//! workers' faults when a VM is closed. So the block is barred, and a touch of it raises a signal, as
//! it does with kernel paging.

use super::Pager;
use crate::addr::BlockId;
use crate::table::Mask;
use crate::{Arena, Error};

impl Pager<'_> {
    /// Bars the block, unless somebody has found a page for it meanwhile.
    pub(super) fn bar_for_shortage(&self, block: BlockId) -> Result<(), Error> {
        let (core, arena) = (self.core, self.arena);
        let _mode = core.modes.local_read(arena);
        let _guard = core.lock(arena, block.range());
        let absent = core.table.update(arena, block, |pages, _| {
            let absent = pages.vacant().is_full();
            if absent {
                pages.barred = Mask::ALL;
            }
            absent
        });
        if absent { self.bar_in_host(block.range(), false) } else { Ok(()) }
    }

    pub(super) fn lift_shortage(&self, block: BlockId) -> Result<(), Error> {
        let (core, arena) = (self.core, self.arena);
        let _mode = core.modes.local_read(arena);
        let _guard = core.lock(arena, block.range());
        Arena::new(core, arena).unbar(block.range(), core.host.features.poison)
    }
}
