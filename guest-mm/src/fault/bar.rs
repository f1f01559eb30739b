//! Faults that get no page.

use super::{Faults, Pager};
use crate::addr::BlockId;
use crate::events::Event;
use crate::mask::Mask;
use crate::{Error, Gfn};

impl Pager<'_> {
    /// Arranges that a real access raises a signal, and lets the fault go on to find that out. The
    /// message alone proves nothing: it may be stale, or come from a KVM worker, which always writes.
    pub(super) fn bar(&self, page: Gfn, write_protected: bool) -> Result<(), Error> {
        let Faults { table, backings, events, last_refused, .. } = self.faults;
        let backing = backings.of(page);
        let mask = backing.round_up(Mask::of(page.block(), page.range()));
        events.add(self.arena, Event::RefusedFault, 1);
        *last_refused.lock() = Some(page.gpa());
        // A bridge would wipe the poison out again, so a running one ends first.
        table.update_when(
            self.arena,
            page.block(),
            |pages, _| !pages.discarding.has(page.offset()),
            |pages, flags| {
                pages.barred |= mask;
                flags.has_host_table = true;
            },
        );
        mask.ranges(page.block())
            .try_for_each(|pages| if write_protected { backing.bar_writes(pages) } else { backing.bar(pages) })
    }

    /// Bars a block that the host has no page for, unless somebody has found one meanwhile. Trying again would hold
    /// whoever faulted for as long as the shortage lasts, and KVM waits for its workers' faults when a VM is closed.
    pub(super) fn bar_for_shortage(&self, block: BlockId) -> Result<(), Error> {
        let Faults { map, table, backings, .. } = self.faults;
        let _mode = map.two_level.local_read(self.arena);
        let _locked = map.lock(self.arena, block.range());
        let is_absent = table.update(self.arena, block, |pages, _| {
            let is_absent = pages.vacant().is_full();
            if is_absent {
                pages.barred = Mask::ALL;
            }
            is_absent
        });
        if is_absent { backings.of_block(block).bar(block.range()) } else { Ok(()) }
    }

    pub(super) fn lift_shortage(&self, block: BlockId) -> Result<(), Error> {
        let Faults { map, table, backings, .. } = self.faults;
        let _mode = map.two_level.local_read(self.arena);
        let _locked = map.lock(self.arena, block.range());
        backings.of_block(block).unbar(table, self.arena, block.range())
    }
}
