//! Saving an address space, and starting one from a save.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use vm_memory::{Bytes, GuestMemory, Permissions};

use crate::backing::MappedRegion;
use crate::capture::Captures;
use crate::layering::layers_to_keep;
use crate::memory_file::{FileLayout, Image};
use crate::{AddressSpace, ArenaId, ByteSize, Capture, Error, Extent, Gfn, Layers, Manifest, NewLayer, Pace};
use crate::{Changed, Changes, Damage, Increment, PageRange, PageSet, Recall, WorkingSet};

impl AddressSpace {
    /// Does every pending discard, and fixes what memory holds. Nobody may touch or change guest
    /// memory during the call. There is one capture at a time.
    ///
    /// It takes time in proportion to the number of host pages in use if it is live, and faults
    /// nothing in. Calling [`Self::reclaim`] before the guest is paused shortens it.
    pub fn capture(&self, pace: Pace) -> Result<Capture<'_>, Error> {
        self.captures()?.begin(pace, |_| {})
    }

    /// The same for an [`Increment`] over the memory file that `base` describes.
    pub fn capture_changes(&self, pace: Pace, base: Arc<Manifest>, changed: Changed<'_>) -> Result<Changes<'_>, Error> {
        self.captures()?.begin_changes(pace, base, changed)
    }

    /// Writes `increment` from its `file` into a space that has begun with [`Increment::start`], and whose guest has yet to run.
    ///
    /// # Errors
    /// After any, the guest must not run.
    pub fn apply(&self, increment: &Increment, file: &File) -> Result<(), Damage> {
        let write = |first: Gfn, bytes: &[u8]| {
            self.host_memory().write_slice(bytes, first.gpa().into()).map_err(io::Error::other)
        };
        increment.replay(file, &FileLayout::of(&self.map.layout.regions), write)?;
        let mut read_only = increment.manifest.extents.iter().filter(|extent| extent.1 == Extent::ReadOnly);
        let protected = read_only.try_for_each(|&(range, _)| self.arena(ArenaId(0)).lock(range)?.protect(range));
        protected.map_err(|error| Damage::Uncopied(io::Error::other(error)))
    }

    /// As [`Self::capture`], for a fork. The capture has only what differs from the layers `below`, which an earlier one has made or the space
    /// has started from. `dirty` is all that [`Self::take_dirty`] has given since then. Without layers, all of the memory counts.
    pub fn capture_layer(&self, pace: Pace, below: &Layers, dirty: &PageSet) -> Result<NewLayer<'_>, Error> {
        self.backings.await_image()?;
        let read = |page: Gfn, into: &mut [u8]| {
            let (pages, arena) = (self.table.read(page.block()).0, self.arena(ArenaId(0)));
            !(pages.cold | pages.ballooned).has(page.offset())
                && arena.access().read_slice(into, page.gpa().into()).is_ok()
        };
        let kept = layers_to_keep(below, &FileLayout::of(&self.map.layout.regions), dirty, read);
        let mut changed = below.changes_above(kept);
        changed.unite(dirty);
        self.captures()?.begin_layer(pace, below.lowest(kept), &changed)
    }

    /// Starts or ends what [`Config::track_dirty`](crate::Config::track_dirty) does. The log is complete from the next
    /// moment at which nobody writes.
    pub fn track_dirty(&self, on: bool) {
        self.dirty.switch(on);
    }

    /// Why a capture cannot be [`Pace::Live`] here, if it cannot.
    pub fn why_not_live(&self) -> Option<&'static str> {
        self.backings.why_not_live()
    }

    /// Notes a write through [`Self::host_memory`], such as a vCPU's. Writes through an
    /// [`Access`](crate::Access), and changes of the map, are noted without it.
    pub fn mark_dirty(&self, range: PageRange) {
        self.dirty.mark(range);
    }

    /// The pages that may have changed since the last call, or since the start. `None` without
    /// [`Config::track_dirty`](crate::Config::track_dirty). Nobody may write meanwhile.
    pub fn take_dirty(&self) -> Option<PageSet> {
        self.dirty.is_on().then(|| self.dirty.take())
    }

    /// Ends the recording that [`Restore::record`](crate::Restore::record) began, writes the working
    /// set into an empty file, and returns its size. `tag` must tell this memory file from any other.
    pub fn finish_recording(&self, file: &File, tag: u128) -> Result<ByteSize, Error> {
        let both = self.faults.recording.as_ref().zip(self.backings.image());
        let (recording, image) = both.ok_or(Error::Unsupported("no working set is being recorded"))?;
        WorkingSet::write(file, tag, image, &recording.finish()).map_err(Error::Output)
    }

    /// Brings in the pages of a working set that still read as the memory file, and returns them. The guest may run
    /// meanwhile. Where memory is a mapping of that file, its own pages are mapped, so that they stay shared.
    ///
    /// # Errors
    /// After [`Error::WorkingSet`] the guest is unharmed, and faults on the rest.
    pub fn prefetch(&self, set: &WorkingSet) -> Result<PageSet, Error> {
        self.bring_in(self.image_of(set)?, set)
    }

    fn image_of(&self, set: &WorkingSet) -> Result<&Image, Error> {
        let image = self.backings.memory_file();
        let image = image.ok_or(Error::Unsupported("a working set is for a restore from a memory file"))?;
        set.check_against(image).map_err(Error::WorkingSet).map(|()| &**image)
    }

    fn bring_in(&self, image: &Image, set: &WorkingSet) -> Result<PageSet, Error> {
        if self.backings.image_for_pagers().is_some() {
            return self.faults.prefetch(image, set);
        }
        let mut pages = PageSet::default();
        set.pieces.iter().for_each(|piece| pages.add(piece.block, piece.pages));
        let hold = |range: PageRange| {
            let (access, bytes) = (self.arena(ArenaId(0)).access(), range.size().bytes() as usize);
            access.check_range(range.start().into(), bytes, Permissions::Read).then_some(access)
        };
        self.backings.map_cached(image, &pages, hold).map(|()| pages)
    }

    /// As [`Self::prefetch`], for a guest that has yet to run. With managed paging it *lends* a block of RAM to the host's cache where
    /// that holds 16 or more of the set's pages: the block becomes a private mapping of the memory file, and nothing is copied.
    ///
    /// What is discarded in a lent block reads as the file. While there are any, the space takes no cold store and no transaction
    /// on them. A capture or a change of the file [recalls](Self::recall_loans) them.
    ///
    /// # Errors
    /// After [`Error::Host`] the guest must not run.
    pub fn prefetch_by_lending(&self, set: &WorkingSet) -> Result<PageSet, Error> {
        let image = self.image_of(set)?;
        let mut pages = if self.has_cold_store() { PageSet::default() } else { self.faults.lend(image, set)? };
        pages.unite(&self.bring_in(image, set)?);
        Ok(pages)
    }

    /// Whether any block is [lent](Self::prefetch_by_lending).
    pub fn has_loans(&self) -> bool {
        self.faults.loans.any()
    }

    /// Waits for a recall that is under way, and says whether blocks are lent still.
    pub fn await_recall(&self) -> bool {
        self.faults.loans.await_recall()
    }

    /// Gives lent blocks back to the pagers. Nobody may touch or change guest memory during the call, which copies nothing. The
    /// guest may run while the result is dropped, which takes time in proportion to what it has written there. If the host fails
    /// either, `on_failure` hears of it, and the guest must not run again.
    pub fn recall_loans(&self) -> Recall<'_> {
        self.faults.recall_loans(&self.reclaim, false, &self.on_failure)
    }

    /// For a caller that has the guest at rest.
    pub(super) fn end_loans(&self) -> Result<(), Error> {
        drop(self.recall_loans());
        self.faults.loans.require_none()
    }

    fn captures(&self) -> Result<&Captures, Error> {
        self.end_loans().map(|()| &self.captures)
    }

    /// With [`Paging::External`](crate::Paging::External), what the handler serves. It also tells of discards, each of which waits
    /// until it has been read. Guest memory must not be touched before the handler has it.
    pub fn handlers_userfaultfd(&self) -> Option<BorrowedFd<'_>> {
        self.backings.handlers_userfaultfd()
    }

    /// What a handler must know beside [`Self::handlers_userfaultfd`].
    pub fn mapped_regions(&self) -> Vec<MappedRegion> {
        self.backings.mapped_regions()
    }

    /// Whether a fault or a discard waits that the handler has not read.
    pub fn has_unread_events(&self) -> Result<bool, Error> {
        self.backings.has_unread_events()
    }

    /// Has each waiting fault tell the handler again. One that a handler took to its grave is then unread.
    pub fn repeat_faults(&self) -> Result<(), Error> {
        self.backings.repeat_faults()
    }

    /// Ends every waiting fault, and has absent pages read as zeros from here on. It is for a space whose
    /// guest has not run, and never will.
    pub fn abandon_handler(&self) -> Result<(), Error> {
        self.backings.abandon_handler()
    }

    /// On a space that is wholly unplugged. It touches no guest memory.
    pub(super) fn restore(&self, manifest: &Manifest) -> Result<(), Error> {
        let arena = self.arena(ArenaId(0));
        for &(range, extent) in &manifest.extents {
            let mut cursor = arena.lock(range)?;
            cursor.plug_with(range, self.map.image)?;
            if extent == Extent::ReadOnly {
                cursor.protect(range)?;
            }
        }
        self.backings.lay_out_layers(manifest.extents.iter().map(|extent| extent.0))?;
        manifest.ballooned.blocks().for_each(|(block, mask)| arena.restore_balloon(block, mask));
        drop(self.dirty.take());
        Ok(())
    }
}
