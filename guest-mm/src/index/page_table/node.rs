//! The nodes' memory. A removed node is kept until nobody can be on the way to it.

// Links are addresses, because readers follow them without a lock.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::latch::Latch;
use crate::ArenaId;
use crate::epoch::{Collector, Pin, Recycled};
use crate::index::Value;
use crate::index::folded::{Branch, Place, Slot, Slots, Word};
use crate::sync::{note_read, note_write, scaled};

/// The latch has a cache line to itself, as it does in the paper's page descriptor.
#[repr(C)]
pub(super) struct Node {
    latch: Latch,
    slots: Slots,
}

impl Recycled for Node {
    const BATCH: usize = scaled(16, 1);
}

/// A node that stays allocated for `'p`, the life of a pin, as does all that it leads to.
#[derive(Clone, Copy)]
pub(super) struct Visitor<'p>(NonNull<Node>, PhantomData<&'p Node>);

impl<'p> Visitor<'p> {
    fn node(self) -> &'p Node {
        // SAFETY: it was reached from the root during the pin, and is reused only after a grace period.
        let node = unsafe { self.0.as_ref() };
        note_read(&node.slots.place);
        node
    }

    pub(super) fn latch(self) -> &'p Latch {
        &self.node().latch
    }
}

impl<'p> Branch<'p> for Visitor<'p> {
    fn slots(self) -> &'p Slots {
        &self.node().slots
    }

    /// `link` is from one of this node's slots, where only [`Pinned::expand`] puts any.
    fn follow(self, link: u64) -> Option<Self> {
        NonNull::new(std::ptr::with_exposed_provenance_mut(link as usize)).map(|node| Self(node, PhantomData))
    }
}

pub(super) struct Nodes {
    root: Box<Node>,
    collector: Collector<Node>,
}

impl Nodes {
    pub(super) fn new(root: Place, arenas: usize) -> Self {
        let root = Box::new(Node { latch: Latch::new(false), slots: Slots::new(root, Word::EMPTY) });
        Self { root, collector: Collector::new(arenas) }
    }

    pub(super) fn pin(&self, arena: ArenaId) -> Pinned<'_> {
        Pinned { root: &self.root, top: NonNull::from(&*self.root), pin: self.collector.pin(arena) }
    }

    /// Checks that none has leaked, and counts the retired ones. `linked` includes the root.
    pub(super) fn check(&self, linked: usize) -> Result<usize, String> {
        self.collector.check(linked - 1)
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        fn free_below(node: Visitor<'_>) {
            for child in node.slots().all().filter_map(|slot| node.child(slot.load())) {
                free_below(child);
                // SAFETY: a linked node came from a `Box`, is in no bag, and has one parent.
                drop(unsafe { Box::from_raw(child.0.as_ptr()) });
            }
        }
        free_below(Visitor(NonNull::from(&*self.root), PhantomData));
    }
}

/// The tree during a pin, and one node of it to come back to.
pub(super) struct Pinned<'t> {
    root: &'t Node,
    top: NonNull<Node>,
    pin: Pin<'t, Node>,
}

impl Pinned<'_> {
    pub(super) fn root(&self) -> Visitor<'_> {
        Visitor(NonNull::from(self.root), PhantomData)
    }

    pub(super) fn top(&self) -> Visitor<'_> {
        Visitor(self.top, PhantomData)
    }

    /// Makes the node that `search` finds from the root the [`Self::top`].
    pub(super) fn descend(&mut self, search: impl for<'p> FnOnce(Visitor<'p>) -> Visitor<'p>) {
        self.top = search(self.root()).0;
    }

    /// Gives a locked slot a child that is full of its `word`.
    pub(super) fn expand(&self, slot: Slot<'_>, word: Word, locked: bool) {
        let child = self.pin.bags().allocate(Node { latch: Latch::new(locked), slots: Slots::new(slot.below(), word) });
        // SAFETY: it is ours until the store below.
        note_write(&unsafe { child.as_ref() }.slots.place);
        slot.store(Word::to_child(child.as_ptr().expose_provenance() as u64));
    }

    /// Replaces a slot's child, which has no children, with one value. Both nodes are locked.
    pub(super) fn remove(&self, parent: Visitor<'_>, slot: Slot<'_>, value: Option<Value>) {
        let word = slot.load();
        if let Some(child) = parent.child(word).filter(|_| slot.replace(word, Word::leaf(value))) {
            child.latch().make_stale();
            // SAFETY: it came from `expand`, and the exchange has removed its only link.
            unsafe { self.pin.bags().retire([child.0].into_iter()) };
        }
    }
}
