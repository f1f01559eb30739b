//! The life of a segment: filled in memory, staged there, written once to a slot, and released when no
//! page has a record in it and nobody reads it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::file::{Slot, StoreFile};
use super::{Packer, Store, record};
use crate::addr::BLOCK_PAGES;
use crate::host::{Advice, IoBuffer, Mapping, PAGE};
use crate::index::IntervalSkiplist;
use crate::refcache::Weak;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{ArenaId, PageRange, Stall, helpers};

pub(super) const SEGMENT: usize = 1 << 20;
pub(super) const SEGMENT_PAGES: u64 = (SEGMENT / PAGE) as u64;
/// The new segments that one eviction's records can need, where each has room for half of its pages.
const MOST_PER_EVICTION: usize = 3;
const _: () = assert!(2 * SEGMENT_PAGES == BLOCK_PAGES);
/// The index of slots has a single user at a time.
const ALONE: ArenaId = ArenaId(0);

/// A segment's name for good.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Serial(u64);

impl Serial {
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self(self.0 + 1))
    }
}

enum Place {
    Memory(Arc<Mapping>),
    File(Slot),
}

pub(super) struct Segment {
    pub(super) serial: Serial,
    place: Mutex<Place>,
}

impl Segment {
    pub(super) fn new(serial: Serial, memory: Arc<Mapping>) -> Self {
        Self { serial, place: Mutex::new(Place::Memory(memory)) }
    }

    /// Where it has been written. It stays there for as long as it lives.
    pub(super) fn slot(&self) -> Option<Slot> {
        if let Place::File(slot) = *self.place.lock() { Some(slot) } else { None }
    }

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

pub(super) struct Staged {
    pub(super) name: Weak,
    pub(super) memory: Arc<Mapping>,
    pub(super) filled: usize,
    /// How many of its pages are charged, and may be filled. Under a small limit that is not all.
    pub(super) pages: u64,
}

impl Staged {
    pub(super) fn takes(&self, bytes: usize) -> bool {
        self.filled + bytes <= self.pages as usize * PAGE
    }

    fn has_room(&self) -> bool {
        self.takes(record::LONGEST)
    }
}

pub(crate) struct Segments {
    /// The oldest first. Packers go on with the last ones.
    staged: VecDeque<Staged>,
    /// The pages of those that have left that list for the file, and are still in memory.
    writing: u64,
    /// Mapped for packers, and neither touched nor charged.
    spare: Vec<(Serial, Mapping)>,
    /// The memory of written segments, still charged, until the next release. Fresh memory costs as much as encrypting.
    recycled: Mutex<Vec<(Serial, Mapping)>>,
    slots: IntervalSkiplist<()>,
    pub(super) written: BTreeMap<Slot, Weak>,
    /// The pages of those that are smaller than their slots, and the sum of what they leave empty.
    small: BTreeMap<Slot, u64>,
    holes: u64,
    /// The slot after the last that is in use.
    pub(super) end: Slot,
    /// The same for the file, which is longer where it cannot be cut.
    file_end: Slot,
    next: Serial,
}

/// Staged segments on their way to the file.
struct Writes<'b> {
    /// Each with its slot, if the file has one left.
    segments: Vec<(Staged, Option<Slot>)>,
    done: usize,
    bounce: Option<&'b mut IoBuffer>,
}

impl Writes<'_> {
    fn perform(&mut self, store: &Store) -> Result<(), Stall> {
        self.segments.iter().try_for_each(|(staged, slot)| {
            let bytes = staged.memory.all().part(0, staged.filled.next_multiple_of(PAGE));
            let slot = slot.ok_or(Stall::Full(libc::EFBIG))?;
            (staged.pages < SEGMENT_PAGES).then(|| store.file.clear(slot));
            store.file.write(slot, bytes, self.bounce.as_deref_mut())?;
            self.done += 1;
            Ok(())
        })
    }
}

impl Segments {
    pub(super) fn new() -> Self {
        Self {
            staged: VecDeque::new(),
            writing: 0,
            spare: Vec::new(),
            recycled: Default::default(),
            slots: IntervalSkiplist::new(&[PageRange::raw(0, u32::MAX.into())], 1),
            written: BTreeMap::new(),
            small: BTreeMap::new(),
            holes: 0,
            end: Slot(0),
            file_end: Slot(0),
            next: Serial::default(),
        }
    }

    pub(crate) fn staged(&self) -> usize {
        self.staged.len()
    }

    /// The most that the file takes on its disk, in bytes.
    pub(super) fn footprint(&self) -> u64 {
        (self.end.0 * SEGMENT_PAGES - self.holes) * PAGE as u64
    }

    /// The bytes that the segment in a slot has room for.
    pub(super) fn capacity(&self, slot: Slot) -> u64 {
        self.small.get(&slot).unwrap_or(&SEGMENT_PAGES) * PAGE as u64
    }

    pub(crate) fn staged_pages(&self) -> u64 {
        self.staged.iter().map(|staged| staged.pages).sum()
    }

    /// How many of the oldest must be written for the others to fit into so many `pages`.
    pub(crate) fn surplus(&self, mut pages: u64) -> usize {
        let fits = |staged: &&Staged| pages.checked_sub(staged.pages).inspect(|&left| pages = left).is_some();
        self.staged.len() - self.staged.iter().rev().take_while(fits).count()
    }

    /// Runs `pack` with one packer, or as many more up to `most` as the limit has room for. `None` if a segment must
    /// be written first.
    pub(crate) fn with_packers<T>(
        &mut self,
        store: &Store,
        most: usize,
        pack: impl FnOnce(&mut [Packer<'_>]) -> T,
    ) -> io::Result<Option<T>> {
        let (budget, grain) = (&store.budget, store.budget.eviction_grain());
        let pages = MOST_PER_EVICTION as u64 * grain / 2;
        while self.spare.len() < most * MOST_PER_EVICTION {
            let memory = Mapping::new(SEGMENT).inspect(|memory| _ = memory.all().advise(Advice::SmallPages))?;
            self.spare.push((self.next.take(), memory));
        }
        let mut packers = Vec::new();
        while packers.len() < most {
            if packers.is_empty() && self.staged.is_empty() && self.writing == 0 {
                budget.force_charge(pages);
            } else if !budget.try_charge_reserve(pages) {
                break;
            }
            let staged = Vec::from_iter(self.staged.pop_back_if(|last| last.has_room()));
            let spare = self.spare.split_off(self.spare.len() - MOST_PER_EVICTION);
            packers.push(Packer { store, grain, staged, spare, recycled: &self.recycled });
        }
        let result = (!packers.is_empty()).then(|| pack(&mut packers));
        let mut packed = Vec::new();
        for Packer { staged, spare, .. } in packers {
            budget.refund(store.arena, spare.len() as u64 * grain / 2);
            self.spare.extend(spare);
            packed.extend(staged);
        }
        packed.sort_by_key(Staged::has_room);
        self.staged.extend(packed);
        self.publish(store);
        Ok(result)
    }

    /// Moves the `count` oldest staged segments to the file. After an error the rest of them stay.
    pub(crate) fn write(&mut self, store: &Store, count: usize, bounce: Option<&mut IoBuffer>) -> Result<(), Stall> {
        let mut writes = self.begin_writes(count, bounce);
        let result = writes.perform(store);
        self.end_writes(store, writes, result)
    }

    /// The same on another thread, while the caller packs further ones in `meanwhile`.
    pub(crate) fn write_while<T>(
        &mut self,
        store: &Store,
        count: usize,
        bounce: Option<&mut IoBuffer>,
        meanwhile: impl FnOnce(&mut Self) -> T,
    ) -> (Result<(), Stall>, T) {
        if count == 0 {
            return (Ok(()), meanwhile(self));
        }
        let mut writes = self.begin_writes(count, bounce);
        let (result, outcome) = helpers::beside("store", || writes.perform(store), || meanwhile(self));
        (self.end_writes(store, writes, result), outcome)
    }

    /// Gives each a slot, in a gap if the file has one.
    fn begin_writes<'b>(&mut self, count: usize, bounce: Option<&'b mut IoBuffer>) -> Writes<'b> {
        let (mut end, mut segments) = (self.end.0, Vec::new());
        for staged in self.staged.drain(..count) {
            let has_gap = ((self.written.len() + segments.len()) as u64) < end;
            let within = if has_gap { PageRange::raw(0, end) } else { PageRange::raw(end, end + 1) };
            let place = self.slots.alloc(ALONE, within, 1, ());
            end = place.map_or(end, |place| end.max(place.end));
            segments.push((staged, place.map(|place| Slot(place.start))));
        }
        self.writing = segments.iter().map(|(staged, _)| staged.pages).sum();
        Writes { segments, done: 0, bounce }
    }

    fn end_writes(&mut self, store: &Store, writes: Writes<'_>, result: Result<(), Stall>) -> Result<(), Stall> {
        let Writes { mut segments, done, .. } = writes;
        for (staged, slot) in segments.split_off(done).into_iter().rev() {
            slot.inspect(|slot| self.slots.map(ALONE, slot.place(), None));
            self.staged.push_front(staged);
        }
        for (staged, slot) in segments {
            let slot = slot.expect("it has been written");
            let segment = store.counted.try_get(store.arena, staged.name).expect("only this thread releases segments");
            *segment.place.lock() = Place::File(slot);
            self.written.insert(slot, staged.name);
            self.small.extend((staged.pages < SEGMENT_PAGES).then_some((slot, staged.pages)));
            self.holes += SEGMENT_PAGES - staged.pages;
            self.end = self.end.max(Slot(slot.0 + 1));
            match Arc::into_inner(staged.memory).filter(|_| staged.pages == SEGMENT_PAGES && store.budget.is_far()) {
                Some(memory) => self.recycled.lock().push((self.next.take(), memory)),
                None => store.budget.refund(store.arena, staged.pages),
            }
        }
        if result.is_err() {
            store.file.truncate(self.end);
        }
        (self.file_end, self.writing) = (self.file_end.max(self.end), 0);
        self.publish(store);
        result
    }

    /// Frees the segments that nothing uses, and the end of the file if that is empty then.
    pub(crate) fn release_unused(&mut self, store: &Store) {
        let recycled = std::mem::take(&mut *self.recycled.lock()).len();
        store.budget.refund(store.arena, recycled as u64 * SEGMENT_PAGES);
        store.counted.settle(|name, segment| {
            let slot = segment.slot();
            drop(segment);
            if let Some(slot) = slot {
                self.written.remove(&slot);
                self.holes -= self.small.remove(&slot).map_or(0, |pages| SEGMENT_PAGES - pages);
                self.slots.map(ALONE, slot.place(), None);
            } else {
                let place = self.staged.iter().position(|staged| staged.name == name).expect("it has no slot");
                let pages = self.staged.remove(place).map_or(0, |staged| staged.pages);
                store.budget.refund(store.arena, pages);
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
        let in_memory = self.staged_pages() + self.writing + self.recycled.lock().len() as u64 * SEGMENT_PAGES;
        store.staged_pages.store(in_memory, Relaxed);
        store.file_bytes.store(self.file_end.0 * SEGMENT as u64, Relaxed);
    }
}
