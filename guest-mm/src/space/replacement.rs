//! Going on from a copy of the memory file (I12).

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use crate::addr::BlockId;
use crate::backing::Backing;
use crate::host::BLOCK;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{AddressSpace, ArenaId, ByteSize, Error, PageRange};

const ARENA: ArenaId = ArenaId(0);
/// So much moves at once where none of it is plugged.
const PART: ByteSize = ByteSize::from_mib(128);
/// For each block during a stall. A hold that outlasts it is that of a thread whose fault has been put off.
const PATIENCE: Duration = Duration::from_millis(10);

impl AddressSpace {
    /// Whether it has been restored from one. The layers that a clone's pagers map are none.
    pub fn has_memory_file(&self) -> bool {
        self.backings.memory_file().is_some()
    }

    /// Goes on from `copy`, which must equal the memory file of the restore. That file may change or shrink
    /// afterwards. Nobody may touch guest memory during the call, and the contents stay as they are. An [`Access`](crate::Access)
    /// whose fault waits for the cold store may go on waiting: the move is an eviction to it. If it is served just then, it may fail.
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
        for backing in self.backings.iter() {
            for part in backing.stripes(backing.range()).flat_map(|stripe| stripe.chunks(PART.pages())) {
                let at_rest = (self.map.two_level.global_write(), self.reclaim.hold_drains());
                if self.is_unused(part) {
                    backing.map_afresh(part)?;
                } else if self.pager_threads() == 0 {
                    part.blocks().try_for_each(|block| backing.remap(block, &mut buffers))?;
                } else {
                    drop(at_rest);
                    part.blocks().try_for_each(|block| self.remap_trapped(backing, block, &mut buffers[0]))?;
                }
            }
        }
        Ok(())
    }

    /// No pager fills or bars a page there for as long as the caller has the whole map locked.
    fn is_unused(&self, part: PageRange) -> bool {
        !self.map.has_plugged(ARENA, part) && self.table.existing(part).next().is_none()
    }

    /// The evictor, a wake, a departure and faults from before the pause may all be at work.
    fn remap_trapped(&self, backing: &Backing, block: BlockId, held: &mut [u8]) -> Result<(), Error> {
        let (range, gate) = (backing.clip(block), &self.map.gate);
        let closed = gate.close(range, if self.stall().is_some() { PATIENCE } else { self.map.access_wait });
        // With a cold store, holders bear with losing their pages.
        let _closed = if self.has_cold_store() { closed.ok() } else { Some(closed?) };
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
        let protected = if pages.private().any() { backing.write_protect(range, true) } else { Ok(()) };
        gate.note_eviction(range);
        let moved = protected.and_then(|()| backing.remap_trapped(block, &pages, held));
        self.table.update(ARENA, block, |pages, _| pages.discarding = Mask::NONE);
        moved.and(backing.unlock_protection(&self.table, ARENA, block))
    }
}
