//! Filling claimed pages, and publishing them.

use super::Pager;
use super::content::Content;
use super::install::install;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::host::{Advice, BLOCK, Bytes, PAGE};
use crate::sabotage::Sabotage;
use crate::source::{self, Source};
use crate::stats::Event;
use crate::table::{Flags, Mask};
use crate::{Error, PageRange, PageSize};

/// Pages that a pager has claimed. No discard starts on them until they are published (I3).
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Fill<'c> {
    pub(crate) pages: PageRange,
    pub(super) protected: bool,
    pub(super) huge: bool,
    /// Whether they counted as resident before the claim.
    pub(super) is_refault: bool,
    pub(super) content: Content<'c>,
}

impl Pager<'_> {
    /// If a fill with zeros fails, its pages stay marked as resident, which overstates the count and is
    /// put right by the next fault on them. Those that a source has failed to fill are absent again,
    /// since that fault would give them zeros. So are those that the hugetlb pool had no page for.
    pub(crate) fn fill(&mut self, fill: Fill<'_>) -> Result<(), Error> {
        let core = self.core;
        Sabotage::I3.dawdle();
        let image = core.image.as_ref().filter(|image| image.data_in(fill.pages).next().is_some());
        let moved = fill.huge && self.move_frames(&fill);
        let mut result = match (&fill.content, image) {
            _ if moved => Ok(()),
            (Content::Source(source), _) => self.copy_source(&fill, source.as_ref()),
            (Content::Image, Some(image)) => self.copy_source(&fill, image),
            (&Content::Shared(mask), _) => self.map_shared(&fill, mask),
            _ => self.copy(fill.pages, fill.protected, |_| core.zeros.all().into()),
        };
        let has_source = !matches!(fill.content, Content::Zeros) && !fill.is_refault;
        let undo = result.is_err() && (has_source || core.host.is_hugetlb());
        for block in fill.pages.blocks() {
            let mask =
                Mask::of(block, fill.pages) & if let Content::Shared(mask) = fill.content { mask } else { Mask::ALL };
            let collapsed = !moved && result.is_ok() && mask.is_full() && !fill.protected && self.collapse(block);
            result = result.and(self.publish(block, mask, undo, |flags| {
                flags.has_host_table |= fill.huge && !moved;
                if collapsed {
                    (flags.huge, flags.has_host_table) = (true, false);
                }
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
        let absent = if undo { mask & !self.core.host.in_core(block).unwrap_or(Mask::NONE) } else { Mask::NONE };
        self.release(block, mask, absent, note)
    }

    /// The same, for a caller that knows which pages are `absent`.
    pub(super) fn release(
        &self,
        block: BlockId,
        mask: Mask,
        absent: Mask,
        note: impl FnOnce(&mut Flags),
    ) -> Result<(), Error> {
        let core = self.core;
        let parked = core.table.update(self.arena, block, |pages, flags| {
            pages.filling &= !mask;
            pages.resident &= !absent;
            pages.pending &= !absent;
            note(flags);
            std::mem::take(&mut flags.parked)
        });
        core.budget.refund(self.arena, absent.count());
        if parked { core.host.wake(core.host.clip(block)) } else { Ok(()) }
    }

    /// MOVE may report an error after moving pages, so any failure is left to a copy, which skips
    /// the pages that are there, and names a read that fails.
    fn move_frames(&mut self, &Fill { pages, ref content, .. }: &Fill<'_>) -> bool {
        let (host, count) = (&self.core.host, pages.pages() / BLOCK_PAGES);
        let image = self.core.image.as_ref().filter(|_| matches!(content, Content::Image));
        let frames = self.stock.take(count as usize).filter(|frames| {
            image.into_iter().all(|image| {
                image.data_in(pages).all(|part| {
                    let to = frames.part((part.start - pages.start) as usize * PAGE, part.pages() as usize * PAGE);
                    to.read_from(&image.file(), image.layout.offset(part.first())).is_ok()
                })
            })
        });
        let moved = frames.is_some_and(|frames| host.uffd(pages.first()).move_in(host.span(pages), frames).is_ok());
        if moved {
            self.core.events.add(self.arena, Event::HugeFrame, count);
        } else {
            self.stock.empty();
        }
        moved
    }

    /// Makes a huge page of a block that had to be copied, if every block is to be one. After a
    /// failure that is left to khugepaged.
    fn collapse(&self, block: BlockId) -> bool {
        let host = &self.core.host;
        host.page_size == PageSize::Transparent && host.span(block.range()).advise(Advice::Collapse).is_ok()
    }

    fn copy_source(&mut self, fill: &Fill<'_>, source: &dyn Source) -> Result<(), Error> {
        let mut buffer = std::mem::take(&mut self.buffer);
        let result = fill.pages.chunks(BLOCK_PAGES).try_for_each(|pages| {
            buffer.clear();
            buffer.resize(pages.pages() as usize * PAGE, 0);
            source::read(source, pages, &mut buffer)?;
            self.copy(pages, fill.protected, |offset| buffer[offset..].into())
        });
        self.buffer = buffer;
        result
    }

    /// Nobody is woken before all are there, because KVM's workers copy each page that they fault on.
    fn map_shared(&self, fill: &Fill<'_>, mask: Mask) -> Result<(), Error> {
        let (host, block) = (&self.core.host, fill.pages.first().block());
        for pages in (mask & Mask::of(block, fill.pages)).ranges(block) {
            let (uffd, to) = (host.uffd(pages.first()), host.span(pages));
            let map = |offset, len| uffd.map_cached(to.part(offset, len), fill.protected);
            install(to.len(), PAGE, map).map_err(host_call("map the image of", pages))?;
        }
        host.wake(fill.pages)
    }

    /// `from` gives the bytes for an offset in `pages`: up to their end, or a block's worth.
    pub(super) fn copy<'b>(
        &self,
        pages: PageRange,
        protected: bool,
        from: impl Fn(usize) -> Bytes<'b>,
    ) -> Result<(), Error> {
        let host = &self.core.host;
        let (uffd, to) = (host.uffd(pages.first()), host.span(pages));
        let copy = |offset, len: usize| uffd.copy(to.part(offset, len), from(offset), protected);
        let (granule, mut skipped) = (host.span(host.granule(pages.first())).len(), false);
        for start in (0..to.len()).step_by(BLOCK) {
            let done = install(BLOCK.min(to.len() - start), granule, |offset, len| copy(start + offset, len));
            skipped |= done.map_err(|error| match error.raw_os_error() {
                Some(libc::ENOMEM) if host.is_hugetlb() => Error::NoHugePages,
                _ => host_call("fill", pages)(error),
            })?;
        }
        if skipped { host.wake(pages) } else { Ok(()) }
    }
}
