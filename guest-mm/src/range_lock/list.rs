//! The list of held ranges: insertion, validation and the fast path.
//!
//! Nodes ascend by start, and a writer ends before its successor starts. A node is released by a mark
//! on its own link, and unlinked by whoever passes it next. A mark on the head means that the list
//! has one node, whose owner may take it out again with one exchange: the fast path.
//!
//! Links are read with Acquire and written with Release. So a node is whole when it is seen, and a
//! holder sees all that was done under the ranges which it waited for or found gone.

// Links are raw pointers, because the list is lock-free.
#![allow(unsafe_code)]

use std::ptr::{NonNull, null_mut};

use crate::epoch::{Collector, Pin, Recycled};
use crate::sabotage::Sabotage;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicPtr, fence};
use crate::sync::{Backoff, CachePadded, note_read, note_write, scaled};
use crate::{ArenaId, PageRange};

const MARK: usize = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Read,
    Write,
}

#[repr(align(64))]
struct Node {
    range: PageRange,
    mode: Mode,
    next: Link,
}

type Link = AtomicPtr<Node>;

impl Recycled for Node {
    const BATCH: usize = scaled(128, 1);
}

fn is_marked(link: *mut Node) -> bool {
    link.addr() & MARK != 0
}

fn marked(link: *mut Node, on: bool) -> *mut Node {
    link.map_addr(|address| address & !MARK | usize::from(on))
}

fn replace(link: &Link, old: *mut Node, new: *mut Node) -> bool {
    link.compare_exchange(old, new, AcqRel, Relaxed).is_ok()
}

impl Node {
    fn is_released(&self) -> bool {
        is_marked(self.next.load(Acquire))
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        [self.mode, other.mode].contains(&Mode::Write) && self.range.intersect(other.range).is_some()
    }

    fn wait_for_release(&self) {
        let backoff = Backoff::default();
        while !self.is_released() {
            backoff.wait();
        }
    }
}

/// The list during a pin.
struct Walk<'l> {
    head: &'l Link,
    pin: Pin<'l, Node>,
}

impl Walk<'_> {
    /// `link` is one that was read from the list, or allocated, during the pin.
    fn node(&self, link: *mut Node) -> Option<&Node> {
        // SAFETY: such a node is retired no earlier than the pin began, and the result borrows the pin.
        unsafe { marked(link, false).as_ref() }.inspect(|node| note_read(&node.range))
    }

    /// The nodes after a link, released ones included.
    fn after<'w>(&'w self, link: &Link) -> impl Iterator<Item = &'w Node> + use<'w> {
        let next = |node: &&Node| self.node(node.next.load(Acquire));
        std::iter::successors(self.node(link.load(Acquire)), next)
    }

    /// Links `new` at its place, once no node on the way conflicts with it. Says whether that was by
    /// the fast path, unless `retries` runs out first.
    fn insert(&self, new: *mut Node, retries: &mut usize) -> Option<bool> {
        let (own, mut before) = (self.node(new)?, self.head);
        loop {
            let (link, at_head) = (before.load(Acquire), std::ptr::eq(before, self.head));
            if is_marked(link) && at_head {
                replace(before, link, marked(link, false));
                continue;
            }
            if is_marked(link) {
                (*retries, before) = (retries.checked_sub(1)?, self.head);
                continue;
            }
            if let Some(other) = self.node(link) {
                let after = other.next.load(Acquire);
                if is_marked(after) {
                    if replace(before, link, marked(after, false)) {
                        // SAFETY: it is from `enter`, and the exchange has removed its only live link.
                        unsafe { self.pin.bags().retire(NonNull::new(link).into_iter()) };
                    }
                    continue;
                } else if other.conflicts_with(own) {
                    *retries = retries.checked_sub(1)?;
                    other.wait_for_release();
                    continue;
                } else if other.range.start <= own.range.start {
                    before = &other.next;
                    continue;
                }
            }
            let alone = at_head && link.is_null();
            own.next.store(link, Relaxed);
            if replace(before, link, marked(new, alone)) {
                return Some(alone);
            }
            *retries = retries.checked_sub(1)?;
        }
    }

    /// A reader and a writer that conflict can enter at different links, the reader at the earlier one.
    /// So a reader looks ahead and waits, and a writer looks behind and gives way.
    fn validate(&self, own: &Node) -> bool {
        // Each of the two has linked its node before this, so the later fence sees the other's node.
        fence(SeqCst);
        if own.mode == Mode::Read {
            let ahead = self.after(&own.next).take_while(|other| other.range.start < own.range.end);
            ahead.filter(|other| other.conflicts_with(own)).for_each(Node::wait_for_release);
            return true;
        }
        let mut behind = self.after(self.head).take_while(|&other| !std::ptr::eq(other, own));
        Sabotage::NoValidation.is_on() || behind.all(|other| !other.conflicts_with(own) || other.is_released())
    }
}

pub(super) struct List {
    head: CachePadded<Link>,
    collector: Collector<Node>,
}

impl List {
    pub(super) fn new(arenas: usize) -> Self {
        Self { head: CachePadded::default(), collector: Collector::new(arenas) }
    }

    fn walk(&self, arena: ArenaId) -> Walk<'_> {
        Walk { head: &self.head, pin: self.collector.pin(arena) }
    }

    /// Gives up after `retries` setbacks.
    pub(super) fn enter(&self, arena: ArenaId, range: PageRange, mode: Mode, mut retries: usize) -> Option<Held<'_>> {
        let walk = self.walk(arena);
        loop {
            let node = walk.pin.bags().allocate(Node { range, mode, next: Link::default() });
            let own = walk.node(node.as_ptr())?;
            note_write(&own.range);
            let Some(alone) = walk.insert(node.as_ptr(), &mut retries) else {
                // SAFETY: it was never linked.
                unsafe { walk.pin.bags().retire([node].into_iter()) };
                return None;
            };
            let held = Held { list: self, arena, node, range };
            if alone || walk.validate(own) {
                return Some(held);
            }
            retries = retries.checked_sub(1)?;
        }
    }

    /// See [`RangeLock::check`](super::RangeLock::check).
    pub(super) fn check(&self) -> Result<usize, String> {
        let walk = self.walk(ArenaId(0));
        let nodes: Vec<_> = walk.after(walk.head).collect();
        if let Some(node) = nodes.iter().find(|node| !node.is_released()) {
            return Err(format!("{} is still held", node.range));
        }
        if !nodes.is_sorted_by_key(|node| node.range.start) {
            return Err("the list of ranges is out of order".into());
        }
        self.collector.check(nodes.len())
    }
}

impl Drop for List {
    fn drop(&mut self) {
        let mut link = self.head.load(Relaxed);
        while let Some(node) = NonNull::new(marked(link, false)) {
            // SAFETY: a linked node came from a `Box`, is in no bag, and is visited once.
            link = unsafe { Box::from_raw(node.as_ptr()) }.next.load(Relaxed);
        }
    }
}

/// A node that is in the list, and is released when this is dropped.
pub(super) struct Held<'l> {
    list: &'l List,
    arena: ArenaId,
    node: NonNull<Node>,
    range: PageRange,
}

impl Held<'_> {
    pub(super) fn range(&self) -> PageRange {
        self.range
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let (head, alone) = (&*self.list.head, marked(self.node.as_ptr(), true));
        let empty = || {
            if Sabotage::BlindRelease.is_on() {
                (head.store(null_mut(), Release), true).1
            } else {
                replace(head, alone, null_mut())
            }
        };
        if head.load(Relaxed) == alone && empty() {
            // SAFETY: it is from `enter`, and the exchange has removed its only link.
            unsafe { self.list.collector.bags(self.arena).retire([self.node].into_iter()) };
        } else {
            // SAFETY: nobody unlinks the node before this mark, and nothing is touched after it.
            unsafe { &(*self.node.as_ptr()).next }.fetch_or(MARK, Release);
        }
    }
}
