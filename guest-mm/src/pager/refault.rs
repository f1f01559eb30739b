//! Bringing cold pages back, with read-ahead.

use std::ops::Range;

use super::Pager;
use super::window::{self, Stream};
use crate::cold::{Guess, Recall, STRIDE, Shelved};
use crate::host::PAGE;
use crate::stats::Event;
use crate::table::{Flags, Mask, Pages};
use crate::{Error, Gfn, Stall};

/// So many proven pages let their block be taken for hot.
const EVIDENCE: u64 = 16;

/// Cold pages that a pager has claimed. They stay cold too, until they are published.
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Refault<'c> {
    /// The one that is needed.
    page: Gfn,
    mask: Mask,
    recall: Recall<'c>,
    protected: bool,
    huge: bool,
    /// They have come back so soon that they count as hot.
    proves: bool,
}

/// The parts in which `mask` is read.
fn strides(mask: Mask) -> impl Iterator<Item = Range<usize>> {
    let all = mask.hull().unwrap_or_default();
    all.clone().step_by(STRIDE).map(move |start| start..all.end.min(start + STRIDE))
}

/// The bytes of `run` in a buffer that starts with `offsets`.
fn place(run: &Range<usize>, offsets: &Range<usize>) -> Range<usize> {
    (run.start - offsets.start) * PAGE..(run.end - offsets.start) * PAGE
}

impl Refault<'_> {
    /// Puts its pages among `offsets` in their places in `buffer`.
    fn read(&self, offsets: Range<usize>, buffer: &mut Vec<u8>, scratch: &mut Vec<u8>) -> Result<(), Stall> {
        buffer.resize(buffer.len().max(offsets.len() * PAGE), 0);
        let zeros = self.mask & Mask::span(offsets.clone()) & !self.recall.data();
        zeros.runs().for_each(|run| buffer[place(&run, &offsets)].fill(0));
        self.recall.read(offsets, buffer, scratch)
    }
}

impl<'c> Pager<'c> {
    /// Chooses what to read for a fault on a cold page, and claims it. `None` if there is no room.
    ///
    /// What comes with a page that proves itself is kept as long as that, so there the window follows only
    /// a run of proven pages, unless the whole block is guessed to be hot.
    pub(super) fn claim_refault(
        &self,
        page: Gfn,
        stream: Option<Stream>,
        (pages, flags, shelf): (&mut Pages, &mut Flags, &mut Shelved),
    ) -> Option<Refault<'c>> {
        let (core, offset) = (self.core, page.offset());
        let (proven, era) = shelf.as_ref().map_or((Mask::NONE, 0), |shelf| (shelf.proven, shelf.era_of(offset)));
        let proves = core.budget.limit().is_some_and(|limit| core.store().era() - era < limit.pages());
        let is_open = shelf.as_ref().is_some_and(|shelf| shelf.guess == Guess::None);
        let guesses = proves && is_open && proven.count() >= EVIDENCE && core.store().affords_guesses();
        let wanted = match stream {
            _ if guesses => Mask::ALL,
            _ if proves => window::along(offset, proven),
            Some(_) => Mask::ALL,
            None => window::along(offset, pages.resident),
        };
        let refault = self.claim_cold(page, wanted & !pages.ballooned, (pages, flags, shelf))?;
        match shelf {
            Some(shelf) if guesses => shelf.guess = Guess::Standing,
            // It has been out of use, so what was known of it no longer holds.
            Some(shelf) if !proves && !proven.any() => shelf.guess = Guess::None,
            _ => {}
        }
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
        let huge = mask.is_full() && !protected && self.takes_huge_frame(flags);
        self.mark(pages, flags, mask, huge).then(|| {
            let recall = self.core.store().recall(self.arena, page.block(), shelf.as_deref(), mask);
            Refault { page, mask, recall, protected, huge, proves: false }
        })
    }

    /// A page that cannot be read stays cold. That is an error only for the one that is needed.
    pub(crate) fn refault(&mut self, refault: Refault<'_>) -> Result<(), Error> {
        let (core, &Refault { page, mask, huge, proves, .. }) = (self.core, &refault);
        let moved = huge && self.move_back(&refault);
        let whole = strides(mask).filter(|_| !moved).try_for_each(|offsets| self.bring_back(&refault, offsets));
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
        let note = |flags: &mut Flags| {
            if huge && !moved {
                (flags.huge, flags.has_host_table) = (false, true);
            }
        };
        self.release(page.block(), mask, mask & !back, note).and(result)
    }

    /// Any failure is left to a copy, as with a fill.
    fn move_back(&mut self, refault: &Refault<'_>) -> bool {
        let (host, pages) = (&self.core.host, refault.page.block().range());
        let moved = self.stock.take(1).is_some_and(|frame| {
            let mut load = |offsets: Range<usize>| {
                let to = frame.part(offsets.start * PAGE, offsets.len() * PAGE).volatile();
                refault.read(offsets, &mut self.buffer, &mut self.scratch).map(|()| to.copy_from(&self.buffer))
            };
            strides(Mask::ALL).all(|offsets| load(offsets).is_ok())
                && host.uffd(pages.first()).move_in(host.span(pages), frame).is_ok()
        });
        if moved {
            self.core.events.add(self.arena, Event::HugeFrame, 1);
        } else {
            self.stock.empty();
        }
        moved
    }

    fn bring_back(&mut self, refault: &Refault<'_>, offsets: Range<usize>) -> Result<(), Error> {
        refault.read(offsets.clone(), &mut self.buffer, &mut self.scratch)?;
        (refault.mask & Mask::span(offsets.clone())).runs().try_for_each(|run| {
            let bytes = &self.buffer[place(&run, &offsets)];
            self.copy(refault.page.block().pages(run), refault.protected, |offset| bytes[offset..].into())
        })
    }
}
