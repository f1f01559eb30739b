//! Fixing what memory holds at one moment, and streaming that to a [`Sink`]. Saves, live saves and forks all do so.
//!
//! Threads: whoever holds a [`Capture`] does all of its copying.
//! Guarantee: a capture holds memory as it stood at one moment (I4).

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use crate::addr::BlockId;
use crate::backing::Backings;
use crate::cold::{ColdBlock, ColdRead, StoreSlot, Table};
use crate::error::OnFailure;
use crate::host::{BLOCK, IoBuffer};
use crate::live_copy::LiveCopy;
use crate::map::{Map, Origin};
use crate::mask::Mask;
use crate::memory_file::{FileLayout, Writer};
use crate::places::Places;
use crate::reclaim::Reclaim;
use crate::table::{Flags, Pages, is_filled};
use crate::{ArenaId, BlockPages, ByteSize, Error, Manifest, PageSet, Sink};

/// A capture has none of its own.
const ARENA: ArenaId = ArenaId(0);

/// When the guest may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// Once the capture has been written.
    Paused,
    /// As soon as the capture exists, if [`Capture::is_live`] says so.
    Live,
}

/// What it takes to make a capture.
pub(crate) struct Captures {
    pub(crate) map: Arc<Map>,
    pub(crate) table: Arc<Table>,
    pub(crate) backings: Arc<Backings>,
    pub(crate) reclaim: Arc<Reclaim>,
    pub(crate) cold: Arc<StoreSlot>,
    pub(crate) copy: Arc<LiveCopy>,
    pub(crate) on_failure: OnFailure,
}

/// Guest memory as it stood at one moment. Dropping it gives that up.
///
/// While a live one exists, a write to memory that it has not read yet waits, and so does a discard.
/// So write it at once.
#[must_use = "a live capture holds up the guest until it is written"]
pub struct Capture<'s> {
    of: &'s Captures,
    /// The extents and the balloon.
    manifest: Manifest,
    unread: BTreeMap<BlockId, Places<'s>>,
    is_live: bool,
}

impl Captures {
    /// `narrow` may leave pages out, before any is protected. It must not touch guest memory.
    pub(crate) fn begin(&self, pace: Pace, narrow: impl FnOnce(&mut Capture<'_>)) -> Result<Capture<'_>, Error> {
        self.backings.check_capture().and_then(|()| self.backings.await_image())?;
        if self.copy.set_capturing(true) {
            return Err(Error::Unsupported("the memory is being saved or forked already"));
        }
        let is_live = pace == Pace::Live && self.backings.why_not_live().is_none();
        let mut capture = Capture { of: self, manifest: Manifest::default(), unread: BTreeMap::new(), is_live };
        self.reclaim.drain_all()?;
        let _all = self.map.two_level.global_write();
        let _no_drain = self.reclaim.hold_drains();
        for (range, entry) in self.map.entries() {
            capture.manifest.extents.push((range, entry.extent));
            let origin = self.map.origin(entry);
            Mask::per_block(range).try_for_each(|(block, plugged)| capture.survey(block, plugged, origin))?;
        }
        narrow(&mut capture);
        // Eviction goes on in a pause, and must wait for the copy too.
        if is_live || self.cold.get().is_some() {
            let in_memory = capture.unread.iter().filter(|(_, places)| places.memory.any());
            self.copy.protect(&Vec::from_iter(in_memory.map(|(&block, _)| block)))?;
        }
        Ok(capture)
    }

    /// Adds to `places` where some `plugged` pages of one extent in one block are, and returns those that are in the balloon.
    /// The caller keeps drains away.
    pub(crate) fn locate<'s>(
        &'s self,
        (block, plugged): (BlockId, Mask),
        origin: Origin,
        places: &mut Places<'s>,
    ) -> Result<Mask, Error> {
        let backing = self.backings.of_block(block);
        let (pages, flags, cold) = self.at_rest(block, plugged);
        let Some(memory) = backing.mapped_data(block, plugged, &pages, &flags)? else {
            self.reclaim.delegation.recall(ARENA, block)?;
            return self.locate((block, plugged), origin, places);
        };
        let absent = plugged & !pages.ballooned & !memory & !pages.cold;
        places.memory |= memory;
        places.cold.extend(cold);
        if let Some(image) = backing.image().filter(|_| origin == Origin::Image || backing.falls_back_to_image()) {
            places.image |= absent & image.data_of(block);
        } else if let (Origin::Source(source), true) = (origin, absent.any()) {
            // Under a running guest it may have been replaced just now, which makes these pages dirty.
            places.sources.extend(self.map.sources.try_get(ARENA, source).map(|source| (source, absent)));
        }
        Ok(pages.ballooned & plugged)
    }

    /// A block's state, and the cold ones of its `plugged` pages. A fault may outlast the pause, since KVM's
    /// workers take some.
    fn at_rest(&self, block: BlockId, plugged: Mask) -> (Pages, Flags, Option<ColdRead<'_>>) {
        let look = |pages: Pages, flags: Flags, cold: Option<&ColdBlock>| {
            (pages, flags, pages.cold.any().then(|| self.cold.store().begin_read(ARENA, block, cold, plugged)))
        };
        let at_once =
            self.table.inspect(block, |pages, flags, cold| is_filled(&pages, &flags).then(|| look(pages, flags, cold)));
        at_once.unwrap_or_else(|| {
            self.table.update_attached_when(ARENA, block, is_filled, |pages, flags, cold| {
                look(*pages, *flags, cold.as_deref())
            })
        })
    }
}

impl Capture<'_> {
    /// Whether the guest may run while it is written.
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    /// How much there is to read.
    pub fn size(&self) -> ByteSize {
        ByteSize::from_pages(self.unread.values().map(|places| places.pages().count()).sum())
    }

    /// The length of a memory file.
    pub fn file_size(&self) -> ByteSize {
        FileLayout::of(&self.of.map.layout.regions).size()
    }

    /// Offers `sink` each block that has pages: first any that the guest or the sink waits for, and otherwise the lowest.
    /// `progress` hears how much of [`Self::size`] is done. The manifest has the extents and the balloon, and leaves
    /// the data to the sink.
    ///
    /// # Errors
    /// After [`Error::Output`] the guest is unharmed.
    pub fn stream(mut self, sink: &mut impl Sink, mut progress: impl FnMut(ByteSize)) -> Result<Manifest, Error> {
        let (mut bytes, mut scratch) = (vec![0; BLOCK], IoBuffer::default());
        let (mut done, mut is_sinks_turn) = (0, true);
        loop {
            let awaited = sink.awaited().map(|range| range.first().block()).filter(|it| self.unread.contains_key(it));
            let urgent = awaited.filter(|_| is_sinks_turn).or_else(|| self.urgent()).or(awaited);
            let Some(block) = urgent.or_else(|| self.lowest()) else { break };
            is_sinks_turn = urgent != awaited;
            let pages = BlockPages { block, mask: self.unread[&block].pages() };
            if sink.wants(pages) {
                self.read(block, &mut bytes, &mut scratch)?;
                sink.take(pages, &mut bytes).map_err(Error::Output)?;
            } else {
                self.pass(block)?;
            }
            done += pages.mask.count();
            progress(ByteSize::from_pages(done));
        }
        Ok(std::mem::take(&mut self.manifest))
    }

    /// Streams every page that is not all zeros into `file`, which must read as zeros and is not flushed.
    pub fn write(self, file: &File, progress: impl FnMut(ByteSize)) -> Result<Manifest, Error> {
        self.write_diff(file, &Manifest::default(), None, progress)
    }

    /// The same into an empty file, in [`Frame`](crate::Frame)s that a restore expands one at a time. The file's first MiB is left
    /// to the caller.
    pub fn write_compressed(self, file: &File, progress: impl FnMut(ByteSize)) -> Result<Manifest, Error> {
        let nothing = Manifest::default();
        let mut writer = Writer::new(file, FileLayout::of(&self.of.map.layout.regions), &nothing, None).compressing();
        let manifest = self.stream(&mut writer, progress)?;
        writer.finish(manifest).map_err(Error::Output)
    }

    /// Writes only what differs from `base`, which is the manifest of an earlier save, or the one
    /// that the space was restored from. Laid over that save's file, the writes give a full one.
    ///
    /// `dirty` is all that [`AddressSpace::take_dirty`](crate::AddressSpace::take_dirty) has given
    /// since `base`. Without it, every page counts as changed.
    pub fn write_diff(
        self,
        file: &File,
        base: &Manifest,
        dirty: Option<&PageSet>,
        progress: impl FnMut(ByteSize),
    ) -> Result<Manifest, Error> {
        let mut writer = Writer::new(file, FileLayout::of(&self.of.map.layout.regions), base, dirty);
        let manifest = self.stream(&mut writer, progress)?;
        writer.finish(manifest).map_err(Error::Output)
    }
}

impl<'s> Capture<'s> {
    /// Notes where the `plugged` pages of one extent in one block are.
    fn survey(&mut self, block: BlockId, plugged: Mask, origin: Origin) -> Result<(), Error> {
        let mut places = self.unread.remove(&block).unwrap_or_default();
        self.manifest.ballooned.add(block, self.of.locate((block, plugged), origin, &mut places)?);
        if places.pages().any() {
            self.unread.insert(block, places);
        }
        Ok(())
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Those that have yet to be read.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.unread.keys().copied()
    }

    pub(crate) fn pages_of(&self, block: BlockId) -> Mask {
        self.unread.get(&block).map_or(Mask::NONE, Places::pages)
    }

    /// Leaves the other pages out, but for cold ones in a block that stays.
    pub(crate) fn keep_only(&mut self, pages: &PageSet) {
        self.unread.retain(|&block, places| {
            let kept = pages.of(block);
            let masks = places.sources.iter_mut().map(|source| &mut source.1);
            masks.chain([&mut places.memory, &mut places.image]).for_each(|mask| *mask &= kept);
            (places.pages() & kept).any()
        });
    }

    /// Leaves out the pages that are still the memory file's.
    pub(crate) fn leave_out_image(&mut self) {
        self.unread.retain(|_, places| {
            places.image = Mask::NONE;
            places.pages().any()
        });
    }

    /// A block that the guest waits for.
    fn urgent(&self) -> Option<BlockId> {
        std::iter::from_fn(|| self.of.copy.pop_urgent()).find(|block| self.unread.contains_key(block))
    }

    fn lowest(&self) -> Option<BlockId> {
        self.blocks().next()
    }

    /// Is done with a block's memory.
    fn pass(&mut self, block: BlockId) -> Result<Places<'s>, Error> {
        let places = self.unread.remove(&block).unwrap_or_default();
        self.of.copy.release(block).map(|()| places)
    }

    /// Reads a block's pages to their places in a block's worth of bytes, and is done with it.
    fn read(&mut self, block: BlockId, into: &mut [u8], scratch: &mut IoBuffer) -> Result<(), Error> {
        let backing = self.of.backings.of_block(block);
        self.unread[&block].read_memory(backing, block, into);
        self.pass(block)?.read_others(backing, block, into, scratch)
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        while let Some(block) = self.urgent().or_else(|| self.lowest()) {
            self.pass(block).map(drop).unwrap_or_else(&*self.of.on_failure);
        }
        self.of.copy.set_capturing(false);
    }
}
