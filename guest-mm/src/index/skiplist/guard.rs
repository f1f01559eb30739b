//! Lock and Unlock.

// Keeps nodes for as long as it keeps their pin.
#![allow(unsafe_code)]

use super::node::{INVALIDATED, LOCKED, NodeRef, Pin};
use super::section::{Section, View};
use super::{IntervalSkiplist, swap};
use crate::addr::overlapping;
use crate::index::assert_locked;
use crate::sync::Backoff;
use crate::{ArenaId, PageRange};

/// The locked nodes of one section: a predecessor, then every node that overlaps or touches the
/// range. Nodes that only touch it are included so that a swap can merge with them. Nobody else
/// changes their links, so the list itself says which they are.
pub(super) struct Window<'a, V> {
    pub(super) view: View<'a, V>,
    pub(super) pred: NodeRef<'a, V>,
    /// The end of the range.
    end: u64,
}

impl<'a, V> Window<'a, V> {
    /// Starts at `pred`, which is the separator or ends before the range, and returns the real one.
    fn lock(view: View<'a, V>, mut pred: NodeRef<'a, V>, range: PageRange) -> NodeRef<'a, V> {
        let backoff = Backoff::default();
        let mut link = loop {
            let link = pred.link(0);
            if link.has(INVALIDATED) {
                pred = view.last_ending_before(range.start);
            } else if let Some(closer) = link.node().filter(|node| node.end < range.start) {
                pred = closer;
            } else if link.has(LOCKED) {
                backoff.wait();
            } else if pred.replace_link(0, link, link.with(LOCKED)) {
                break link;
            }
        };
        // Swapping a node out needs the lock of the one before it, so none of these is invalid.
        while let Some(node) = link.node().filter(|node| node.start <= range.end) {
            link = node.link(0);
            while link.has(LOCKED) || !node.replace_link(0, link, link.with(LOCKED)) {
                backoff.wait();
                link = node.link(0);
            }
        }
        if let Some(table) = view.section.shortcuts.table().filter(|_| pred.value.is_some()) {
            table.enter(None, pred);
        }
        pred
    }

    fn after(&self, node: NodeRef<'a, V>) -> Option<NodeRef<'a, V>> {
        node.link(0).node().filter(|next| next.start <= self.end)
    }

    fn nodes(self) -> impl Iterator<Item = NodeRef<'a, V>> {
        std::iter::successors(self.after(self.pred), move |&node| self.after(node))
    }

    fn unlock(self) {
        let mut next = Some(self.pred);
        while let Some(node) = next {
            next = self.after(node);
            node.set_link(0, node.link(0).with(0));
        }
    }
}

/// Pages that looked free.
pub(super) struct Gap<'p, V> {
    pub(super) range: PageRange,
    /// The position of its section.
    pub(super) section: usize,
    /// That section's separator, or a node of it that ends before the range.
    pub(super) pred: NodeRef<'p, V>,
}

/// An exclusive lock on a range of an [`IntervalSkiplist`]. Dropping it is the Unlock operation.
///
/// Queries go on beside it. It also holds the neighbouring intervals of the same section, so a
/// thread must not take a second guard while it has one.
pub struct Guard<'a, V> {
    list: &'a IntervalSkiplist<V>,
    range: PageRange,
    sections: &'a [Section<V>],
    /// The predecessor in the first section. In each later one it is the separator.
    pred: Option<NodeRef<'a, V>>,
    /// Protects every `NodeRef`; none of them leaves the guard.
    pin: Pin<'a, V>,
}

impl<'a, V> Guard<'a, V> {
    fn window(&self, position: usize) -> Window<'a, V> {
        // SAFETY: no window outlives the guard, which has the pin.
        let view = unsafe { self.sections[position].view_unbound() };
        Window { view, pred: self.pred.filter(|_| position == 0).unwrap_or(view.separator), end: self.range.end }
    }
}

impl<'a, V: Clone + Eq> Guard<'a, V> {
    /// Inlined, so that the guard is written where its caller keeps it, and not copied there.
    #[inline(always)]
    pub(super) fn lock(list: &'a IntervalSkiplist<V>, arena: ArenaId, range: PageRange) -> Self {
        let pin = list.collector.pin(arena);
        let sections = &list.sections[overlapping(&list.bounds, range)];
        let mut pred = None;
        for section in sections {
            // SAFETY: the guard keeps the pin for as long as it keeps the node.
            let view = unsafe { section.view_unbound() };
            pred.get_or_insert(Window::lock(view, view.last_ending_before(range.start), range));
        }
        Self { list, range, sections, pred, pin }
    }

    /// Locks what `find` finds, with no second search.
    #[inline(always)]
    pub(super) fn lock_found(
        list: &'a IntervalSkiplist<V>,
        arena: ArenaId,
        find: impl for<'p> FnOnce(&'p IntervalSkiplist<V>, &'p Pin<'a, V>) -> Option<Gap<'p, V>>,
    ) -> Option<Self> {
        let pin = list.collector.pin(arena);
        let Gap { range, section, pred } = find(list, &pin)?;
        let sections = &list.sections[section..=section];
        // SAFETY: both were reached under the pin, which the guard keeps for as long as the node.
        let (view, pred) = unsafe { (sections[0].view_unbound(), NodeRef::new(pred.as_ptr())) };
        Some(Self { list, range, sections, pred: Some(Window::lock(view, pred, range)), pin })
    }

    /// The locked range.
    pub fn range(&self) -> PageRange {
        self.range
    }

    /// Whether nothing is mapped in the locked range.
    pub(super) fn is_vacant(&self) -> bool {
        let vacant = |window: Window<'a, V>| window.nodes().all(|node| node.range().intersect(self.range).is_none());
        (0..self.sections.len()).all(|position| vacant(self.window(position)))
    }

    /// The intervals in ascending order, cut to the locked range and to `within`.
    pub fn intervals(&self, within: PageRange) -> impl Iterator<Item = (PageRange, &V)> {
        let within = within.intersect(self.range);
        (0..self.sections.len())
            .flat_map(|position| self.window(position).nodes())
            .filter_map(move |node| Some((node.range().intersect(within?)?, node.get().value())))
    }

    /// Gives all of `range` this value, or none.
    ///
    /// # Panics
    /// As [`Self::swap`].
    pub fn map(&mut self, range: PageRange, value: Option<V>) {
        self.swap(range, value.map(|value| (range, value)).as_slice());
    }

    /// Replaces whatever is in `range` with `intervals`, merging equal neighbours. A Query sees
    /// each section either wholly before or wholly after. Pages outside all sections stay unmapped.
    ///
    /// # Panics
    /// If `range` is not locked, or `intervals` are not ascending, disjoint and inside it.
    pub fn swap(&mut self, range: PageRange, intervals: &[(PageRange, V)]) {
        assert_locked(self.range, range);
        assert!(
            intervals.iter().all(|(interval, _)| range.covers(*interval))
                && intervals.is_sorted_by(|a, b| a.0.end <= b.0.start),
            "intervals must be ascending, disjoint and inside {range}"
        );
        for (position, section) in self.sections.iter().enumerate() {
            let Some(range) = range.intersect(section.range) else { continue };
            swap::swap(self.list, &self.pin, self.window(position), range, intervals);
            if intervals.iter().all(|(interval, _)| interval.intersect(range).is_none()) {
                section.hints.note_freed(range);
            }
        }
    }
}

impl<V> Drop for Guard<'_, V> {
    fn drop(&mut self) {
        (0..self.sections.len()).for_each(|position| self.window(position).unlock());
    }
}
