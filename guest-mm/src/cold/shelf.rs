//! Where the cold pages of one block are. It lies in the page table, under the block's lock.

use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::segments::Serial;
use crate::ArenaId;
use crate::addr::BlockId;
use crate::ldu::Item;
use crate::refcache::Weak;
use crate::table::{Mask, Pages};

/// Records of one block that lie end to end in a segment, ascending.
#[derive(Clone)]
pub(super) struct Parcel {
    pub(super) segment: Weak,
    pub(super) start: usize,
    pub(super) pages: Mask,
    pub(super) lengths: Arc<[u16]>,
    /// The store's clock when they were evicted.
    pub(super) era: u64,
}

impl Parcel {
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

pub(super) struct Holding {
    pub(super) parcel: Parcel,
    /// The pages whose record here is still their content. Never empty.
    pub(super) live: Mask,
    entry: Item<Serial, BlockId>,
}

/// Whether a block has been taken for hot as a whole, on the evidence of a few of its pages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Guess {
    #[default]
    None,
    Standing,
    /// The room was needed, so now each page must prove itself.
    Withdrawn,
}

/// A cold page that no holding has is all zeros.
#[derive(Default)]
pub(crate) struct Shelf {
    pub(super) holdings: Vec<Holding>,
    /// The store's clock at the latest eviction here.
    pub(super) era: u64,
    /// Resident pages that came back soon after they were evicted, and so go last.
    pub(crate) proven: Mask,
    /// When the latest did.
    pub(crate) proven_at: u64,
    pub(crate) guess: Guess,
    /// Making a huge page of them has been tried.
    pub(super) is_collapsed: bool,
}

/// Only a block with cold or proven pages has one.
pub(crate) type Shelved = Option<Box<Shelf>>;

impl Shelf {
    /// The store's clock when a cold page was evicted.
    pub(crate) fn era_of(&self, offset: usize) -> u64 {
        self.holdings.iter().find(|holding| holding.live.has(offset)).map_or(self.era, |holding| holding.parcel.era)
    }

    /// Makes `parcel` the content of those of its pages that are `live`.
    pub(super) fn add(&mut self, store: &Store, arena: ArenaId, block: BlockId, parcel: Parcel, live: Mask) {
        let live = live & parcel.pages;
        if !live.any() {
            return;
        }
        let (bytes, counts) = (parcel.bytes(live), store.counted.local(arena));
        let serial = counts.get(parcel.segment).expect("whoever packs also ends the epochs").serial;
        counts.link(parcel.segment, bytes as i64);
        drop(counts);
        store.live.track(arena, 0, bytes);
        let entry = Item::new(serial, block);
        store.reverse.insert(arena, &entry);
        self.holdings.reserve_exact(1);
        self.holdings.push(Holding { parcel, live, entry });
    }

    /// Gives up the records of `pages`, or only those in one segment. Returns the pages that had one.
    pub(super) fn shed(&mut self, store: &Store, arena: ArenaId, pages: Mask, only: Option<Weak>) -> Mask {
        let mut shed = Mask::NONE;
        self.holdings.retain_mut(|Holding { parcel, live, entry }| {
            let gone = *live & pages;
            if gone.any() && only.is_none_or(|segment| segment == parcel.segment) {
                let bytes = parcel.bytes(gone);
                store.counted.local(arena).link(parcel.segment, -(bytes as i64));
                store.live.track(arena, bytes, 0);
                (*live, shed) = (*live & !gone, shed | gone);
            }
            live.any() || !store.reverse.remove(arena, entry)
        });
        shed
    }
}

impl Store {
    /// Those of `mask` that are cold stop being so: they are resident again, or have been given back.
    pub(crate) fn forget(&self, arena: ArenaId, pages: &mut Pages, shelf: &mut Shelved, mask: Mask) {
        pages.cold &= !mask;
        shelf.iter_mut().for_each(|shelf| _ = shelf.shed(self, arena, mask, None));
    }
}
