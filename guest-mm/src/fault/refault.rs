//! Bringing cold pages back, with read-ahead.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use super::plan::takes_huge_frame;
use super::readers::Read;
use super::window::{self, Stream};
use super::{Faults, Pager};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::cold::{ColdBlock, ColdRead, HotGuess, STRIDE};
use crate::config::cores;
use crate::events::Event;
use crate::helpers::{share_out, shares};
use crate::host::{FilePart, IoBuffer, PAGE, Span};
use crate::mask::Mask;
use crate::table::{Flags, Pages};
use crate::{ArenaId, Error, Gfn, PageSet, Stall};

/// So many active pages let their block be taken for hot.
const EVIDENCE: u64 = 16;

/// Cold pages that a pager has claimed. They stay cold too, until they are published.
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Refault<'c> {
    /// The one that is needed.
    pub(super) page: Gfn,
    mask: Mask,
    read: ColdRead<'c>,
    protected: bool,
    huge: bool,
    /// They have come back so soon that they count as hot.
    activates: bool,
    /// The most pages that one read spans.
    stride: usize,
    pub(super) since: Instant,
}

/// The bytes of `run` in a buffer that starts with `offsets`.
fn place(run: &Range<usize>, offsets: &Range<usize>) -> Range<usize> {
    (run.start - offsets.start) * PAGE..(run.end - offsets.start) * PAGE
}

impl Refault<'_> {
    /// The parts in which it is read.
    fn strides(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (all, stride) = (self.mask.hull().unwrap_or_default(), self.stride);
        all.clone().step_by(stride).map(move |start| start..all.end.min(start + stride))
    }

    pub(super) fn file_part(&self) -> Option<FilePart> {
        (self.strides().count() == 1).then(|| self.read.file_part())?
    }

    /// Puts its pages among `offsets` in their places in `buffer`.
    fn read(&self, offsets: Range<usize>, buffer: &mut Vec<u8>, scratch: &mut IoBuffer) -> Result<(), Stall> {
        buffer.resize(buffer.len().max(offsets.len() * PAGE), 0);
        let zeros = self.mask & Mask::span(offsets.clone()) & !self.read.data();
        zeros.runs().for_each(|run| buffer[place(&run, &offsets)].fill(0));
        self.read.read(offsets, buffer, scratch)
    }
}

impl Faults {
    /// Brings back those of the `wanted` pages that are cold, and returns those for which the limit has no room. One that cannot be
    /// read is left to its own fault.
    pub(crate) fn fetch_cold(&self, wanted: &PageSet) -> PageSet {
        let (blocks, mut left) = (Vec::from_iter(wanted.blocks()), PageSet::default());
        // Blocks differ widely in their cost, so each thread takes the next. Relaxed: it only hands out numbers.
        let next = AtomicUsize::new(0);
        let fetch = |_| {
            let (mut pager, mine) =
                (self.pager(ArenaId(0)), std::iter::from_fn(|| blocks.get(next.fetch_add(1, Relaxed))));
            Vec::from_iter(mine.map(|&(block, mask)| (block, pager.fetch_cold(block, mask))))
        };
        // Half of them wait for the disk at any time.
        let threads = shares(&blocks, cores().saturating_add(cores().get())).collect();
        share_out("wake", threads, || (), fetch).into_iter().flatten().for_each(|(block, mask)| left.add(block, mask));
        left
    }
}

impl<'f> Pager<'f> {
    fn fetch_cold(&mut self, block: BlockId, mut wanted: Mask) -> Mask {
        let Faults { table, budget, .. } = self.faults;
        loop {
            let claimed = table.update_attached(self.arena, block, |pages, flags, cold| {
                wanted &= pages.cold & !(pages.busy() | pages.ballooned);
                let first = wanted.ranges(block).next().filter(|_| budget.has_spare(wanted.count()))?.first();
                self.claim_cold(first, wanted, pages, flags, cold.as_deref())
            });
            let Some(refault) = claimed else { return wanted };
            wanted &= !refault.mask;
            let _ = self.refault(Refault { stride: BLOCK_PAGES as usize, ..refault });
        }
    }

    /// Chooses what to read for a fault on a cold page, and claims it. `None` if there is no room.
    ///
    /// What comes with a page that becomes active is kept as long as that, so there the window follows only
    /// a run of active pages, unless the whole block is guessed to be hot.
    pub(super) fn claim_refault(
        &self,
        page: Gfn,
        stream: Option<Stream>,
        pages: &mut Pages,
        flags: &mut Flags,
        cold: &mut Option<Box<ColdBlock>>,
    ) -> Option<Refault<'f>> {
        let store = self.faults.cold.store();
        let cold = cold.as_deref_mut().expect("the block has a cold page");
        let offset = page.offset();
        let distance = store.eviction_clock() - cold.eviction_time(offset);
        let activates = distance < self.faults.budget.horizon();
        let guesses =
            activates && cold.guess == HotGuess::None && cold.active.count() >= EVIDENCE && store.affords_guesses();
        let wanted = match stream {
            _ if guesses => Mask::ALL,
            _ if activates => window::along(offset, cold.active),
            Some(_) => Mask::ALL,
            None => window::along(offset, pages.resident),
        };
        let refault = self.claim_cold(page, wanted & !pages.ballooned, pages, flags, Some(cold))?;
        flags.streak = stream.map_or(flags.streak, |stream| stream.streak);
        if guesses {
            cold.guess = HotGuess::Standing;
        } else if !activates && !cold.active.any() {
            // It has been out of use, so what was known of it no longer holds.
            cold.guess = HotGuess::None;
        }
        Some(Refault { activates, ..refault })
    }

    /// Claims the wholly cold blocks that a stream is about to reach from `block`, so that their reads overlap. Near the
    /// limit they would only push out others.
    pub(super) fn read_ahead(&mut self, block: BlockId, stream: Stream) {
        let Faults { table, budget, .. } = self.faults;
        for ahead in (1..stream.frames() as u8).take_while(|_| budget.is_far()) {
            let block = BlockId(block.0 + u64::from(ahead));
            let is_cold = |pages: &Pages| (pages.cold & !(pages.busy() | pages.protected | pages.ballooned)).is_full();
            if !is_cold(&table.read(block).0) {
                continue;
            }
            let claimed = table.update_attached(self.arena, block, |pages, flags, cold| {
                flags.streak = stream.streak.saturating_add(ahead);
                is_cold(pages)
                    .then(|| self.claim_cold(block.range().first(), Mask::ALL, pages, flags, cold.as_deref()))?
            });
            self.reads.extend(claimed.map(Read::Ahead));
        }
    }

    /// Claims a cold page, and those of the `wanted` ones that one fill can serve with it.
    pub(super) fn claim_cold(
        &self,
        page: Gfn,
        mut wanted: Mask,
        pages: &mut Pages,
        flags: &mut Flags,
        cold: Option<&ColdBlock>,
    ) -> Option<Refault<'f>> {
        let protected = pages.protected.has(page.offset());
        wanted.insert(page.offset());
        wanted &= self.faults.budget.window(page.offset());
        let mask = wanted & pages.cold & !pages.busy() & if protected { pages.protected } else { !pages.protected };
        let rules = self.faults.backings.of(page).fill_rules(page.block());
        let huge = mask.is_full() && !protected && takes_huge_frame(rules, flags);
        self.mark(pages, flags, mask, huge).then(|| {
            let read = self.faults.cold.store().begin_read(self.arena, page.block(), cold, mask);
            Refault { page, mask, read, protected, huge, activates: false, stride: STRIDE, since: Instant::now() }
        })
    }

    /// A page that cannot be read stays cold. That is an error only for the one that is needed.
    pub(crate) fn refault(&mut self, refault: Refault<'_>) -> Result<(), Error> {
        let Faults { table, backings, cold: slot, events, .. } = self.faults;
        let Refault { page, mask, huge, activates, .. } = refault;
        let moved = huge && self.move_back(&refault);
        let whole = refault.strides().filter(|_| !moved).try_for_each(|offsets| self.copy_back(&refault, offsets));
        let is_whole = whole.is_ok();
        let result = whole.or_else(|_| self.copy_back(&refault, page.offset()..page.offset() + 1));
        let back = if is_whole { mask } else { mask & backings.of(page).in_core(page.block()).unwrap_or(Mask::NONE) };
        table.update_attached(self.arena, page.block(), |pages, flags, cold| {
            slot.store().forget(self.arena, pages, cold, back);
            if activates {
                let cold = cold.get_or_insert_default();
                cold.active |= back;
                cold.activated_at = flags.filled_at;
            }
        });
        events.add(self.arena, Event::HugeFrame, moved.into());
        events.add(self.arena, Event::Refault, 1);
        events.add(self.arena, Event::PageRefaulted, back.count());
        let note = |flags: &mut Flags| {
            if huge && !moved {
                flags.huge = false;
                flags.has_host_table = true;
            }
        };
        self.release(page.block(), mask, mask & !back, note).and(result)
    }

    fn move_back(&mut self, refault: &Refault<'_>) -> bool {
        // A frame comes zeroed.
        let load = |frame: Span<'_>| {
            let put = |offset, bytes: &[u8]| frame.part(offset * PAGE, PAGE).volatile().copy_from(bytes);
            refault.strides().all(|offsets| refault.read.visit(offsets, &mut self.scratch, put).is_ok())
        };
        self.pool.move_into(self.faults.backings.of(refault.page), refault.page.block().range(), load)
    }

    fn copy_back(&mut self, refault: &Refault<'_>, offsets: Range<usize>) -> Result<(), Error> {
        refault.read(offsets.clone(), &mut self.buffer, &mut self.scratch)?;
        let backing = self.faults.backings.of(refault.page);
        (refault.mask & Mask::span(offsets.clone())).runs().try_for_each(|run| {
            let bytes = &self.buffer[place(&run, &offsets)];
            backing.copy_in(refault.page.block().pages(run), refault.protected, |offset| bytes[offset..].into())
        })
    }
}
