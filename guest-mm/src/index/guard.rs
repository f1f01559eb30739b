//! Lock, Swap and Unlock.

// Allocates and retires nodes.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::epoch::Pin;
use super::node::{INVALIDATED, LOCKED, Link, Node, NodeRef};
use super::{IntervalSkiplist, Section, levels};
use crate::addr::overlapping;
use crate::sync::Backoff;
use crate::{ArenaId, PageRange};

type Nodes<'a, V> = SmallVec<[NodeRef<'a, V>; 6]>;

/// The locked nodes of one section.
struct Window<'a, V> {
    section: &'a Section<V>,
    separator: NodeRef<'a, V>,
    /// A predecessor, then every node that overlaps or touches the range. Nodes that only touch
    /// it are included so that a swap can merge with them.
    nodes: Nodes<'a, V>,
}

impl<'a, V> Window<'a, V> {
    fn lock(section: &'a Section<V>, separator: NodeRef<'a, V>, range: PageRange) -> Self {
        let before = |node: &Node<V>| node.end < range.start;
        let backoff = Backoff::default();
        let mut pred = levels::seek(separator, before).0;
        let mut link = loop {
            let link = pred.link(0);
            if link.has(INVALIDATED) {
                pred = levels::seek(separator, before).0;
            } else if let Some(closer) = link.node().filter(|node| before(node)) {
                pred = closer;
            } else if link.has(LOCKED) {
                backoff.wait();
            } else if pred.replace_link(0, link, link.with(LOCKED)) {
                break link;
            }
        };
        let mut nodes = Nodes::new();
        nodes.push(pred);
        // Swapping a node out needs the lock of the one before it, so none of these is invalid.
        while let Some(node) = link.node().filter(|node| node.start <= range.end) {
            link = node.link(0);
            while link.has(LOCKED) || !node.replace_link(0, link, link.with(LOCKED)) {
                backoff.wait();
                link = node.link(0);
            }
            nodes.push(node);
        }
        Self { section, separator, nodes }
    }
}

/// An exclusive lock on a range of an [`IntervalSkiplist`]. Dropping it is the Unlock operation.
///
/// Queries go on beside it. It also holds the neighbouring intervals of the same section, so a
/// thread must not take a second guard while it has one.
pub struct Guard<'a, V> {
    list: &'a IntervalSkiplist<V>,
    arena: ArenaId,
    range: PageRange,
    windows: SmallVec<[Window<'a, V>; 1]>,
    /// Protects every `NodeRef` in `windows`; none of them leaves the guard.
    pin: Pin<'a, V>,
}

impl<'a, V: Clone + Eq> Guard<'a, V> {
    pub(super) fn lock(list: &'a IntervalSkiplist<V>, arena: ArenaId, range: PageRange) -> Self {
        let pin = list.collector.pin(arena);
        let windows = list.sections[overlapping(&list.bounds, range)]
            .iter()
            // SAFETY: the guard keeps the pin for as long as it keeps the window.
            .map(|section| Window::lock(section, unsafe { section.separator_unbound() }, range))
            .collect();
        Self { list, arena, range, windows, pin }
    }

    /// The locked range.
    pub fn range(&self) -> PageRange {
        self.range
    }

    /// The intervals in ascending order, cut to the locked range and to `within`.
    pub fn intervals(&self, within: PageRange) -> impl Iterator<Item = (PageRange, &V)> {
        let within = within.intersect(self.range);
        self.windows
            .iter()
            .flat_map(|window| &window.nodes[1..])
            .filter_map(move |node| Some((node.range().intersect(within?)?, node.value())))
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
        assert!(self.range.covers(range), "{range} is outside the locked {}", self.range);
        assert!(
            intervals.iter().all(|(interval, _)| range.covers(*interval))
                && intervals.is_sorted_by(|a, b| a.0.end <= b.0.start),
            "intervals must be ascending, disjoint and inside {range}"
        );
        for index in 0..self.windows.len() {
            if let Some(range) = range.intersect(self.windows[index].section.range) {
                self.swap_in_section(index, range, intervals);
            }
        }
    }

    fn swap_in_section(&mut self, index: usize, range: PageRange, intervals: &[(PageRange, V)]) {
        let window = &self.windows[index];
        let nodes = &window.nodes[1..];
        let mut first = nodes.partition_point(|node| node.end < range.start);
        let mut last = nodes.partition_point(|node| node.start <= range.end);
        let old = &nodes[first..last];

        let left =
            old.first().and_then(|node| Some((PageRange::between(node.start, range.start)?, node.get().value())));
        let right = old.last().and_then(|node| Some((PageRange::between(range.end, node.end)?, node.get().value())));
        let inside = intervals.iter().filter_map(|(at, value)| Some((at.intersect(range)?, value)));
        let mut merged = SmallVec::<[(PageRange, &V); 4]>::new();
        let mut covered = 0;
        for (at, value) in left.into_iter().chain(inside.inspect(|i| covered += i.0.pages())).chain(right) {
            match merged.last_mut() {
                Some(last) if last.0.end == at.start && last.1 == value => last.0.end = at.end,
                _ => merged.push((at, value)),
            }
        }
        if covered < range.pages() {
            self.list.hints[self.arena.0].freed(window.section.range, range.start);
        }

        // Nodes that would be copied unchanged stay as they are.
        let same = |node: &Node<V>, new: &(PageRange, &V)| (node.range(), node.value()) == *new;
        let mut new = &merged[..];
        while first < last && new.first().is_some_and(|new| same(&nodes[first], new)) {
            (first, new) = (first + 1, &new[1..]);
        }
        while first < last && new.last().is_some_and(|new| same(&nodes[last - 1], new)) {
            (last, new) = (last - 1, &new[..new.len() - 1]);
        }
        let new: Nodes<'a, V> = new
            .iter()
            .map(|&(at, value)| Node::new(at, value.clone(), self.list.height_at(at.start)))
            // SAFETY: the nodes go into the window, which the pin outlives.
            .map(|node| unsafe { self.pin.allocate(node) })
            .collect();
        drop(merged);
        self.replace(index, first + 1..last + 1, &new);
    }

    /// The read-copy-update step. The new nodes are born locked, so the guard keeps its range.
    fn replace(&mut self, index: usize, at: std::ops::Range<usize>, new: &[NodeRef<'a, V>]) {
        let window = &mut self.windows[index];
        let (pred, old) = (window.nodes[at.start - 1], &window.nodes[at.clone()]);
        if old.is_empty() && new.is_empty() {
            return;
        }
        levels::lower(window.separator, old);
        let mut chain = window.nodes[at.end - 1].link(0);
        for &node in new.iter().rev() {
            node.set_link(0, chain);
            chain = Link::to(Some(node)).with(LOCKED);
        }
        pred.set_link(0, chain); // The linearization point.
        for node in old {
            node.set_link(0, node.link(0).with(INVALIDATED));
        }
        levels::raise(window.separator, new);
        if !old.is_empty() {
            // SAFETY: `lower` and the commit unlinked them, only the holder of their locks gets
            // here, and they leave the window below.
            unsafe { self.pin.retire(old) };
        }
        window.nodes.drain(at.clone());
        window.nodes.insert_from_slice(at.start, new);
    }
}

impl<V> Drop for Guard<'_, V> {
    fn drop(&mut self) {
        for node in self.windows.iter().flat_map(|window| window.nodes.iter().rev()) {
            node.set_link(0, node.link(0).with(0));
        }
    }
}
