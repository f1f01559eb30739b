//! Filling pages with bytes of the memory file that the caller has read already.

use super::Pager;
use super::install::install;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::PAGE;
use crate::table::Mask;
use crate::{Error, Gfn, PageRange};

impl Pager<'_> {
    /// `packed` holds the `wanted` pages side by side. Those that are no longer the file's are left alone.
    pub(crate) fn prefetch(&self, block: BlockId, wanted: Mask, packed: &[u8]) -> Result<(), Error> {
        let core = self.core;
        let claimed = core.table.update(self.arena, block, |pages, flags| {
            let (all, mut imaged, mut next) = (core.host.clip(block), Mask::NONE, block.range().start);
            while let Some(rest) = PageRange::between(next, all.end) {
                let found = core.query(self.arena, Gfn(next), rest);
                imaged |=
                    found.filter(|found| core.is_image(found.1)).map_or(Mask::NONE, |found| Mask::of(block, found.0));
                next = found.map_or(next + 1, |found| found.0.end);
            }
            let claimed = wanted & imaged & pages.vacant() & !pages.ballooned & !pages.protected;
            // Under a limit, it would only push out what came before it.
            let fits = claimed.any() && !core.budget.is_pressed() && self.mark(pages, flags, claimed, false);
            if fits { claimed } else { Mask::NONE }
        });
        let result = claimed.runs().try_for_each(|run| {
            let (pages, before) = (block.pages(run.clone()), (wanted & Mask::span(0..run.start)).count() as usize);
            let (uffd, to, from) = (core.host.uffd(pages.first()), core.host.span(pages), &packed[before * PAGE..]);
            let copy = |offset, len| uffd.copy(to.part(offset, len), from[offset..].into(), false);
            install(to.len(), PAGE, copy).map(drop).map_err(host_call("fill", pages))
        });
        self.publish(block, claimed, result.is_err(), |_| {}).and(result)
    }
}
