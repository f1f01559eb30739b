//! Giving pages back to the host.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use super::Backing;
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Advice, discard_vectored};
use crate::mask::Mask;
use crate::table::Flags;
use crate::{Error, Gfn, PageRange};

/// The parts of host pages that one request frees, which may add up to whole ones.
#[derive(Default)]
pub(crate) struct FreedParts(BTreeMap<BlockId, Mask>);

impl FreedParts {
    /// `mask`, with the earlier parts of its host page.
    pub(crate) fn add(&mut self, backing: &Backing, block: BlockId, mask: Mask) -> Mask {
        if !backing.mode().is_hugetlb() {
            return mask;
        }
        *self.0.entry(block).and_modify(|earlier| *earlier |= mask).or_insert(mask)
    }
}

impl Backing {
    /// What can be discarded of a block once the guest has freed these pages. A host page goes only when they and the
    /// `ballooned` ones are all of it.
    #[inline]
    pub(crate) fn discardable(&self, freed: Mask, ballooned: Mask) -> Mask {
        match self.mode().is_hugetlb() {
            false => freed,
            true if (freed | ballooned).is_full() => Mask::ALL,
            true => Mask::NONE,
        }
    }

    /// Gives the memory behind `ranges` back to the host.
    pub(crate) fn discard(&self, ranges: &[PageRange]) -> Result<(), Error> {
        if let Some(export) = &self.export {
            return ranges.iter().try_for_each(|&range| export.discard(self.range(), range));
        }
        if let Some(pidfd) = self.shared.pidfd.as_ref().filter(|_| ranges.len() > 1) {
            let spans: Vec<_> = ranges.iter().map(|&range| self.span(range)).collect();
            if discard_vectored(pidfd.as_fd(), &spans).is_ok() {
                return Ok(());
            }
            // The plain calls below either succeed or name the range that fails.
        }
        ranges
            .iter()
            .try_for_each(|&range| self.span(range).advise(Advice::DontNeed).map_err(host_call("discard", range)))
    }

    /// Notes that some of a block's pages have been discarded, or the `whole` of it.
    pub(crate) fn note_discard(&self, flags: &mut Flags, whole: bool) {
        flags.has_host_table |= flags.huge && !whole;
        flags.has_host_table &= !(whole && self.mode().features.frees_page_tables);
        flags.huge = false;
        flags.streak = 0;
    }

    /// Whether a block may be one page that [`Self::split`] can split. khugepaged may have made that of any block
    /// that is full, and tells nobody.
    pub(crate) fn may_be_huge(&self, is_known_huge: bool, resident: Mask) -> bool {
        self.mode().transparent && (is_known_huge || resident.is_full())
    }

    /// Splits the huge page that holds `page`, if there is one.
    pub(crate) fn split(&self, page: Gfn) -> Result<(), Error> {
        self.span(page.range()).advise(Advice::Cold).map_err(host_call("split the huge page at", page.range()))
    }

    /// Whether the host may lose the write protection of a page of zeros when it splits a huge page.
    pub(crate) fn splits_may_unprotect(&self) -> bool {
        self.shared.split_probe.as_ref().is_some_and(|probe| !probe.keeps_protection())
    }
}
