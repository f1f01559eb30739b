//! Skiplist nodes, and their links with flags in the low bits.

// Links are raw pointers, because nodes are shared by lock-free readers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::PageRange;
use crate::epoch::{OpenBags, Recycled};
use crate::sabotage::Sabotage;
use crate::sync::atomic::{AtomicPtr, Ordering};
use crate::sync::{note_read, note_write, scaled};

/// With an eighth of the nodes reaching each next level, enough for 16 million in a section. Fewer
/// tall nodes make a search from the top longer, and a swap cheaper.
pub(super) const MAX_HEIGHT: usize = scaled(8, if cfg!(loom) { 2 } else { 3 });

pub(super) type Pin<'c, V> = crate::epoch::Pin<'c, Node<V>>;

/// Level 0: the node and the gap after it belong to a [`super::Guard`].
pub(super) const LOCKED: usize = 1;
/// Level 0: the node was swapped out. Its link is frozen, and only Query may go through it.
pub(super) const INVALIDATED: usize = 2;
/// Higher levels: the node is leaving this level. Its link is frozen, and anyone may unlink it.
pub(super) const DELETED: usize = 1;
const FLAGS: usize = 3;

/// An interval and its value, both fixed while the node is linked. The alignment keeps nodes of
/// different arenas off each other's cache lines.
#[repr(C, align(64))]
pub(super) struct Node<V> {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) value: Option<V>,
    pub(super) height: u8,
    next: [AtomicPtr<Node<V>>; MAX_HEIGHT],
}

impl<V> Node<V> {
    /// The empty, permanent node at the start of a section.
    pub(super) fn separator(at: u64) -> Self {
        Self { start: at, end: at, value: None, height: MAX_HEIGHT as u8, next: Default::default() }
    }

    pub(super) fn range(&self) -> PageRange {
        PageRange::raw(self.start, self.end)
    }

    pub(super) fn value(&self) -> &V {
        self.value.as_ref().expect("no link points at a separator")
    }
}

impl<V> Recycled for Node<V> {
    const BATCH: usize = scaled(if cfg!(any(test, miri)) { 8 } else { 512 }, 1);
    const HOLDS_RESOURCES: bool = std::mem::needs_drop::<V>();

    fn clear(&mut self) {
        note_write(&self.start);
        self.value = None;
    }
}

/// A node that stays allocated for `'p`, the life of an epoch pin.
///
/// Whatever its links lead to stays allocated as well, provided that a traversal moves down a
/// level only from a node whose link it has seen without [`DELETED`] during the pin. Links are
/// frozen from the top down, so the lower ones were then still kept up to date.
pub(super) struct NodeRef<'p, V>(NonNull<Node<V>>, PhantomData<&'p Node<V>>);

impl<'p, V> NodeRef<'p, V> {
    /// # Safety
    /// The node, and all that is reachable from it, must stay allocated for `'p`.
    pub(super) unsafe fn new(node: NonNull<Node<V>>) -> Self {
        Self(node, PhantomData)
    }

    /// Allocates a node, whose links the caller must set, and which it must link.
    ///
    /// # Safety
    /// The list must be pinned for `'p`. The node is retired no earlier than now, so that protects it.
    pub(super) unsafe fn allocate(bags: &mut OpenBags<'_, Node<V>>, range: PageRange, value: V, height: u8) -> Self {
        let renew = |node: &mut Node<V>| {
            note_write(&node.start);
            (node.start, node.end, node.value, node.height) = (range.start, range.end, Some(value), height);
        };
        Self(bags.allocate_with(|| Node::separator(0), renew), PhantomData)
    }

    pub(super) fn as_ptr(self) -> NonNull<Node<V>> {
        self.0
    }

    pub(super) fn get(self) -> &'p Node<V> {
        note_read(self.0.cast::<u64>().as_ptr());
        // SAFETY: `new` promises that the node is allocated for 'p, and a node is written through
        // `&mut` only before it is linked and after its grace period.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn link(self, level: usize) -> Link<'p, V> {
        // Acquire, paired with every Release below: who sees a link sees the node behind it, and
        // who sees a lock released sees what was done under it.
        Link(self.next[level].load(Ordering::Acquire), PhantomData)
    }

    /// For links that nobody else may change: locked ones, and those of a level not yet joined.
    pub(super) fn set_link(self, level: usize, link: Link<'p, V>) {
        self.next[level]
            .store(link.0, if Sabotage::RelaxedLink.is_on() { Ordering::Relaxed } else { Ordering::Release });
    }

    pub(super) fn replace_link(self, level: usize, old: Link<'p, V>, new: Link<'p, V>) -> bool {
        self.next[level].compare_exchange(old.0, new.0, Ordering::AcqRel, Ordering::Relaxed).is_ok()
    }

    pub(super) fn mark_deleted(self, level: usize) {
        self.next[level].fetch_or(DELETED, Ordering::AcqRel);
    }
}

impl<V> std::ops::Deref for NodeRef<'_, V> {
    type Target = Node<V>;

    fn deref(&self) -> &Node<V> {
        self.get()
    }
}

impl<V> Clone for NodeRef<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for NodeRef<'_, V> {}

/// The value of a link: a node or the end of the section, and flags about the link's owner.
pub(super) struct Link<'p, V>(*mut Node<V>, PhantomData<&'p Node<V>>);

impl<'p, V> Link<'p, V> {
    pub(super) fn to(node: Option<NodeRef<'p, V>>) -> Self {
        Self(node.map_or(std::ptr::null_mut(), |node| node.0.as_ptr()), PhantomData)
    }

    pub(super) fn node(self) -> Option<NodeRef<'p, V>> {
        NonNull::new(self.with(0).0).map(|node| NodeRef(node, PhantomData))
    }

    pub(super) fn has(self, flags: usize) -> bool {
        self.0.addr() & flags != 0
    }

    /// The same target with exactly these flags.
    pub(super) fn with(self, flags: usize) -> Self {
        Self(self.0.map_addr(|address| address & !FLAGS | flags), PhantomData)
    }
}

impl<V> Clone for Link<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Link<'_, V> {}
