//! The design of Zhang et al., "CortenMM: Efficient Memory Management with Strong Correctness
//! Guarantees" (SOSP 2025): all state is in a page table, and a lock is on a whole node.
//!
//! A guard starts at the *covering node*, the lowest one that has all of its range. The advanced
//! protocol finds it without a lock, and then locks it and each node below it that overlaps the range;
//! if it was removed meanwhile it is marked stale, and the search starts again. The reader-writer
//! protocol read-locks the way down, so that one write lock covers everything below.
//!
//! Lock order: a parent before its children, and those in ascending order.

mod latch;
mod node;

use super::folded::{self, Branch, Place, Word};
use super::{Census, Index, Transaction, Value, assert_locked};
use crate::{ArenaId, Gfn, PageRange};
use node::{Node, Nodes, Pinned, Visitor};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Advanced,
    ReaderWriter,
}

pub(super) struct PageTable {
    nodes: Nodes,
    protocol: Protocol,
}

/// The child that has all of `range`, and more. A range that is a whole child is locked at its parent,
/// so that the child can be removed.
fn covering_child(node: Visitor<'_>, range: PageRange) -> Option<Visitor<'_>> {
    let slot = node.slots().overlapping(range).next()?;
    node.child(Some(slot).filter(|slot| slot.range.covers(range) && slot.range != range)?.load())
}

fn children(node: Visitor<'_>, range: PageRange) -> impl Iterator<Item = Visitor<'_>> {
    let slots = node.slots().overlapping(range).take_while(|slot| slot.range.pages() > 1);
    slots.filter_map(move |slot| node.child(slot.load()))
}

fn lock_below(node: Visitor<'_>, range: PageRange) {
    for child in children(node, range) {
        assert!(child.latch().write(), "a node is removed only under its parent's lock");
        lock_below(child, range);
    }
}

fn unlock_from(node: Visitor<'_>, range: PageRange) {
    children(node, range).for_each(|child| unlock_from(child, range));
    node.latch().unlock_write();
}

fn lock_advanced(root: Visitor<'_>, range: PageRange) -> Visitor<'_> {
    loop {
        let top = std::iter::successors(Some(root), |&node| covering_child(node, range)).last().unwrap_or(root);
        if top.latch().write() {
            lock_below(top, range);
            return top;
        }
    }
}

fn lock_reader_writer(mut node: Visitor<'_>, range: PageRange) -> Visitor<'_> {
    // The first look spares the covering node a read lock, and only the second one counts.
    while covering_child(node, range).is_some() {
        node.latch().read();
        match covering_child(node, range) {
            Some(child) => node = child,
            None => node.latch().unlock_read(),
        }
    }
    assert!(node.latch().write(), "a node is removed only under a write lock above it");
    node
}

fn unlock_reader_writer(node: Visitor<'_>, top: Visitor<'_>, range: PageRange) {
    if node.slots().place == top.slots().place {
        return top.latch().unlock_write();
    }
    unlock_reader_writer(covering_child(node, range).expect("the read locks keep the path"), top, range);
    node.latch().unlock_read();
}

impl PageTable {
    pub(super) fn advanced(sections: &[PageRange], arenas: usize) -> Self {
        Self { nodes: Nodes::new(Place::root(sections), arenas), protocol: Protocol::Advanced }
    }

    pub(super) fn reader_writer(sections: &[PageRange], arenas: usize) -> Self {
        Self { protocol: Protocol::ReaderWriter, ..Self::advanced(sections, arenas) }
    }
}

impl Index for PageTable {
    type Guard<'a> = Guard<'a>;

    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        folded::patiently(|| folded::find(self.nodes.pin(arena).root(), page, reach))
    }

    fn lock(&self, arena: ArenaId, range: PageRange) -> Guard<'_> {
        let mut pinned = self.nodes.pin(arena);
        pinned.descend(|root| match self.protocol {
            Protocol::Advanced => lock_advanced(root, range),
            Protocol::ReaderWriter => lock_reader_writer(root, range),
        });
        Guard { pinned, range, protocol: self.protocol }
    }

    fn check(&self) -> Result<Census, String> {
        let is_free = |node: Visitor<'_>| match node.latch().is_free() {
            true => Ok(()),
            false => Err(format!("the node of {} is locked or stale", node.slots().place.range())),
        };
        let linked = folded::check(self.nodes.pin(ArenaId(0)).root(), &is_free)?;
        Ok(Census::new(linked, self.nodes.check(linked)?, size_of::<Node>()))
    }
}

/// The paper's cursor.
pub(super) struct Guard<'a> {
    /// At the covering node.
    pinned: Pinned<'a>,
    range: PageRange,
    protocol: Protocol,
}

impl Guard<'_> {
    /// After `range` has got `value`, folds the children that it covers or has left empty.
    fn prune(&self, node: Visitor<'_>, range: PageRange, value: Option<Value>) {
        for slot in node.slots().overlapping(range).take_while(|slot| slot.range.pages() > 1) {
            let Some(child) = node.child(slot.load()) else { continue };
            self.prune(child, range, value);
            let is_empty = || child.slots().all().all(|slot| slot.load() == Word::EMPTY);
            if range.covers(slot.range) || (value.is_none() && is_empty()) {
                self.pinned.remove(node, slot, value);
            }
        }
    }
}

impl Transaction for Guard<'_> {
    fn range(&self) -> PageRange {
        self.range
    }

    fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value)) {
        if let Some(within) = within.intersect(self.range) {
            folded::visit(self.pinned.top(), within, visit);
        }
    }

    fn map(&mut self, range: PageRange, value: Option<Value>) {
        assert_locked(self.range, range);
        let born_locked = self.protocol == Protocol::Advanced;
        folded::map(self.pinned.top(), range, value, |_, slot, word| self.pinned.expand(slot, word, born_locked));
        self.prune(self.pinned.top(), range, value);
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        match self.protocol {
            Protocol::Advanced => unlock_from(self.pinned.top(), self.range),
            Protocol::ReaderWriter => unlock_reader_writer(self.pinned.root(), self.pinned.top(), self.range),
        }
    }
}
