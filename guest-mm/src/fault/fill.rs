//! Filling claimed pages, and publishing them.

use std::time::Duration;

use super::plan::{Content, FillPlan};
use super::{Faults, Pager};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::backing::{Backing, FillUnit};
use crate::events::Event;
use crate::host::{FilePart, PAGE, Span};
use crate::mask::Mask;
use crate::memory_file::Room;
use crate::sabotage::Sabotage;
use crate::source::{self, Source, SourceRef};
use crate::table::Flags;
use crate::{Error, PageRange, Parcel};

/// Pages that a pager has claimed. No discard starts on them until they are published (I3).
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Fill<'f> {
    /// From the first to the last. Only a fill with huge frames has several blocks, which are all whole.
    pub(super) pages: PageRange,
    pub(super) plan: FillPlan,
    /// That of the plan's content.
    pub(super) source: Option<SourceRef<'f>>,
}

impl Fill<'_> {
    pub(super) fn file_part(&self, faults: &Faults) -> Option<FilePart> {
        let image = faults.backings.of(self.pages.first()).image();
        image.filter(|_| self.plan.content == Content::Image)?.file_part(self.pages)
    }
}

impl Pager<'_> {
    /// After a failure, the pages that the host lacks are as they were before the claim.
    pub(crate) fn fill(&mut self, fill: Fill<'_>) -> Result<(), Error> {
        self.fill_from(fill, None)
    }

    /// The same, where a `parcel` may stand in for the source.
    pub(super) fn fill_from(&mut self, fill: Fill<'_>, parcel: Option<&Parcel<'_>>) -> Result<(), Error> {
        let Fill { pages, plan, source } = fill;
        let backing = self.faults.backings.of(pages.first());
        // Only a page that nobody waits for can be given back meanwhile, and a drain takes a while to come.
        Sabotage::I3.dawdle(Duration::from_millis(if pages.pages() > 1 { 15 } else { 0 }));
        let image =
            backing.image().filter(|image| plan.content == Content::Image && image.data_in(pages).next().is_some());
        let load = |mut frames: Span<'_>| {
            parcel
                .iter()
                .flat_map(|it| it.runs(plan.mask))
                .for_each(|(run, bytes)| frames.put(run.start * PAGE, bytes));
            image.is_none_or(|image| image.read_data(pages, &mut frames).is_ok())
        };
        let moved = plan.huge && self.pool.move_into(backing, pages, load);
        let source = parcel.map(|parcel| parcel as &dyn Source).or(source.as_ref().map(|source| source.as_ref()));
        let mut result = match (source, image) {
            _ if moved => Ok(()),
            (Some(source), _) => self.copy_source(backing, pages, plan.protected, source),
            (_, Some(image)) if image.file_part(pages).is_some_and(|part| self.scratch.take_fetched(&part)) => {
                let bytes = &*self.scratch.get(pages.size().bytes() as usize).expect("they have been read into it");
                backing.copy_in(pages, plan.protected, |offset| bytes[offset..].into())
            }
            (_, Some(image)) => self.copy_source(backing, pages, plan.protected, image),
            _ if plan.content == Content::Shared => {
                backing.map_shared(pages.first().block(), plan.mask, plan.protected)
            }
            _ => backing.fill_zeros(pages, plan.protected),
        };
        self.faults.events.add(self.arena, Event::HugeFrame, if moved { pages.pages() / BLOCK_PAGES } else { 0 });

        let undo = result.is_err() && !plan.is_refill;
        let was_copied_whole = !moved && result.is_ok() && plan.mask.is_full() && !plan.protected;
        for block in pages.blocks() {
            let collapsed =
                was_copied_whole && backing.fill_rules(block).unit == FillUnit::FreeBlock && backing.collapse(block);
            result = result.and(self.publish(block, plan.mask, undo, |flags| {
                flags.has_host_table = !collapsed && (flags.has_host_table || plan.huge && !moved);
                flags.huge |= collapsed;
            }));
        }
        result
    }

    /// Ends the claim on `mask`. With `undo`, those of its pages that the host lacks are absent again.
    pub(super) fn publish(
        &self,
        block: BlockId,
        mask: Mask,
        undo: bool,
        note: impl FnOnce(&mut Flags),
    ) -> Result<(), Error> {
        let in_core = || self.faults.backings.of_block(block).in_core(block).unwrap_or(Mask::NONE);
        self.release(block, mask, if undo { mask & !in_core() } else { Mask::NONE }, note)
    }

    /// The same, for a caller that knows which pages are `absent`.
    pub(super) fn release(
        &self,
        block: BlockId,
        mask: Mask,
        absent: Mask,
        note: impl FnOnce(&mut Flags),
    ) -> Result<(), Error> {
        let Faults { table, backings, budget, .. } = self.faults;
        let (charged, is_parked) = table.update(self.arena, block, |pages, flags| {
            pages.filling &= !mask;
            pages.pending &= !absent;
            note(flags);
            (pages.vacate(absent), std::mem::take(&mut flags.parked))
        });
        budget.refund(self.arena, charged);
        backings.of_block(block).wake_if(is_parked, block)
    }

    fn copy_source(
        &mut self,
        backing: &Backing,
        pages: PageRange,
        protected: bool,
        source: &dyn Source,
    ) -> Result<(), Error> {
        let buffer = &mut self.buffer;
        pages.chunks(BLOCK_PAGES).try_for_each(|pages| {
            buffer.clear();
            buffer.resize(pages.pages() as usize * PAGE, 0);
            source::read(source, pages, buffer)?;
            backing.copy_in(pages, protected, |offset| buffer[offset..].into())
        })
    }
}
