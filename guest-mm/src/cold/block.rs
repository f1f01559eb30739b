//! Where the cold pages of one block are. It lies in the page table, under the block's lock.

use std::ops::Range;
use std::sync::Arc;

use super::segments::Serial;
use super::{NewRuns, Store};
use crate::ArenaId;
use crate::addr::BlockId;
use crate::ldu::Item;
use crate::mask::Mask;
use crate::refcache::Weak;
use crate::table::{Attachment, Pages};

/// Records of one block that lie end to end in a segment, ascending.
#[derive(Clone)]
pub(super) struct RecordRun {
    pub(super) segment: Weak,
    pub(super) start: usize,
    pub(super) pages: Mask,
    pub(super) lengths: Arc<[u16]>,
    /// The store's clock when they were evicted.
    pub(super) evicted_at: u64,
}

impl RecordRun {
    /// Its `wanted` pages, each with its bytes in the segment.
    pub(super) fn records(&self, wanted: Mask) -> impl Iterator<Item = (usize, Range<usize>)> {
        let mut next = self.start;
        let place = move |(page, &len): (usize, &u16)| {
            next += usize::from(len);
            (page, next - usize::from(len)..next)
        };
        self.pages.runs().flatten().zip(&*self.lengths).map(place).filter(move |(page, _)| wanted.has(*page))
    }

    fn bytes(&self, wanted: Mask) -> u64 {
        self.records(wanted).map(|(_, bytes)| bytes.len() as u64).sum()
    }
}

pub(super) struct LiveRun {
    pub(super) run: RecordRun,
    /// The pages whose record here is still their content. Never empty.
    pub(super) live: Mask,
    entry: Item<Serial, BlockId>,
}

/// Whether a block has been taken for hot as a whole, on the evidence of a few of its pages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum HotGuess {
    #[default]
    None,
    Standing,
    /// The room was needed, so now each page must become active by itself.
    Withdrawn,
}

/// A cold page that has no record is all zeros.
#[derive(Default)]
pub(crate) struct ColdBlock {
    pub(super) runs: Vec<LiveRun>,
    /// The store's clock at the latest eviction here.
    evicted_at: u64,
    /// Resident pages that came back soon after they were evicted, and so go last.
    pub(crate) active: Mask,
    /// When the latest did.
    pub(crate) activated_at: u64,
    pub(crate) guess: HotGuess,
    /// Making a huge page of them has been tried.
    pub(crate) is_collapsed: bool,
}

impl Attachment for ColdBlock {
    /// Only a block with cold or active pages has one.
    fn update(&mut self, pages: &Pages) -> bool {
        self.active &= pages.private();
        (self.active | pages.cold).any()
    }
}

impl ColdBlock {
    /// The store's clock when a cold page was evicted.
    pub(crate) fn eviction_time(&self, offset: usize) -> u64 {
        self.runs.iter().find(|held| held.live.has(offset)).map_or(self.evicted_at, |held| held.run.evicted_at)
    }

    /// Notes an eviction, after which the pages that are `gone` are absent, and those that are `kept` are cold.
    pub(crate) fn note_eviction(&mut self, store: &Store, new_runs: NewRuns, gone: Mask, kept: Mask) {
        let (block, evicted_at) = (new_runs.block, new_runs.evicted_at);
        new_runs.runs().for_each(|run| self.add(store, store.arena, block, run, kept));
        self.evicted_at = evicted_at;
        self.is_collapsed = false;
        if self.guess == HotGuess::Standing && (gone & self.active).any() {
            self.guess = HotGuess::Withdrawn;
        }
    }

    /// Makes `run` the content of those of its pages that are `live`.
    pub(super) fn add(&mut self, store: &Store, arena: ArenaId, block: BlockId, run: RecordRun, live: Mask) {
        let live = live & run.pages;
        if !live.any() {
            return;
        }
        let bytes = run.bytes(live);
        let counts = store.counted.local(arena);
        let serial = counts.get(run.segment).expect("whoever packs also ends the epochs").serial;
        counts.link(run.segment, bytes as i64);
        drop(counts);
        store.live.track(arena, 0, bytes);
        let entry = Item::new(serial, block);
        store.reverse.insert(arena, &entry);
        self.runs.reserve_exact(1);
        self.runs.push(LiveRun { run, live, entry });
    }

    /// Gives up the records of `pages`, or only those in one segment. Returns the pages that had one.
    pub(super) fn drop_records(&mut self, store: &Store, arena: ArenaId, pages: Mask, only: Option<Weak>) -> Mask {
        let mut dropped = Mask::NONE;
        self.runs.retain_mut(|LiveRun { run, live, entry }| {
            let gone = *live & pages;
            if gone.any() && only.is_none_or(|segment| segment == run.segment) {
                let bytes = run.bytes(gone);
                store.counted.local(arena).link(run.segment, -(bytes as i64));
                store.live.track(arena, bytes, 0);
                (*live, dropped) = (*live & !gone, dropped | gone);
            }
            live.any() || !store.reverse.remove(arena, entry)
        });
        dropped
    }
}

impl Store {
    /// Those of `mask` that are cold stop being so: they are resident again, or have been given back.
    pub(crate) fn forget(&self, arena: ArenaId, pages: &mut Pages, cold: &mut Option<Box<ColdBlock>>, mask: Mask) {
        pages.cold &= !mask;
        cold.iter_mut().for_each(|cold| _ = cold.drop_records(self, arena, mask, None));
        self.ask_for_review();
    }
}
