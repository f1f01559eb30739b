//! The concurrent interval skiplist of Kim et al., "Scalable Address Spaces using Concurrent
//! Interval Skiplist" (SOSP 2025).
//!
//! The key space is cut into *sections*, each led by a permanent separator node. No interval spans
//! two sections. Separators never change, so a sorted array stands in for the levels that would
//! link them, and an operation in one section reads no link of another.
//!
//! A table of shortcuts, which is no part of the paper, spares most searches the upper levels.
//!
//! Threads: any number may call anything.
//! Lock order: nodes in ascending order, across sections too.
//! Guarantee: guards of overlapping ranges exist one after the other. A Query never waits, and
//! returns what the page held at some moment during the call.

// Frees the nodes at the end.
#![allow(unsafe_code)]

mod alloc;
mod check;
mod guard;
mod levels;
mod node;
mod section;
mod shortcuts;
mod swap;

use std::hash::{BuildHasher, RandomState};

pub use guard::Guard;

use super::{Census, Index, Transaction, Value};
use crate::addr::overlapping;
use crate::epoch::Collector;
use crate::sync::scaled;
use crate::{ArenaId, Gfn, PageRange};
use node::{MAX_HEIGHT, Node, NodeRef};
use section::Section;

/// A map from page ranges to values, in which work on disjoint ranges runs in parallel.
///
/// Every method panics if it is given an [`ArenaId`] beyond the number of arenas.
pub struct IntervalSkiplist<V> {
    /// The sections' ranges, apart from the sections so that finding one reads no written line.
    bounds: Box<[PageRange]>,
    sections: Box<[Section<V>]>,
    collector: Collector<Node<V>>,
    seed: u64,
    /// Values are shared between threads and dropped on any of them.
    _values: std::marker::PhantomData<std::sync::Arc<V>>,
}

impl<V: Clone + Eq> IntervalSkiplist<V> {
    /// An empty map over these sections, for use from `arenas` arenas.
    ///
    /// # Panics
    /// If the sections are not ascending and disjoint.
    pub fn new(sections: &[PageRange], arenas: usize) -> Self {
        Self::build(sections, arenas, true)
    }

    /// The same as the paper has it, with every search from the top, to measure what shortcuts buy.
    ///
    /// # Panics
    /// As [`Self::new`].
    pub fn without_shortcuts(sections: &[PageRange], arenas: usize) -> Self {
        Self::build(sections, arenas, false)
    }

    fn build(sections: &[PageRange], arenas: usize, shortcuts: bool) -> Self {
        assert!(sections.is_sorted_by(|a, b| a.end <= b.start), "sections overlap or are unsorted");
        Self {
            bounds: sections.into(),
            sections: sections.iter().map(|&range| Section::new(range, shortcuts)).collect(),
            collector: Collector::new(arenas),
            // A model checker replays its runs.
            seed: if cfg!(model) { 0 } else { RandomState::new().hash_one(0) },
            _values: std::marker::PhantomData,
        }
    }

    /// The interval that holds `page`, and its value. Lock-free.
    pub fn query(&self, arena: ArenaId, page: Gfn) -> Option<(PageRange, V)> {
        self.first_from(arena, page).filter(|(range, _)| range.contains(page))
    }

    /// The interval that holds `page`, or else the next one in its section. Lock-free.
    pub fn first_from(&self, arena: ArenaId, page: Gfn) -> Option<(PageRange, V)> {
        let section = self.sections[overlapping(&self.bounds, page.range())].first()?;
        let pin = self.collector.pin(arena);
        let node = section.view(&pin).first_from(page.0)?;
        Some((node.range(), node.value().clone()))
    }

    /// Finds and locks the intervals and gaps of `range` in one traversal.
    pub fn lock(&self, arena: ArenaId, range: PageRange) -> Guard<'_, V> {
        Guard::lock(self, arena, range)
    }

    /// Gives all of `range` this value, or none.
    pub fn map(&self, arena: ArenaId, range: PageRange, value: Option<V>) {
        self.lock(arena, range).map(range, value);
    }

    /// Every interval in ascending order, without a lock: consistent only while nobody writes.
    pub fn intervals(&self, arena: ArenaId) -> Vec<(PageRange, V)> {
        let pin = self.collector.pin(arena);
        self.sections
            .iter()
            .flat_map(|section| level(section.view(&pin).separator, 0))
            .map(|node| (node.range(), node.value().clone()))
            .collect()
    }

    /// A height from a keyed hash of the start, which needs no state and which a guest that picks
    /// the addresses cannot predict. The mixer is SplitMix64's.
    fn height_at(&self, start: u64) -> u8 {
        let mut hash = start.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ self.seed;
        hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (1 + hash.leading_zeros() / scaled(3, 1) as u32).min(MAX_HEIGHT as u32) as u8
    }
}

impl Index for IntervalSkiplist<Value> {
    type Guard<'a> = Guard<'a, Value>;

    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        let pin = self.collector.pin(arena);
        let mut position = self.section_from(page.0);
        while self.bounds.get(position)?.start < reach.end {
            if let Some(node) = self.sections[position].view(&pin).first_from(page.0) {
                return (node.start < reach.end).then(|| (node.range(), *node.value()));
            }
            position += 1;
        }
        None
    }

    #[inline(always)]
    fn lock(&self, arena: ArenaId, range: PageRange) -> Guard<'_, Value> {
        Guard::lock(self, arena, range)
    }

    #[inline]
    fn get(&self, arena: ArenaId, page: Gfn) -> Option<Value> {
        self.query(arena, page).map(|found| found.1)
    }

    fn check(&self) -> Result<Census, String> {
        IntervalSkiplist::check(self)
    }
}

impl Transaction for Guard<'_, Value> {
    #[inline]
    fn range(&self) -> PageRange {
        Guard::range(self)
    }

    fn visit(&self, within: PageRange, mut visit: impl FnMut(PageRange, Value)) {
        self.intervals(within).for_each(|(range, &value)| visit(range, value));
    }

    #[inline]
    fn map(&mut self, range: PageRange, value: Option<Value>) {
        Guard::map(self, range, value);
    }
}

/// The nodes after `separator` on one level.
fn level<V>(separator: NodeRef<'_, V>, level: usize) -> impl Iterator<Item = NodeRef<'_, V>> {
    std::iter::successors(separator.link(level).node(), move |node| node.link(level).node())
}

impl<V> Drop for IntervalSkiplist<V> {
    fn drop(&mut self) {
        for section in &self.sections {
            // SAFETY: `&mut self` excludes everyone who could unlink a node.
            let mut next = unsafe { section.view_unbound() }.separator.link(0).node();
            while let Some(node) = next {
                next = node.link(0).node();
                // SAFETY: a linked node came from a `Box`, is in no bag, and is visited once.
                drop(unsafe { Box::from_raw(node.as_ptr().as_ptr()) });
            }
        }
    }
}
