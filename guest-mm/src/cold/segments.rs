//! The life of a segment: filled in memory, staged there, written once to a slot, and released when no
//! page has a record in it and nobody reads it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::block::RecordRun;
use super::file::{Slot, StoreFile};
use super::{Store, record};
use crate::addr::{BLOCK_PAGES, BlockId};
use crate::host::{Advice, IoBuffer, Mapping, PAGE};
use crate::index::IntervalSkiplist;
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{ArenaId, PageRange, Stall};

pub(super) const SEGMENT: usize = 1 << 20;
pub(crate) const SEGMENT_PAGES: u64 = (SEGMENT / PAGE) as u64;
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
        into: &'s mut IoBuffer,
    ) -> io::Result<&'s mut [u8]> {
        let slot = match &*self.place.lock() {
            Place::File(slot) => *slot,
            Place::Memory(memory) => {
                let into = into.get(bytes.len())?;
                memory.all().part(bytes.start, bytes.len()).volatile().copy_to(into);
                return Ok(into);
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

pub(crate) struct Segments {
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

/// The records of one block and one eviction as they are added, in a run for each segment.
pub(crate) struct NewRuns {
    pub(super) block: BlockId,
    pub(super) evicted_at: u64,
    runs: Vec<NewRun>,
}

struct NewRun {
    segment: Weak,
    start: usize,
    pages: Mask,
    lengths: Vec<u16>,
}

impl NewRuns {
    pub(crate) fn new(block: BlockId, evicted_at: u64) -> Self {
        Self { block, evicted_at, runs: Vec::new() }
    }

    pub(super) fn runs(self) -> impl Iterator<Item = RecordRun> {
        let evicted_at = self.evicted_at;
        self.runs.into_iter().map(move |NewRun { segment, start, pages, lengths }| RecordRun {
            segment,
            start,
            pages,
            lengths: lengths.into(),
            evicted_at,
        })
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

    pub(crate) fn staged(&self) -> usize {
        self.staged.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.written.is_empty()
    }

    /// Runs `pack` with room for any one block's records. `None` if a segment must be written first.
    pub(crate) fn with_room<T>(&mut self, store: &Store, pack: impl FnOnce(&mut Self) -> T) -> io::Result<Option<T>> {
        let budget = &store.budget;
        let pages = MOST_PER_BLOCK as u64 * SEGMENT_PAGES;
        let map = |_| Mapping::new(SEGMENT).inspect(|memory| _ = memory.all().advise(Advice::SmallPages));
        let spare = (self.spare.len()..MOST_PER_BLOCK).map(map).collect::<io::Result<Vec<_>>>()?;
        self.spare.extend(spare);
        if self.staged.is_empty() {
            budget.force_charge(pages);
        } else if !budget.try_charge_reserve(pages) {
            return Ok(None);
        }
        let result = pack(self);
        budget.refund(store.arena, self.spare.len() as u64 * SEGMENT_PAGES);
        self.publish(store);
        Ok(Some(result))
    }

    /// Inside [`Self::with_room`], stages the page at `offset` of the block. The pages of one `new_runs` ascend.
    pub(crate) fn stage(&mut self, store: &Store, new_runs: &mut NewRuns, offset: usize, bytes: &[u8; PAGE]) {
        let mut room = [0; record::ROOM];
        let record = store.codec.encode(new_runs.block.page(offset), new_runs.evicted_at, bytes, &mut room);
        self.stage_record(store, new_runs, offset, record);
    }

    pub(super) fn stage_record(&mut self, store: &Store, new_runs: &mut NewRuns, offset: usize, record: &[u8]) {
        if self.staged.back().is_none_or(|last| last.filled + record.len() > SEGMENT) {
            let memory = Arc::new(self.spare.pop().expect("there is room for a block"));
            // Only quicker than a fault for each page.
            let _ = memory.all().advise(Advice::PopulateWrite);
            let segment = Segment { serial: self.next, place: Mutex::new(Place::Memory(memory.clone())) };
            let name = store.counted.local(store.arena).insert(segment);
            self.staged.push_back(Staged { name, memory, filled: 0 });
            self.next.0 += 1;
        }
        let last = self.staged.back_mut().expect("there is one now");
        if new_runs.runs.last().is_none_or(|run| run.segment != last.name) {
            new_runs.runs.push(NewRun {
                segment: last.name,
                start: last.filled,
                pages: Mask::NONE,
                lengths: Vec::new(),
            });
        }
        let run = new_runs.runs.last_mut().expect("there is one now");
        run.pages.insert(offset);
        run.lengths.push(record.len() as u16);
        last.memory.all().part(last.filled, record.len()).volatile().copy_from(record);
        last.filled += record.len();
    }

    /// Moves the oldest staged segment to the file, into a gap if that has one. After an error it stays.
    pub(crate) fn write_oldest(&mut self, store: &Store, bounce: Option<&mut IoBuffer>) -> Result<(), Stall> {
        let arena = store.arena;
        let Some(oldest) = self.staged.front() else { return Ok(()) };
        let has_gap = (self.written.len() as u64) < self.end.0;
        let within = if has_gap { PageRange::raw(0, self.end.0) } else { PageRange::raw(self.end.0, self.end.0 + 1) };
        let place = self.slots.alloc(ALONE, within, 1, ()).ok_or(Stall::Full(libc::EFBIG))?;
        let (slot, bytes) = (Slot(place.start), oldest.memory.all().part(0, oldest.filled.next_multiple_of(PAGE)));
        if let Err(stall) = store.file.write(slot, bytes, bounce) {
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
        store.budget.refund(arena, SEGMENT_PAGES);
        self.publish(store);
        Ok(())
    }

    /// Frees the segments that nothing uses, and the end of the file if that is empty then.
    pub(crate) fn release_unused(&mut self, store: &Store) {
        store.counted.settle(|name, segment| {
            let slot = if let Place::File(slot) = *segment.place.lock() { Some(slot) } else { None };
            drop(segment);
            if let Some(slot) = slot {
                self.written.remove(&slot);
                self.slots.map(ALONE, PageRange::raw(slot.0, slot.0 + 1), None);
            } else {
                self.staged.retain(|staged| staged.name != name);
                store.budget.refund(store.arena, SEGMENT_PAGES);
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
