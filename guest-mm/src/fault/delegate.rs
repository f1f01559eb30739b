//! Answering a scattered fault by [delegating](crate::delegation) its block.

use super::{Faults, Pager};
use crate::backing::Delegable;
use crate::events::Event;
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{Error, Gfn};

/// A block that a pager has claimed for the kernel.
#[must_use = "the block stays claimed until it is delegated"]
pub(crate) struct Handover {
    /// The one that is needed.
    page: Gfn,
    /// Unplugged and absent. They count as barred already, so that a plug waits and then lifts the bars.
    holes: Mask,
}

impl Pager<'_> {
    /// Call it under the block's lock.
    pub(super) fn claim_block(
        &self,
        page: Gfn,
        delegable: Delegable,
        pages: &mut Pages,
        flags: &mut Flags,
    ) -> Option<Handover> {
        let Faults { map, delegation, .. } = self.faults;
        // An unplug may have changed the map since the plan, and filling the page would then lift its bar.
        let plugged = map.plain_memory_in(self.arena, page.block()).filter(|plugged| plugged.has(page.offset()))?;
        // What an unplug has left resident is barred by its drain.
        let holes = !(plugged | pages.resident | pages.barred);
        let fits = delegable == Delegable::All || plugged.is_full() && !pages.barred.any();
        (fits && delegation.claim(self.arena, page.block(), pages, flags)).then(|| {
            pages.barred |= holes;
            Handover { page, holes }
        })
    }

    /// Where the host refuses, for example for want of mappings, the block stays trapped and gets only that page.
    pub(crate) fn delegate(&self, Handover { page, holes }: Handover) -> Result<(), Error> {
        let Faults { table, backings, delegation, events, .. } = self.faults;
        let (block, backing) = (page.block(), backings.of(page));
        let open = holes & !backing.bar_ahead(block, holes);
        let filled = backing.fill_quietly(page);
        let switch = || events.time(self.arena, Event::HostSerialNanosecond, || backing.delegate(block));
        if filled.is_ok() && !open.any() && switch().is_ok() {
            return self.release(block, Mask::ALL, Mask::NONE, |flags| flags.protection_locked = false);
        }
        table.update(self.arena, block, |pages, flags| {
            pages.barred &= !open;
            flags.parked = true;
        });
        filled
            .and(delegation.recall_claimed(self.arena, block))
            .and(backing.unlock_protection(table, self.arena, block))
    }
}
