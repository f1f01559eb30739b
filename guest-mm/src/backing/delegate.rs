//! Switching one block between its pager and the host kernel.
//!
//! A delegated block stays registered for write protection, which live copies and spans need, and which keeps
//! khugepaged from filling its holes. It has a page table by then, so its touches bring small pages.

use std::io;
use std::ops::Range;

use super::Backing;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{PAGE, Traps, install};
use crate::mask::Mask;
use crate::sabotage::Sabotage;
use crate::sync::meet_the_host;
use crate::{Error, Gfn};

/// Which blocks of zeros the host kernel may be left to fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delegable {
    None,
    /// Those that are wholly plugged.
    Plugged,
    All,
}

impl Backing {
    pub(crate) fn delegable(&self, block: BlockId) -> Delegable {
        match self.mode() {
            mode if !mode.delegates || self.clip(block) != block.range() || !self.knows_touched() => Delegable::None,
            mode if mode.features.poison => Delegable::All,
            _ => Delegable::Plugged,
        }
    }

    /// Fills `page` with zeros, unless it is there, and leaves its fault waiting.
    pub(crate) fn fill_quietly(&self, page: Gfn) -> Result<(), Error> {
        let copy = |_, _| self.uffd(page).copy_quietly(self.span(page.range()), self.shared.zeros.all().into());
        install(PAGE, PAGE, copy).map(drop).map_err(host_call("fill", page.range()))
    }

    /// Leaves a block to the kernel, and wakes its faults. This drops the block from the EPT, which costs no shootdown
    /// while the guest has yet to reach its first page. After an error, [`Self::trap`] must follow.
    pub(crate) fn delegate(&self, block: BlockId) -> io::Result<()> {
        let (uffd, span) = (self.uffd(block.range().first()), self.span(block.range()));
        // Registering for fewer traps changes nothing, so the old registration must go first.
        uffd.unregister(span).and_then(|()| uffd.register(span, Traps { missing: false, ..self.mode().traps() }))
    }

    /// Traps a block's faults again, and says which pages the host has then. The `barred` ones stay so.
    pub(crate) fn trap(&self, block: BlockId, barred: Mask) -> Result<Mask, Error> {
        let early = Sabotage::EarlyCensus.is_on().then(|| self.touched_exactly(block));
        meet_the_host();
        // It returns only once the kernel's own faults there are over.
        let uffd = self.uffd(block.range().first());
        uffd.register(self.span(block.range()), self.mode().traps()).map_err(host_call("register", block.range()))?;
        if let Some(touched) = early.unwrap_or_else(|| self.touched_exactly(block))? {
            return Ok(touched & !barred);
        }
        // Every page must count as there, so each must be. One that was not takes no memory for this.
        for pages in (!barred).ranges(block) {
            let span = self.span(pages);
            let map = |offset, len| uffd.zero_at(span.address() + offset, len);
            install(span.len(), PAGE, map).map_err(host_call("fill", pages))?;
        }
        Ok(!barred)
    }

    /// Bars absent `pages` of a block before any fault, and says which it could. It cannot bar one that is backed.
    pub(crate) fn bar_ahead(&self, block: BlockId, pages: Mask) -> Mask {
        let bar = |run: Range<usize>| {
            let range = block.pages(run.clone());
            meet_the_host();
            let result = self.uffd(range.first()).poison(self.span(range));
            Mask::span(result.map_or_else(|partial| run.start..run.start + partial.done / PAGE, |()| run.clone()))
        };
        pages.runs().filter(|_| self.mode().features.poison).map(bar).fold(Mask::NONE, |all, run| all | run)
    }
}
