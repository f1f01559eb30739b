//! Fixing what memory holds at one moment, and reading that block by block.

use std::collections::BTreeMap;

use super::Debt;
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::cold::{Recall, STRIDE, Shelf};
use crate::error::host_call;
use crate::host::PAGE;
use crate::sabotage::Sabotage;
use crate::source::SourceRef;
use crate::space::Core;
use crate::table::{Flags, Mask, PageTable, Pages};
use crate::{AddressSpace, ArenaId, ByteSize, Error, Manifest, PageRange, PageSet, Paging, shootdown, source};

/// When the guest may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// Once the capture has been written.
    Paused,
    /// As soon as the capture exists, if [`Capture::is_live`] says so.
    Live,
}

/// Where a block's bytes are. Pages that are in none of these are zeros.
#[derive(Default)]
pub(super) struct Share<'s> {
    memory: Mask,
    image: Mask,
    others: Vec<(SourceRef<'s>, Mask)>,
    cold: Vec<Recall<'s>>,
}

impl Share<'_> {
    pub(super) fn pages(&self) -> Mask {
        let others = self.others.iter().map(|other| other.1).chain(self.cold.iter().map(Recall::data));
        others.fold(self.memory | self.image, |all, other| all | other)
    }
}

/// Guest memory as it stood at one moment. Dropping it gives that up.
///
/// While a live one exists, a write to memory that it has not read yet waits, and so does a discard.
/// So write it at once.
#[must_use = "a live capture holds up the guest until it is written"]
pub struct Capture<'s> {
    pub(super) core: &'s Core,
    /// The index and the balloon.
    pub(super) map: Manifest,
    /// What is still to be read.
    shares: BTreeMap<BlockId, Share<'s>>,
    is_live: bool,
}

impl AddressSpace {
    /// Does every pending discard, and fixes what memory holds. Nobody may touch or change guest
    /// memory during the call. There is one capture at a time.
    ///
    /// It takes time in proportion to the number of host pages in use if it is live, and faults
    /// nothing in. Calling [`Self::reclaim`] before the guest is paused shortens it.
    pub fn capture(&self, pace: Pace) -> Result<Capture<'_>, Error> {
        let core = &*self.core;
        if std::mem::replace(&mut *core.copy.is_taken.lock(), true) {
            return Err(Error::Unsupported("the memory is being saved or forked already"));
        }
        let is_live = pace == Pace::Live && self.why_not_live().is_none();
        let mut capture = Capture { core, map: Manifest::default(), shares: BTreeMap::new(), is_live };
        shootdown::drain_all(core)?;
        let (_all, _no_drain) = (core.modes.global_write(), core.shootdowns.hold_drains());
        capture.survey()?;
        // Eviction goes on in a pause, and must wait for what is owed too.
        if is_live || self.has_cold_store() {
            capture.protect()?;
        }
        Ok(capture)
    }

    /// Why a capture cannot be [`Pace::Live`] here, if it cannot.
    pub fn why_not_live(&self) -> Option<&'static str> {
        match self.core.host.paging {
            Paging::File => Some("the pages of a file mapping cannot be write-protected"),
            _ if !self.core.managed() => Some("no pager of ours sees the guest's writes"),
            _ if self.core.host.is_hugetlb() => Some("hugetlb memory cannot be write-protected"),
            _ if !self.core.host.features.write_protect => Some("this host's userfaultfd has no write protection"),
            _ if self.core.host.splits_may_unprotect() => {
                Some("this host may lose write protection when it splits a huge page")
            }
            _ => None,
        }
    }
}

impl<'s> Capture<'s> {
    /// Whether the guest may run while it is written.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// How much there is to read.
    pub fn size(&self) -> ByteSize {
        ByteSize::from_pages(self.shares.values().map(|share| share.pages().count()).sum())
    }

    fn survey(&mut self) -> Result<(), Error> {
        let (core, nothing) = (self.core, PageSet::default());
        let saved = core.image.as_ref().map_or(&nothing, |image| &image.data);
        for (range, entry) in core.entries() {
            self.map.extents.push((range, entry.extent));
            for (block, plugged) in PageTable::all(range) {
                let (pages, cold) = Self::at_rest(core, block, plugged);
                self.map.ballooned.add(block, pages.ballooned & plugged);
                let owned = plugged & !pages.ballooned;
                let memory = match core.host.paging {
                    // A page in the balloon that is still backed has been written to since.
                    _ if core.managed() && !core.host.is_hugetlb() => plugged & pages.resident,
                    _ if core.managed() => owned & pages.resident,
                    Paging::External => owned & (core.host.touched(block)? | core.handlers_data.of(block)),
                    _ => owned & core.host.touched(block)?,
                };
                let (absent, mut share) = (owned & !memory & !pages.cold, Share { memory, ..Share::default() });
                share.cold.extend(cold);
                if core.host.paging == Paging::File || core.is_image(entry) {
                    share.image = absent & saved.of(block);
                } else if let Some(source) = entry.source.filter(|_| absent.any()) {
                    share.others.push((core.sources.try_get(ArenaId(0), source).expect("an extent keeps it"), absent));
                }
                if share.pages().any() {
                    let whole = self.shares.entry(block).or_default();
                    (whole.memory, whole.image) = (whole.memory | share.memory, whole.image | share.image);
                    whole.others.append(&mut share.others);
                    whole.cold.append(&mut share.cold);
                }
            }
        }
        Ok(())
    }

    /// A block's state, and the cold ones of its `plugged` pages. A fault may outlast the pause, since KVM's
    /// workers take some.
    fn at_rest(core: &Core, block: BlockId, plugged: Mask) -> (Pages, Option<Recall<'_>>) {
        let look = |pages: Pages, shelf: Option<&Shelf>| {
            (pages, pages.cold.any().then(|| core.store().recall(ArenaId(0), block, shelf, plugged)))
        };
        let filled = |pages: &Pages, _: &Flags| !pages.filling.any();
        core.table
            .inspect(block, |pages, flags, shelf| filled(&pages, &flags).then(|| look(pages, shelf)))
            .unwrap_or_else(|| {
                core.table
                    .update_shelf_when(ArenaId(0), block, filled, |pages, _, shelf| look(*pages, shelf.as_deref()))
            })
    }

    fn protect(&self) -> Result<(), Error> {
        let (core, owed) = (self.core, self.shares.iter().filter(|(_, share)| share.memory.any()));
        let owed = Vec::from_iter(owed.map(|(&block, _)| block));
        // A fill that has not seen the debt lands before the protection does.
        let filled = |pages: &Pages, _: &Flags| !pages.filling.any();
        owed.iter()
            .for_each(|&block| core.table.update_when(ArenaId(0), block, filled, |_, flags| flags.debt = Debt::Owed));
        let mut runs = owed.chunk_by(|a, b| core.host.clip(*a).end == b.range().start);
        let on = !Sabotage::UnprotectedCopy.is_on();
        runs.try_for_each(|run| {
            core.host.write_protect(PageRange::raw(run[0].range().start, core.host.clip(run[run.len() - 1]).end), on)
        })
    }

    pub(super) fn pages_of(&self, block: BlockId) -> Mask {
        self.shares.get(&block).map_or(Mask::NONE, Share::pages)
    }

    /// The block to read next: one that somebody waits for, or else the lowest.
    pub(super) fn next(&self) -> Option<BlockId> {
        let mut urgent = std::iter::from_fn(|| self.core.copy.urgent.lock().pop_front());
        urgent.find(|block| self.shares.contains_key(block)).or_else(|| self.shares.keys().next().copied())
    }

    /// Is done with a block.
    pub(super) fn pass(&mut self, block: BlockId) -> Result<Option<Share<'s>>, Error> {
        let share = self.shares.remove(&block);
        if self.core.table.read(block).1.debt != Debt::None {
            self.core.release_from_copy(block)?;
        }
        Ok(share)
    }

    /// Reads [`Self::pages_of`] a block to their places in a block's worth of bytes, and is done with it.
    pub(super) fn read(&mut self, block: BlockId, into: &mut [u8]) -> Result<(), Error> {
        let (core, place) = (self.core, |run: &std::ops::Range<usize>| run.start * PAGE..run.end * PAGE);
        for run in self.shares.get(&block).map_or(Mask::NONE, |share| share.memory).runs() {
            core.host.span(block.pages(run.clone())).volatile().copy_to(&mut into[place(&run)]);
        }
        let Some(share) = self.pass(block)? else { return Ok(()) };
        if let Some(image) = &core.image {
            let read = image.layout.read_block(&image.file(), block, share.image, into);
            read.map_err(host_call("read the image of", block.range()))?;
        }
        let mut scratch = Vec::new();
        for (recall, start) in
            share.cold.iter().flat_map(|it| (0..BLOCK_PAGES as usize).step_by(STRIDE).map(move |at| (it, at)))
        {
            recall.read(start..start + STRIDE, &mut into[start * PAGE..], &mut scratch)?;
        }
        let mut runs = share.others.iter().flat_map(|(source, mask)| mask.runs().map(move |run| (source, run)));
        runs.try_for_each(|(from, run)| source::read(from.as_ref(), block.pages(run.clone()), &mut into[place(&run)]))
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        while let Some(block) = self.next() {
            self.pass(block).map(drop).unwrap_or_else(&self.core.on_failure);
        }
        *self.core.copy.is_taken.lock() = false;
    }
}
