//! Going on from a copy of the memory file (I12).

use std::fs::File;
use std::sync::Arc;

use crate::addr::BlockId;
use crate::backing::Backing;
use crate::host::BLOCK;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{AddressSpace, ArenaId, Error};

const ARENA: ArenaId = ArenaId(0);

impl AddressSpace {
    /// Whether it has been restored from one. The layers that a clone's pagers map are none.
    pub fn has_memory_file(&self) -> bool {
        self.backings.memory_file().is_some()
    }

    /// Goes on from `copy`, which must equal the memory file of the restore. That file may change or shrink
    /// afterwards. Nobody may touch guest memory during the call, and the contents stay as they are.
    ///
    /// # Errors
    /// With [`Paging::SharedImage`](crate::Paging::SharedImage), that the copy is no memfd and on no tmpfs, or has holes that
    /// [`Manifest::copy`](crate::Manifest::copy) would not leave. After [`Error::Host`] memory may have been lost, and the guest must not run again.
    pub fn replace_memory_file(&self, copy: Arc<File>) -> Result<(), Error> {
        self.end_loans()?;
        if !self.backings.replace_memory_file(copy)? {
            return Ok(());
        }
        let mut buffers = [(); 2].map(|()| vec![0; BLOCK]);
        if self.pager_threads() == 0 {
            let _at_rest = (self.map.two_level.global_write(), self.reclaim.hold_drains());
            return self.blocks().try_for_each(|(backing, block)| backing.remap(block, &mut buffers));
        }
        self.blocks().try_for_each(|(backing, block)| self.remap_trapped(backing, block, &mut buffers[0]))
    }

    fn blocks(&self) -> impl Iterator<Item = (&Backing, BlockId)> {
        self.backings.iter().flat_map(|backing| backing.range().blocks().map(move |block| (backing, block)))
    }

    /// The evictor, a wake, a departure and faults from before the pause may all be at work.
    fn remap_trapped(&self, backing: &Backing, block: BlockId, held: &mut [u8]) -> Result<(), Error> {
        let _closed = self.map.gate.close(backing.clip(block), self.map.access_wait)?;
        // A live copy may fault, so it is awaited before the lock that its pager may need.
        let no_drain = self.reclaim.hold_drains();
        self.captures.copy.wait_for(ARENA, &[block]);
        drop(no_drain);
        let _at_rest = (self.map.two_level.global_write(), self.reclaim.hold_drains());
        let is_steady = |pages: &Pages, flags: &Flags| !pages.busy().any() && !flags.protection_locked;
        let pages = self.table.update_when(ARENA, block, is_steady, |pages, flags| {
            // A forbidden access faults again, and is barred again.
            (pages.discarding, pages.barred, flags.protection_locked) = (Mask::ALL, Mask::NONE, true);
            *pages
        });
        let moved = backing.remap_trapped(block, &pages, held);
        self.table.update(ARENA, block, |pages, _| pages.discarding = Mask::NONE);
        moved.and(backing.unlock_protection(&self.table, ARENA, block))
    }
}
