//! Shortcuts into level 0: a table from an address to a node that starts near it.
//!
//! A search from the top visits some thirty nodes of a large list, and most are cache misses. With a
//! shortcut it visits one or two. The table is only a cache: where it has nothing, the search goes
//! from the top, so the logarithmic bound stands.
//!
//! Threads: a node is entered and removed only by whoever keeps it from being swapped out.
//! Guarantee: a node in the current table is linked. It is entered after its swap, in the one slot
//! that its start selects, and removed from there before the swap that unlinks it.
//!
//! A table is replaced by an empty, larger one, which later swaps fill a few nodes at a time. It is never
//! rebuilt in one go, and is freed with the list: all of them take at most 64 bytes for each node
//! that the section has had at once.

// Slots are raw pointers, as links are.
#![allow(unsafe_code)]

use std::ptr::{NonNull, null_mut};

use super::node::{DELETED, INVALIDATED, LOCKED, MAX_HEIGHT, Node, NodeRef};
use super::{level, levels};
use crate::sabotage::Sabotage;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use crate::sync::{CachePadded, scaled};

/// Only nodes of this height are counted, which is one in [`SAMPLING`].
const COUNTED_HEIGHT: u8 = if cfg!(any(test, miri, model)) { 1 } else { 2 };
const SAMPLING: usize = 1 << (3 * (COUNTED_HEIGHT - 1));
/// A shorter list gains nothing.
const SHORTEST: usize = scaled(4, 2) * SAMPLING;
/// The slots that a search tries, from its own backwards.
const PROBES: u64 = 4;
/// The nodes that one counted swap enters into a new table, which is then full before the list has grown by a quarter.
const SWEEP: usize = scaled(4 * SAMPLING, 1);
/// For [`Table::swept_to`].
const ALL_SWEPT: u64 = u64::MAX;

pub(super) struct Table<V> {
    /// Each slot stands for `1 << shift` pages, and they repeat. Their number is a power of two.
    slots: Box<[AtomicPtr<Node<V>>]>,
    shift: u32,
    /// The table that this one replaced, in which a reader may still be.
    older: *mut Table<V>,
    /// The nodes that start before this have had their turn. Relaxed: a stale value repeats some.
    swept_to: CachePadded<AtomicU64>,
}

impl<V> Table<V> {
    fn slot(&self, bucket: u64) -> &AtomicPtr<Node<V>> {
        &self.slots[bucket as usize & (self.slots.len() - 1)]
    }

    fn bucket(&self, node: &Node<V>) -> u64 {
        node.start >> self.shift
    }

    /// A `usable` node that starts shortly before `key`, or in its bucket.
    ///
    /// # Safety
    /// The table must have been the current one during a pin that lasts for `'p`.
    pub(super) unsafe fn near<'p>(&self, key: u64, usable: impl Fn(&Node<V>) -> bool) -> Option<NodeRef<'p, V>> {
        let own = key >> self.shift;
        (own.saturating_sub(PROBES - 1)..=own).rev().find_map(|bucket| {
            // Acquire, paired with the Release in `enter`: who sees the entry sees the node.
            let entry = NonNull::new(self.slot(bucket).load(Acquire))?;
            // SAFETY: the node was linked at some moment of the pin: now, or else when this table
            // was replaced, since until then a swap would have removed it first.
            let node = unsafe { NodeRef::new(entry) };
            (self.bucket(&node) == bucket && usable(&node)).then_some(node)
        })
    }

    /// Enters a linked node that the caller keeps from being swapped out, if its slot is empty or
    /// `pred` shows that it is the first of its bucket.
    pub(super) fn enter(&self, pred: Option<NodeRef<'_, V>>, node: NodeRef<'_, V>) {
        let (slot, pointer) = (self.slot(self.bucket(&node)), node.as_ptr().as_ptr());
        let entry = slot.load(Relaxed);
        if entry.is_null() || (entry != pointer && pred.is_some_and(|pred| self.bucket(&pred) != self.bucket(&node))) {
            slot.store(pointer, Release);
        }
    }

    /// Enters the next few nodes. It locks each meanwhile, and passes one that is locked already.
    fn sweep(&self, separator: NodeRef<'_, V>) {
        let from = self.swept_to.load(Relaxed);
        if from == ALL_SWEPT {
            return;
        }
        let mut next = levels::seek(separator, |node| node.start < from).1;
        for _ in 0..SWEEP {
            let Some(node) = next else { break };
            let link = node.link(0);
            if !link.has(LOCKED | INVALIDATED) && node.replace_link(0, link, link.with(LOCKED)) {
                self.enter(None, node);
                node.set_link(0, link);
            }
            next = link.node();
        }
        self.swept_to.store(next.map_or(ALL_SWEPT, |node| node.start), Relaxed);
    }

    /// For a locked node that is about to be swapped out. Relaxed: the locks order it after the
    /// entry, and the swap's own Release comes after it.
    pub(super) fn remove(&self, node: NodeRef<'_, V>) {
        let (slot, pointer) = (self.slot(self.bucket(&node)), node.as_ptr().as_ptr());
        if slot.load(Relaxed) == pointer && !Sabotage::StaleShortcut.is_on() {
            // This may wipe out a node that has just taken the slot, which only loses a shortcut.
            slot.store(null_mut(), Relaxed);
        }
    }
}

/// One section's.
pub(super) struct Shortcuts<V> {
    current: AtomicPtr<Table<V>>,
    /// Otherwise there is never a table.
    in_use: bool,
    /// The linked nodes of [`COUNTED_HEIGHT`]. Relaxed: a node's lock orders its two changes.
    counted: CachePadded<AtomicUsize>,
}

impl<V> Shortcuts<V> {
    pub(super) fn new(in_use: bool) -> Self {
        Self { current: AtomicPtr::default(), in_use, counted: CachePadded::default() }
    }

    pub(super) fn table(&self) -> Option<&Table<V>> {
        // SeqCst, with the exchange in `grow`: a reader that finds the old table was pinned before a
        // swap that finds only the new one retires anything.
        // SAFETY: a table is whole before it is published, and lives as long as `self`.
        unsafe { self.current.load(SeqCst).as_ref() }
    }

    /// Follows a swap in the section of `separator`.
    pub(super) fn count(&self, separator: NodeRef<'_, V>, old: &[NodeRef<'_, V>], new: &[NodeRef<'_, V>]) {
        let [old, new] = [old, new].map(|nodes| nodes.iter().filter(|node| node.height >= COUNTED_HEIGHT).count());
        if old != new && self.in_use {
            let counted = self.counted.fetch_add(new.wrapping_sub(old), Relaxed).wrapping_add(new.wrapping_sub(old));
            self.grow(separator, counted * SAMPLING);
            self.table().inspect(|table| table.sweep(separator));
        }
    }

    fn grow(&self, separator: NodeRef<'_, V>, nodes: usize) {
        let older = self.current.load(SeqCst);
        // SAFETY: as in `table`.
        if nodes < unsafe { older.as_ref() }.map_or(SHORTEST, |table| table.slots.len() / 2 + 1) {
            return;
        }
        let length = (2 * nodes).next_power_of_two();
        let slots = if cfg!(model) {
            (0..length).map(|_| AtomicPtr::default()).collect()
        } else {
            // SAFETY: outside a model, zeros are null pointers. Zeroed memory costs no time until it is used.
            unsafe { Box::new_zeroed_slice(length).assume_init() }
        };
        let shift = pitch(separator).next_power_of_two().ilog2();
        let table = Box::into_raw(Box::new(Table { slots, shift, older, swept_to: CachePadded::default() }));
        if self.current.compare_exchange(older, table, SeqCst, Relaxed).is_err() {
            // SAFETY: another thread was quicker, so nobody has seen this one.
            drop(unsafe { Box::from_raw(table) });
        }
    }

    /// What all tables take.
    pub(super) fn bytes(&self) -> usize {
        // SAFETY: as in `table`.
        let tables = std::iter::successors(self.table(), |table| unsafe { table.older.as_ref() });
        tables.map(|table| size_of_val(&*table.slots)).sum()
    }

    /// The nodes in the current table.
    pub(super) fn entries(&self) -> impl Iterator<Item = NonNull<Node<V>>> {
        self.table().into_iter().flat_map(|table| &table.slots).filter_map(|slot| NonNull::new(slot.load(Relaxed)))
    }
}

/// The median distance from one node to the next. The tallest nodes are a random sample of all.
fn pitch<V>(separator: NodeRef<'_, V>) -> u64 {
    const SAMPLE: usize = 31;
    let distance = |node: NodeRef<'_, V>| Some(node.link(0).node()?.start - node.start);
    let of_level = |at: usize| {
        let own =
            move |node: &NodeRef<'_, V>| usize::from(node.height) == at + 1 && (at == 0 || !node.link(at).has(DELETED));
        level(separator, at).take(4 * SAMPLE).filter(own).filter_map(distance)
    };
    let mut distances: Vec<_> = (0..MAX_HEIGHT).rev().flat_map(of_level).take(SAMPLE).collect();
    distances.sort_unstable();
    distances.get(distances.len() / 2).map_or(1, |&median| median)
}

impl<V> Drop for Shortcuts<V> {
    fn drop(&mut self) {
        let mut next = self.current.load(Relaxed);
        while !next.is_null() {
            // SAFETY: each table came from a `Box`, and is in the chain once.
            next = unsafe { Box::from_raw(next) }.older;
        }
    }
}
