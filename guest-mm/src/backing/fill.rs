//! Reading faults, and putting pages in.

use std::io::ErrorKind;
use std::time::Duration;

use super::{Backing, Backings};
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, BLOCK, Bytes, PAGE, Span, install};
use crate::mask::Mask;
use crate::{Error, Gfn, PageRange, PageSize};

/// The least that one fill brings in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FillUnit {
    Page,
    /// The whole block if all of it is free, and otherwise a page.
    FreeBlock,
    Block,
}

/// All that the plan of a fill needs to know of a block's backing.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FillRules {
    pub(crate) unit: FillUnit,
    /// Whether a huge frame can be moved in.
    pub(crate) takes_frames: bool,
    /// See [`Backing::shared_pages`].
    pub(crate) shared: Option<Mask>,
    /// The pages beside those that such an image has data for, which are copied.
    pub(crate) copied: Mask,
}

impl Backings {
    /// Gives `found` the page of each fault that waits, up to a small batch, and whether it met write protection.
    /// It does not block.
    pub(crate) fn read_faults(&self, shard: usize, mut found: impl FnMut(Gfn, bool)) -> Result<(), Error> {
        let read = self.shared.uffds[shard].read_faults(|message| {
            found(self.page_at(message.address).expect("only guest memory is registered"), message.write_protected)
        });
        read.map_err(Error::Thread)
    }

    /// Whether a touch raises a signal when the host is short of pages, so that a device must populate first.
    #[inline]
    pub(crate) fn touch_may_fail(&self) -> bool {
        self.mode().is_hugetlb()
    }

    /// For tests of a fill that fails.
    #[cfg(all(test, not(model)))]
    pub(crate) fn zeros(&self) -> Span<'_> {
        self.shared.zeros.all()
    }
}

impl Backing {
    pub(crate) fn fill_rules(&self, block: BlockId) -> FillRules {
        let unit = match self.mode().page_size {
            PageSize::Adaptive => FillUnit::Page,
            PageSize::Transparent => FillUnit::FreeBlock,
            PageSize::Hugetlb => FillUnit::Block,
        };
        let shared = self.shared_pages(block);
        let copied = self.image().zip(shared).map_or(Mask::NONE, |(image, shared)| image.data_of(block) & !shared);
        FillRules { unit, takes_frames: self.mode().features.huge_frames(), shared, copied }
    }

    /// `mask`, and the pages that share a host page with it whatever happens.
    #[inline]
    pub(crate) fn round_up(&self, mask: Mask) -> Mask {
        if self.mode().is_hugetlb() { Mask::ALL } else { mask }
    }

    /// Fills `pages` of one stripe, and wakes their faults. Those that are there stay as they are. `from` gives the
    /// bytes for an offset in `pages`: up to their end, or a block's worth.
    pub(crate) fn copy_in<'b>(
        &self,
        pages: PageRange,
        protected: bool,
        from: impl Fn(usize) -> Bytes<'b>,
    ) -> Result<(), Error> {
        let (uffd, to) = (self.uffd(pages.first()), self.span(pages));
        let copy = |offset, len: usize| uffd.copy(to.part(offset, len), from(offset), protected);
        let host_page = if self.mode().is_hugetlb() { BLOCK } else { PAGE };
        let mut skipped = false;
        for start in (0..to.len()).step_by(BLOCK) {
            let done = install(BLOCK.min(to.len() - start), host_page, |offset, len| copy(start + offset, len));
            skipped |= done.map_err(|error| match error.raw_os_error() {
                Some(libc::ENOMEM) if self.mode().is_hugetlb() => Error::NoHugePages,
                _ => host_call("fill", pages)(error),
            })?;
        }
        // Linux 7.3 calls a hugetlb page present also when the pool has none for it.
        for block in pages.blocks().filter(|_| skipped && self.mode().is_hugetlb()) {
            if !self.in_core(block)?.any() {
                return Err(Error::NoHugePages);
            }
        }
        if skipped { self.wake(pages) } else { Ok(()) }
    }

    /// The same with zeros.
    pub(crate) fn fill_zeros(&self, pages: PageRange, protected: bool) -> Result<(), Error> {
        self.copy_in(pages, protected, |_| self.shared.zeros.all().into())
    }

    /// Moves `frames` into whole blocks, and says whether that has worked. It may fail after moving some.
    pub(crate) fn move_in(&self, pages: PageRange, frames: Span<'_>) -> bool {
        self.uffd(pages.first()).move_in(self.span(pages), frames).is_ok()
    }

    /// Maps pages of the shared image. Nobody is woken before all are there, because KVM's workers copy each page
    /// that they fault on.
    pub(crate) fn map_shared(&self, block: BlockId, mask: Mask, protected: bool) -> Result<(), Error> {
        for pages in mask.ranges(block) {
            let (uffd, to) = (self.uffd(pages.first()), self.span(pages));
            let map = |offset, len| uffd.map_cached(to.part(offset, len), protected);
            install(to.len(), PAGE, map).map_err(host_call("map the image of", pages))?;
        }
        self.wake(self.clip(block))
    }

    /// Whether [`Self::collapse`] can work.
    pub(crate) fn can_collapse(&self) -> bool {
        self.mode().transparent
    }

    /// Makes a huge page of a full block, and says whether it could. After a failure that is left to khugepaged.
    pub(crate) fn collapse(&self, block: BlockId) -> bool {
        let mut waits = [50, 200, 1000, 4000].map(Duration::from_micros).into_iter();
        loop {
            let Err(error) = self.span(block.range()).advise(Advice::Collapse) else { return true };
            // The fault that has just been answered holds its page for a moment.
            let Some(wait) = waits.next().filter(|_| error.kind() == ErrorKind::WouldBlock) else { return false };
            std::thread::sleep(wait);
        }
    }

    /// Has the host kernel back `pages`, as a write to each would.
    pub(super) fn populate(&self, pages: PageRange) -> Result<(), Error> {
        self.span(pages).advise(Advice::PopulateWrite).or_else(|error| match error.raw_os_error() {
            // The last is for a block that is barred for want of a page.
            Some(libc::EFAULT | libc::ENOMEM | libc::EINVAL) if self.mode().is_hugetlb() => Err(Error::NoHugePages),
            // Older hosts lack the advice, and leave it to the touch.
            Some(libc::EINVAL) => Ok(()),
            _ => Err(host_call("fill", pages)(error)),
        })
    }
}
