//! Serving one fault, in steps.
//!
//! First with no lock of the address space: claim the pages in the page table, check under that
//! claim that the extent stands, fill, publish. Only a fault that must be refused goes on to take
//! LR and the range lock, which keep a plug or an unprotect from crossing the refusal.

use super::content::Content;
use super::fill::Fill;
use super::refault::Refault;
use super::stock::Stock;
use super::window::{self, Stream};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::extents::Entry;
use crate::host::Protection;
use crate::snapshot::Debt;
use crate::space::Core;
use crate::stats::Event;
use crate::table::{Flags, Mask, Pages};
use crate::{ArenaId, Error, Extent, Gfn, PageRange, PageSize};

pub(crate) enum Step<'c> {
    Fill(Fill<'c>),
    Refault(Refault<'c>),
    /// The limit leaves no room, and the evictor will wake the fault.
    Starved,
    /// The page is busy or owed to a live copy, and whoever ends that will wake the fault.
    Parked,
    /// The page is there; the message is out of date.
    Stale,
    /// The access is not allowed.
    Forbidden,
}

/// One shard's means of serving faults.
pub(crate) struct Pager<'c> {
    pub(super) core: &'c Core,
    pub(super) arena: ArenaId,
    pub(super) stock: Stock<'c>,
    /// What a source or a cold page is read into. It goes when the pager is idle.
    pub(super) buffer: Vec<u8>,
    /// The same for the cold store's records.
    pub(super) scratch: Vec<u8>,
}

impl<'c> Pager<'c> {
    pub(crate) fn new(core: &'c Core, shard: usize) -> Self {
        Self::in_arena(core, core.pager_arena(shard))
    }

    pub(crate) fn in_arena(core: &'c Core, arena: ArenaId) -> Self {
        Self { core, arena, stock: Stock::new(core, arena), buffer: Vec::new(), scratch: Vec::new() }
    }

    pub(crate) fn serve(&mut self, page: Gfn, write_protected: bool) -> Result<(), Error> {
        let (core, arena) = (self.core, self.arena);
        core.events.add(arena, Event::Fault, 1);
        let mut judge = || if write_protected { self.judge_write(page) } else { self.claim(page) };
        let lock = |arena| {
            let mode = core.modes.local_read(arena);
            // Released in this order.
            (core.lock(arena, page.range()), mode)
        };
        let mut locks = (!core.mechanisms.lock_free_faults).then(|| lock(arena));
        let mut step = judge();
        if matches!(step, Step::Forbidden) && locks.is_none() {
            locks = Some(lock(arena));
            step = judge();
        }
        if matches!(step, Step::Forbidden) {
            return self.bar(page, write_protected);
        }
        if core.mechanisms.lock_free_faults {
            drop(locks);
        }
        match step {
            Step::Fill(fill) => self.fill(fill),
            Step::Refault(refault) => match self.refault(refault) {
                Err(Error::ColdStore(_)) => {
                    core.budget.park_unserved(page);
                    Ok(())
                }
                result => result,
            },
            Step::Starved => {
                core.events.add(arena, Event::StarvedFault, 1);
                core.budget.park_starved(page);
                Ok(())
            }
            Step::Parked => {
                core.events.add(self.arena, Event::ParkedFault, 1);
                Ok(())
            }
            Step::Stale | Step::Forbidden => core.host.wake(page.range()),
        }
    }

    fn judge_write(&self, page: Gfn) -> Step<'c> {
        self.core.table.update(self.arena, page.block(), |pages, flags| {
            if pages.protected.has(page.offset()) {
                Step::Forbidden
            } else if self.core.copy.urge(page.block(), flags) || flags.in_span {
                flags.parked = true;
                Step::Parked
            } else {
                Step::Stale
            }
        })
    }

    pub(crate) fn claim(&mut self, page: Gfn) -> Step<'c> {
        let (core, block, offset) = (self.core, page.block(), page.offset());
        let everywhere = (core.host.page_size == PageSize::Transparent).then_some(Stream { streak: 0 });
        let detected = Stream::detect(&core.table, page);
        let stream = detected.or(everywhere);
        let (recording, mut origin) = (core.recording.as_ref().filter(|recording| recording.is_on()), None);
        let mut step = core.table.update_shelf(self.arena, block, |pages, flags, shelf| {
            if pages.busy().has(offset) {
                flags.parked = true;
                return Step::Parked;
            }
            // The discard of an unplugged page waits for a live copy, which may have yet to read it.
            let is_owed = pages.resident.has(offset) && flags.debt != Debt::None;
            let owed = || is_owed.then(|| (page.range(), Entry::of_zeros(Extent::Ram)));
            let Some((extent, entry)) = core.query(self.arena, page, window::reach(block)).or_else(owed) else {
                return if pages.resident.has(offset) { Step::Stale } else { Step::Forbidden };
            };
            if core.host.is_hugetlb() && pages.barred.any() {
                return Step::Stale;
            }
            if pages.cold.has(offset) {
                return self.claim_refault(page, detected, (pages, flags, shelf)).map_or(Step::Starved, Step::Refault);
            }
            let Some((mut content, alike)) = self.content(page, entry, pages) else { return Step::Stale };
            let (is_refault, single) = (pages.resident.has(offset), offset..offset + 1);
            // A page that a live copy has yet to read must come back as protected as it went.
            let protected = pages.protected.has(offset) || is_owed;
            let free = pages.vacant() & !pages.ballooned & alike & Mask::of(block, extent);
            // A page that is not free is filled alone. If it is resident already, the copy finds
            // that out, or else restores the zeros that the host dropped on splitting a huge page.
            let (offsets, huge) = match (stream, &content) {
                _ if core.host.is_hugetlb() => (0..BLOCK_PAGES as usize, false),
                (_, Content::Image) if recording.is_some() => (single, false),
                // These cost no memory, so the whole block is mapped.
                (_, Content::Shared(_)) if free.has(offset) => (0..core.host.clip(block).pages() as usize, false),
                (Some(stream), _) if free.is_full() => {
                    flags.streak = stream.streak;
                    (0..BLOCK_PAGES as usize, !protected && content.fits_frames() && self.takes_huge_frame(flags))
                }
                _ if extent.pages() <= window::SMALL_EXTENT => (free.run_at(offset).unwrap_or(single), false),
                _ => (window::small(offset, pages.resident, free), false),
            };
            let mut mask = Mask::span(offsets.clone());
            if let (Content::Shared(shared), true) = (&mut content, free.has(offset)) {
                (*shared, mask) = (free, free);
            }
            if !self.mark(pages, flags, mask, huge) {
                return Step::Starved;
            }
            origin = Some(entry);
            Step::Fill(Fill { pages: block.pages(offsets), protected, huge, is_refault, content })
        });
        if let (Step::Fill(Fill { content: Content::Image, .. }), Some(recording)) = (&step, recording) {
            recording.note(page);
        }
        if let (Step::Fill(fill @ Fill { huge: true, .. }), Some(stream), Some(origin)) = (&mut step, stream, origin) {
            let stripe = core.host.stripe(page);
            for ahead in 1..self.stock.offer(stream.frames()) as u8 {
                let block = BlockId(block.0 + u64::from(ahead));
                if !stripe.covers(block.range())
                    || !self.claim_ahead(block, origin, stream.streak.saturating_add(ahead))
                {
                    break;
                }
                fill.pages.end += BLOCK_PAGES;
            }
        }
        step
    }

    pub(super) fn takes_huge_frame(&self, flags: &Flags) -> bool {
        self.core.host.features.huge_frames() && !flags.has_host_table
    }

    fn claim_ahead(&self, block: BlockId, origin: Entry, streak: u8) -> bool {
        self.core.table.update(self.arena, block, |pages, flags| {
            let extent = self.core.query(self.arena, block.range().first(), block.range());
            let fits = *pages == Pages::default()
                && self.takes_huge_frame(flags)
                && extent.is_some_and(|(extent, entry)| extent.covers(block.range()) && entry.source == origin.source)
                && self.mark(pages, flags, Mask::ALL, true);
            if fits {
                flags.streak = streak;
            }
            fits
        })
    }

    /// Claims the pages of `mask` for a fill, unless the limit leaves no room for them (I7).
    #[must_use]
    pub(super) fn mark(&self, pages: &mut Pages, flags: &mut Flags, mask: Mask, huge: bool) -> bool {
        if !self.core.budget.try_charge(self.arena, (mask & !pages.resident).count()) {
            return false;
        }
        flags.filled_at = self.core.table.now();
        pages.resident |= mask;
        pages.filling |= mask;
        flags.huge |= huge;
        flags.has_host_table |= !flags.huge;
        true
    }

    /// Arranges that a real access raises a signal, and lets the fault go on to find that out. The
    /// message alone proves nothing: it may be stale, or come from a KVM worker, which always writes.
    fn bar(&self, page: Gfn, write_protected: bool) -> Result<(), Error> {
        let (core, pages) = (self.core, self.core.host.granule(page));
        core.events.add(self.arena, Event::RefusedFault, 1);
        *core.last_refused.lock() = Some(page.gpa());
        // A bridge would wipe the poison out again, so a running one ends first.
        core.table.update_when(
            self.arena,
            page.block(),
            |state, _| !state.discarding.has(page.offset()),
            |state, flags| {
                state.barred |= Mask::of(page.block(), pages);
                flags.has_host_table = true;
            },
        );
        self.bar_in_host(pages, write_protected)
    }

    pub(super) fn bar_in_host(&self, pages: PageRange, write_protected: bool) -> Result<(), Error> {
        let core = self.core;
        if write_protected {
            core.host.protect(pages, Protection::Read)?;
        } else if !core.host.features.poison {
            core.host.protect(pages, Protection::None)?;
        } else if let Err(error) = core.host.uffd(pages.first()).poison(core.host.span(pages))
            && !matches!(error.raw_os_error(), Some(libc::EEXIST | libc::EAGAIN))
        {
            return Err(host_call("poison", pages)(error));
        }
        core.host.wake(pages)
    }
}
