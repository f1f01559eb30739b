//! Adding records to staged segments. Each thread that does so has a packer, and shares no segment with another.

use std::sync::Arc;

use super::block::RecordRun;
use super::segments::{SEGMENT_PAGES, Segment, Serial, Staged};
use super::{Store, record};
use crate::addr::BlockId;
use crate::host::{Advice, Mapping, PAGE};
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::sync::Mutex;

pub(crate) struct Packer<'s> {
    pub(super) store: &'s Store,
    /// It has room for the records of so many pages.
    pub(crate) grain: u64,
    /// Records go to the last.
    pub(super) staged: Vec<Staged>,
    /// Segments that are charged already.
    pub(super) spare: Vec<(Serial, Mapping)>,
    /// Those that all packers take first.
    pub(super) recycled: &'s Mutex<Vec<(Serial, Mapping)>>,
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

impl Packer<'_> {
    /// Stages the page at `offset` of the block. The pages of one `new_runs` ascend.
    pub(crate) fn stage(&mut self, new_runs: &mut NewRuns, offset: usize, bytes: &[u8; PAGE]) {
        let mut room = [0; record::ROOM];
        let record = self.store.codec.encode(new_runs.block.page(offset), new_runs.evicted_at, bytes, &mut room);
        self.stage_record(new_runs, offset, record);
    }

    pub(super) fn stage_record(&mut self, new_runs: &mut NewRuns, offset: usize, record: &[u8]) {
        if self.staged.last().is_none_or(|last| !last.takes(record.len())) {
            let recycled = self.recycled.lock().pop().map(|segment| (segment, SEGMENT_PAGES));
            let ((serial, memory), pages) = recycled.unwrap_or_else(|| {
                let (spare, pages) = (self.spare.pop().expect("there is room for a grain"), self.grain / 2);
                // Only quicker than a fault for each page.
                let _ = spare.1.all().part(0, pages as usize * PAGE).advise(Advice::PopulateWrite);
                (spare, pages)
            });
            let memory = Arc::new(memory);
            let name = self.store.counted.local(self.store.arena).insert(Segment::new(serial, memory.clone()));
            self.staged.push(Staged { name, memory, filled: 0, pages });
        }
        let last = self.staged.last_mut().expect("there is one now");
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
}
