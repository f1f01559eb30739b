//! Bringing cold pages back, with read-ahead.

use std::ops::Range;

use super::Pager;
use super::window::{self, Stream};
use crate::cold::{Recall, STRIDE, Shelved};
use crate::host::PAGE;
use crate::stats::Event;
use crate::table::{Flags, Mask, Pages};
use crate::{Error, Gfn};

/// Cold pages that a pager has claimed. They stay cold too, until they are published.
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Refault<'c> {
    /// The one that is needed.
    page: Gfn,
    mask: Mask,
    recall: Recall<'c>,
    protected: bool,
    /// They have come back so soon that they count as hot.
    proves: bool,
}

impl<'c> Pager<'c> {
    /// Chooses what to read for a fault on a cold page, and claims it. `None` if there is no room.
    ///
    /// What comes with a page that proves itself is kept as long as that, so there the window follows only
    /// a run of proven pages.
    pub(super) fn claim_refault(
        &self,
        page: Gfn,
        stream: Option<Stream>,
        (pages, flags, shelf): (&mut Pages, &mut Flags, &mut Shelved),
    ) -> Option<Refault<'c>> {
        let (core, offset) = (self.core, page.offset());
        let (proven, era) = shelf.as_ref().map_or((Mask::NONE, 0), |shelf| (shelf.proven, shelf.era_of(offset)));
        let proves = core.budget.limit().is_some_and(|limit| core.store().era() - era < limit.pages());
        let wanted = match stream {
            _ if proves => window::along(offset, proven),
            Some(_) => Mask::ALL,
            None => window::along(offset, pages.resident),
        };
        let refault = self.claim_cold(page, wanted & !pages.ballooned, (pages, flags, shelf))?;
        Some(Refault { proves, ..refault })
    }

    /// Claims a cold page, and those of the `wanted` ones that one fill can serve with it.
    pub(super) fn claim_cold(
        &self,
        page: Gfn,
        mut wanted: Mask,
        (pages, flags, shelf): (&mut Pages, &mut Flags, &mut Shelved),
    ) -> Option<Refault<'c>> {
        let protected = pages.protected.has(page.offset());
        wanted.insert(page.offset());
        let mask = wanted & pages.cold & !pages.busy() & if protected { pages.protected } else { !pages.protected };
        self.mark(pages, flags, mask, false).then(|| {
            let recall = self.core.store().recall(self.arena, page.block(), shelf.as_deref(), mask);
            Refault { page, mask, recall, protected, proves: false }
        })
    }

    /// A page that cannot be read stays cold. That is an error only for the one that is needed.
    pub(crate) fn refault(&mut self, refault: Refault<'_>) -> Result<(), Error> {
        let (core, &Refault { page, mask, proves, .. }) = (self.core, &refault);
        let mut strides = mask
            .hull()
            .into_iter()
            .flat_map(|all| all.clone().step_by(STRIDE).map(move |at| at..all.end.min(at + STRIDE)));
        let whole = strides.try_for_each(|offsets| self.bring_back(&refault, offsets));
        let is_whole = whole.is_ok();
        let result = whole.or_else(|_| self.bring_back(&refault, page.offset()..page.offset() + 1));
        let back = if is_whole { mask } else { mask & core.host.in_core(page.block()).unwrap_or(Mask::NONE) };
        core.table.update_shelf(self.arena, page.block(), |pages, flags, shelf| {
            core.store().forget(self.arena, pages, shelf, back);
            if proves {
                let shelf = shelf.get_or_insert_default();
                (shelf.proven, shelf.proven_at) = (shelf.proven | back, flags.filled_at);
            }
        });
        core.events.add(self.arena, Event::Refault, 1);
        core.events.add(self.arena, Event::PageRefaulted, back.count());
        self.release(page.block(), mask, mask & !back, |_| {}).and(result)
    }

    fn bring_back(&mut self, refault: &Refault<'_>, offsets: Range<usize>) -> Result<(), Error> {
        let (mask, block) = (refault.mask & Mask::span(offsets.clone()), refault.page.block());
        let place = |run: &Range<usize>| (run.start - offsets.start) * PAGE..(run.end - offsets.start) * PAGE;
        self.buffer.resize(self.buffer.len().max(offsets.len() * PAGE), 0);
        (mask & !refault.recall.data()).runs().for_each(|zeros| self.buffer[place(&zeros)].fill(0));
        refault.recall.read(offsets.clone(), &mut self.buffer, &mut self.scratch)?;
        mask.runs().try_for_each(|run| {
            let bytes = &self.buffer[place(&run)];
            self.copy(block.pages(run), refault.protected, |offset| bytes[offset..].into())
        })
    }
}
