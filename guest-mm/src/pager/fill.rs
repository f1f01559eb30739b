//! Filling claimed pages, and publishing them.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::Pager;
use super::install::install;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::error::host_call;
use crate::host::{Advice, BLOCK, Bytes, PAGE};
use crate::sabotage::Sabotage;
use crate::source::{Source, SourceRef};
use crate::stats::Event;
use crate::table::Mask;
use crate::{Error, PageRange, PageSize};

/// Pages that a pager has claimed. No discard starts on them until they are published (I3).
#[must_use = "the pages stay claimed until they are filled"]
pub(crate) struct Fill<'c> {
    pub(crate) pages: PageRange,
    pub(super) protected: bool,
    pub(super) huge: bool,
    /// `None` for zeros. With one, the pages lie in a single block and were all absent.
    pub(super) source: Option<SourceRef<'c>>,
}

impl Pager<'_> {
    /// If a fill with zeros fails, its pages stay marked as resident, which overstates the count and is
    /// put right by the next fault on them. Those that a source has failed to fill are absent again,
    /// since that fault would give them zeros. So are those that the hugetlb pool had no page for.
    pub(crate) fn fill(&mut self, fill: Fill<'_>) -> Result<(), Error> {
        let core = self.core;
        Sabotage::I3.dawdle();
        let moved = fill.huge && self.move_frames(fill.pages);
        let mut result = match &fill.source {
            _ if moved => Ok(()),
            Some(source) => self.copy_source(&fill, source.as_ref()),
            None => self.copy(&fill, |_| core.zeros.all().into()),
        };
        let undo = result.is_err() && (fill.source.is_some() || core.host.is_hugetlb());
        for block in fill.pages.blocks() {
            let mask = Mask::of(block, fill.pages);
            let collapsed = !moved && result.is_ok() && mask.is_full() && !fill.protected && self.collapse(block);
            let absent = if undo { mask & !core.host.in_core(block).unwrap_or(Mask::NONE) } else { Mask::NONE };
            let parked = core.table.update(self.arena, block, |pages, flags| {
                pages.filling &= !mask;
                pages.resident &= !absent;
                pages.pending &= !absent;
                flags.has_host_table |= fill.huge && !moved;
                if collapsed {
                    (flags.huge, flags.has_host_table) = (true, false);
                }
                std::mem::take(&mut flags.parked)
            });
            if parked {
                result = result.and(core.host.wake(core.host.clip(block)));
            }
        }
        result
    }

    /// MOVE may report an error after moving pages, so any failure is left to a copy, which skips
    /// the pages that are there.
    fn move_frames(&mut self, pages: PageRange) -> bool {
        let (host, count) = (&self.core.host, pages.pages() / BLOCK_PAGES);
        let frames = self.stock.take(count as usize);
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

    fn copy_source(&self, fill: &Fill<'_>, source: &dyn Source) -> Result<(), Error> {
        let mut bytes = vec![0; fill.pages.pages() as usize * PAGE];
        // A pager that died here would leave its claim, and the fault, for ever (I6).
        let read = catch_unwind(AssertUnwindSafe(|| source.read(fill.pages.start(), &mut bytes)));
        read.unwrap_or_else(|_| Err(io::Error::other("it has panicked")))
            .map_err(host_call("read the source of", fill.pages))?;
        self.copy(fill, |offset| bytes[offset..].into())
    }

    /// `from` gives the bytes for an offset in the fill: up to its end, or a block's worth.
    fn copy<'b>(&self, fill: &Fill<'_>, from: impl Fn(usize) -> Bytes<'b>) -> Result<(), Error> {
        let host = &self.core.host;
        let (uffd, to) = (host.uffd(fill.pages.first()), host.span(fill.pages));
        let copy = |offset, len: usize| uffd.copy(to.part(offset, len), from(offset), fill.protected);
        let (granule, mut skipped) = (host.span(host.granule(fill.pages.first())).len(), false);
        for start in (0..to.len()).step_by(BLOCK) {
            let done = install(BLOCK.min(to.len() - start), granule, |offset, len| copy(start + offset, len));
            skipped |= done.map_err(|error| match error.raw_os_error() {
                Some(libc::ENOMEM) if host.is_hugetlb() => Error::NoHugePages,
                _ => host_call("fill", fill.pages)(error),
            })?;
        }
        if skipped { host.wake(fill.pages) } else { Ok(()) }
    }
}
