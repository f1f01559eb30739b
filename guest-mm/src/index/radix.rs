//! The radix tree of Clements, Kaashoek and Zeldovich, "RadixVM: Scalable address spaces for
//! multithreaded applications" (EuroSys 2013).
//!
//! Each slot has a lock bit, and a guard takes those of its range from left to right, at whatever
//! level they are. A node's count in [`Refcache`] is its slots that are not empty, locked ones
//! included, and its parent has only a weak reference. So a node that stays empty is freed.
//!
//! Lock order: slots in ascending order. Nobody waits for a slot while it has its arena's cache open.

use std::ops::ControlFlow::{Break, Continue};

use super::folded::{self, Branch, FANOUT, Place, Slot, Slots, Word};
use super::{Census, Index, Transaction, Value, assert_locked};
use crate::refcache::{Local, Refcache, Weak};
use crate::sabotage::Sabotage;
use crate::sync::Backoff;
use crate::{ArenaId, Gfn, PageRange};

struct Node {
    /// `None` for the root, which is never freed.
    parent: Option<Weak>,
    slots: Slots,
}

type Nodes = Refcache<Box<Node>>;

#[derive(Clone, Copy)]
struct Visitor<'n, 'r> {
    local: &'n Local<'r, Box<Node>>,
    weak: Option<Weak>,
    slots: &'n Slots,
}

impl Visitor<'_, '_> {
    fn count_slots(self, change: i64) {
        self.weak.into_iter().for_each(|weak| self.local.link(weak, change));
    }

    /// The new slots take the lock over from the old one.
    fn expand(self, slot: Slot<'_>, word: Word) {
        let word = word.locked(!Sabotage::UnlockedExpansion.is_on());
        let child = self.local.insert(Box::new(Node { parent: self.weak, slots: Slots::new(slot.below(), word) }));
        self.local.link(child, FANOUT as i64);
        slot.store(Word::to_child(child.to_bits()));
    }
}

impl<'n> Branch<'n> for Visitor<'n, '_> {
    fn slots(self) -> &'n Slots {
        self.slots
    }

    fn follow(self, link: u64) -> Option<Self> {
        let weak = Weak::from_bits(link)?;
        Some(Self { weak: Some(weak), slots: &self.local.get(weak)?.slots, ..self })
    }
}

pub(super) struct Radix {
    root: Box<Slots>,
    nodes: Nodes,
}

impl Radix {
    pub(super) fn new(sections: &[PageRange], arenas: usize) -> Self {
        Self { root: Box::new(Slots::new(Place::root(sections), Word::EMPTY)), nodes: Nodes::new(arenas) }
    }

    fn root<'n, 'r>(&'n self, local: &'n Local<'r, Box<Node>>) -> Visitor<'n, 'r> {
        Visitor { local, weak: None, slots: &self.root }
    }

    /// Empties a freed node's slot, unless a guard has found it dead and taken the slot already.
    fn unlink(&self, arena: ArenaId, weak: Weak, node: &Node) {
        let local = self.nodes.local(arena);
        let root = self.root(&local);
        if let Some(parent) = node.parent.map_or(Some(root), |parent| root.follow(parent.to_bits()))
            && let Some(slot) = parent.slots.overlapping(node.slots.place.range()).next()
            && slot.replace(Word::to_child(weak.to_bits()), Word::EMPTY)
        {
            parent.count_slots(-1);
        }
    }
}

impl Index for Radix {
    type Guard<'a> = Guard<'a>;

    fn find(&self, arena: ArenaId, page: Gfn, reach: PageRange) -> Option<(PageRange, Value)> {
        folded::patiently(|| folded::find(self.root(&self.nodes.local(arena)), page, reach))
    }

    fn lock(&self, arena: ArenaId, range: PageRange) -> Guard<'_> {
        let (mut held, backoff) = (None::<PageRange>, Backoff::default());
        while let Some(rest) = PageRange::between(held.map_or(range.start, |held| held.end), range.end) {
            let local = self.nodes.local(arena);
            let taken = folded::leaves::<true, _, _>(self.root(&local), rest, &mut |node, slot, word| {
                if word.is_locked() || !slot.replace(word, Word::leaf(word.value()).locked(true)) {
                    return Break(());
                }
                if word == Word::EMPTY {
                    node.count_slots(1);
                }
                held.get_or_insert(slot.range).end = slot.range.end;
                Continue(())
            });
            if taken.is_continue() {
                break;
            }
            drop(local);
            backoff.wait();
        }
        Guard { tree: self, arena, range, held }
    }

    fn check(&self) -> Result<Census, String> {
        let arena = ArenaId(0);
        self.nodes.settle(|weak, node| self.unlink(arena, weak, &node));
        let local = self.nodes.local(arena);
        let nodes = folded::check(self.root(&local), &|node| {
            let used = node.slots.all().filter(|slot| slot.load() != Word::EMPTY).count() as i64;
            match node.weak.map(|weak| self.nodes.links(weak)) {
                Some(counted) if counted != used => {
                    Err(format!("the node of {} uses {used} slots, and counts {counted}", node.slots.place.range()))
                }
                _ => Ok(()),
            }
        })?;
        match self.nodes.len() + 1 {
            alive if alive == nodes => Ok(Census::new(nodes, 0, size_of::<Node>())),
            alive => Err(format!("{nodes} nodes are linked, but {alive} are alive")),
        }
    }
}

pub(super) struct Guard<'a> {
    tree: &'a Radix,
    arena: ArenaId,
    range: PageRange,
    /// The locked slots: the range, and the rest of a folded slot at either end. `None` beyond the tree.
    held: Option<PageRange>,
}

impl Transaction for Guard<'_> {
    fn range(&self) -> PageRange {
        self.range
    }

    fn visit(&self, within: PageRange, visit: impl FnMut(PageRange, Value)) {
        if let Some(within) = within.intersect(self.range) {
            folded::visit(self.tree.root(&self.tree.nodes.local(self.arena)), within, visit);
        }
    }

    fn map(&mut self, range: PageRange, value: Option<Value>) {
        assert_locked(self.range, range);
        folded::map(self.tree.root(&self.tree.nodes.local(self.arena)), range, value, Visitor::expand);
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let (Self { tree, arena, .. }, Some(held)) = (&*self, self.held) else { return };
        let local = tree.nodes.local(*arena);
        folded::for_each_leaf(tree.root(&local), held, |node, slot, word| {
            slot.store(word.locked(false));
            if word.value().is_none() {
                node.count_slots(-1);
            }
        });
        if local.close() {
            tree.nodes.try_advance(|weak, node| tree.unlink(*arena, weak, &node));
        }
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn its_own_work_ends_the_epochs_that_free_empty_nodes() {
        let (tree, mut most) = (Radix::new(&[PageRange::raw(0, 1 << 27)], 1), 0);
        for page in (0..5000).map(|block| Gfn(block * 512).range()) {
            [Some(Value::new(0)), None].into_iter().for_each(|value| tree.lock(ArenaId(0), page).map(page, value));
            most = most.max(tree.nodes.len());
        }
        assert!((2..200).contains(&most), "{most} nodes at once");
        assert_eq!(tree.check().unwrap().linked, 1);
    }
}
