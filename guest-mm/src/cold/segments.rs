//! The life of a segment: filled in memory, staged there, written once to a slot, and released when no
//! page has a record in it and nobody reads it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::file::{Slot, StoreFile};
use super::shelf::Parcel;
use super::{Stall, Store, record};
use crate::addr::BLOCK_PAGES;
use crate::host::{Advice, Mapping, PAGE};
use crate::index::IntervalSkiplist;
use crate::refcache::Weak;
use crate::space::Core;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::table::Mask;
use crate::{ArenaId, PageRange};

pub(super) const SEGMENT: usize = 1 << 20;
pub(super) const SEGMENT_PAGES: u64 = (SEGMENT / PAGE) as u64;
/// The new segments that one block's records can need.
const MOST_PER_BLOCK: usize = (BLOCK_PAGES as usize).div_ceil(SEGMENT / record::LONGEST);
const _: () = assert!(MOST_PER_BLOCK as u64 * SEGMENT_PAGES <= crate::budget::RESERVE);
/// The index of slots has a single user at a time.
const ALONE: ArenaId = ArenaId(0);

/// A segment's name for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Serial(u64);

enum Place {
    Memory(Arc<Mapping>),
    File(Slot),
}

pub(super) struct Segment {
    pub(super) serial: Serial,
    place: Mutex<Place>,
}

impl Segment {
    pub(super) fn read<'s>(
        &self,
        file: &StoreFile,
        bytes: Range<usize>,
        into: &'s mut Vec<u8>,
    ) -> io::Result<&'s mut [u8]> {
        let slot = match &*self.place.lock() {
            Place::File(slot) => *slot,
            Place::Memory(memory) => {
                into.resize(into.len().max(bytes.len()), 0);
                memory.all().part(bytes.start, bytes.len()).volatile().copy_to(into);
                return Ok(&mut into[..bytes.len()]);
            }
        };
        file.read(slot, bytes, into)
    }
}

struct Staged {
    name: Weak,
    memory: Arc<Mapping>,
    filled: usize,
}

pub(super) struct Segments {
    /// The oldest first. Records go to the last.
    staged: VecDeque<Staged>,
    /// Segments that are charged already, for the block that is being packed.
    spare: Vec<Mapping>,
    /// A page of it stands for a slot.
    slots: IntervalSkiplist<()>,
    pub(super) written: BTreeMap<Slot, Weak>,
    /// The slot after the last that is in use.
    pub(super) end: Slot,
    /// The same for the file, which is longer where it cannot be cut.
    file_end: Slot,
    next: Serial,
}

/// A block's records as they are added, in a parcel for each segment.
#[derive(Default)]
pub(super) struct Packing(Vec<(Weak, usize, u64, Mask, Vec<u16>)>);

impl Packing {
    pub(super) fn parcels(self) -> impl Iterator<Item = Parcel> {
        let parcel = |(segment, start, era, pages, lengths): (_, _, _, _, Vec<u16>)| Parcel {
            segment,
            start,
            pages,
            lengths: lengths.into(),
            era,
        };
        self.0.into_iter().map(parcel)
    }
}

impl Segments {
    pub(super) fn new() -> Self {
        Self {
            staged: VecDeque::new(),
            spare: Vec::new(),
            slots: IntervalSkiplist::new(&[PageRange::raw(0, u32::MAX.into())], 1),
            written: BTreeMap::new(),
            end: Slot(0),
            file_end: Slot(0),
            next: Serial::default(),
        }
    }

    pub(super) fn staged(&self) -> usize {
        self.staged.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.written.is_empty()
    }

    /// Runs `pack` with room for any one block's records. `None` if a segment must be written first.
    pub(super) fn with_room<T>(&mut self, core: &Core, pack: impl FnOnce(&mut Self) -> T) -> io::Result<Option<T>> {
        let (budget, arena, pages) = (&core.budget, core.drain_arena(), MOST_PER_BLOCK as u64 * SEGMENT_PAGES);
        let map = |_| Mapping::new(SEGMENT).inspect(|memory| _ = memory.all().advise(Advice::SmallPages));
        let spare = (self.spare.len()..MOST_PER_BLOCK).map(map).collect::<io::Result<Vec<_>>>()?;
        self.spare.extend(spare);
        if self.staged.is_empty() {
            budget.force_charge(pages);
        } else if !budget.try_charge_reserve(pages) {
            return Ok(None);
        }
        let result = pack(self);
        budget.refund(arena, self.spare.len() as u64 * SEGMENT_PAGES);
        self.publish(core.store());
        Ok(Some(result))
    }

    /// Inside [`Self::with_room`]. The pages of one `packing` ascend, and have one `era`.
    pub(super) fn pack(&mut self, core: &Core, packing: &mut Packing, (offset, era): (usize, u64), record: &[u8]) {
        if self.staged.back().is_none_or(|last| last.filled + record.len() > SEGMENT) {
            let memory = Arc::new(self.spare.pop().expect("there is room for a block"));
            // Only quicker than a fault for each page.
            let _ = memory.all().advise(Advice::PopulateWrite);
            let segment = Segment { serial: self.next, place: Mutex::new(Place::Memory(memory.clone())) };
            let name = core.store().counted.local(core.drain_arena()).insert(segment);
            self.staged.push_back(Staged { name, memory, filled: 0 });
            self.next.0 += 1;
        }
        let last = self.staged.back_mut().expect("there is one now");
        if packing.0.last().is_none_or(|parcel| parcel.0 != last.name) {
            packing.0.push((last.name, last.filled, era, Mask::NONE, Vec::new()));
        }
        let (.., pages, lengths) = packing.0.last_mut().expect("there is one now");
        pages.insert(offset);
        lengths.push(record.len() as u16);
        last.memory.all().part(last.filled, record.len()).volatile().copy_from(record);
        last.filled += record.len();
    }

    /// Moves the oldest staged segment to the file, into a gap if that has one. After an error it stays.
    pub(super) fn write_oldest(&mut self, core: &Core) -> Result<(), Stall> {
        let (store, arena) = (core.store(), core.drain_arena());
        let Some(oldest) = self.staged.front() else { return Ok(()) };
        let has_gap = (self.written.len() as u64) < self.end.0;
        let within = if has_gap { PageRange::raw(0, self.end.0) } else { PageRange::raw(self.end.0, self.end.0 + 1) };
        let place = self.slots.alloc(ALONE, within, 1, ()).ok_or(Stall::Full(libc::EFBIG))?;
        let (slot, bytes) = (Slot(place.start), oldest.memory.all().part(0, oldest.filled.next_multiple_of(PAGE)));
        if let Err(stall) = store.file.write(slot, bytes) {
            self.slots.map(ALONE, place, None);
            store.file.truncate(self.end);
            return Err(stall);
        }
        let segment = store.counted.try_get(arena, oldest.name).expect("only this thread releases segments");
        *segment.place.lock() = Place::File(slot);
        self.written.insert(slot, oldest.name);
        self.end = self.end.max(Slot(place.end));
        self.file_end = self.file_end.max(self.end);
        self.staged.pop_front();
        core.budget.refund(arena, SEGMENT_PAGES);
        self.publish(store);
        Ok(())
    }

    /// Frees the segments that nothing uses, and the end of the file if that is empty then.
    pub(super) fn release_unused(&mut self, core: &Core) {
        let store = core.store();
        store.counted.settle(|name, segment| {
            let slot = if let Place::File(slot) = *segment.place.lock() { Some(slot) } else { None };
            drop(segment);
            if let Some(slot) = slot {
                self.written.remove(&slot);
                self.slots.map(ALONE, PageRange::raw(slot.0, slot.0 + 1), None);
            } else {
                self.staged.retain(|staged| staged.name != name);
                core.budget.refund(core.drain_arena(), SEGMENT_PAGES);
            }
        });
        // The log holds on to removed entries until this.
        drop(store.reverse.synchronize());
        let end = self.written.last_key_value().map_or(Slot(0), |(last, _)| Slot(last.0 + 1));
        if end < std::mem::replace(&mut self.end, end) && store.file.truncate(end) {
            self.file_end = end;
        }
        self.publish(store);
    }

    fn publish(&self, store: &Store) {
        store.staged_pages.store(self.staged.len() as u64 * SEGMENT_PAGES, Relaxed);
        store.file_bytes.store(self.file_end.0 * SEGMENT as u64, Relaxed);
    }
}
