//! Swap, in one section.

// Allocates and retires nodes.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::guard::Window;
use super::node::{INVALIDATED, LOCKED, Link, Node, NodeRef, Pin};
use super::section::View;
use super::{IntervalSkiplist, levels};
use crate::PageRange;
use crate::sabotage::Sabotage;

type Nodes<'a, V> = SmallVec<[NodeRef<'a, V>; 4]>;

/// Replaces what is in `range`, which the window covers, with that part of `intervals`.
pub(super) fn swap<'a, V: Clone + Eq>(
    list: &IntervalSkiplist<V>,
    pin: &Pin<'a, V>,
    Window { view, mut pred, .. }: Window<'a, V>,
    range: PageRange,
    intervals: &[(PageRange, V)],
) {
    let mut next = pred.link(0).node();
    while let Some(node) = next.filter(|node| node.end < range.start) {
        (pred, next) = (node, node.link(0).node());
    }
    let is_near = |node: &NodeRef<'a, V>| node.start <= range.end;
    // The two commonest changes split and merge nothing: a lone interval comes, or one goes.
    match (intervals, next.filter(is_near)) {
        ([(at, value)], None) if range.covers(*at) => return exchange(list, pin, (view, pred), &[], &[(*at, value)]),
        ([], Some(node)) if range.covers(node.range()) && node.link(0).node().filter(is_near).is_none() => {
            return exchange(list, pin, (view, pred), &[node], &[]);
        }
        _ => {}
    }

    let mut near = Nodes::new();
    while let Some(node) = next.filter(is_near) {
        near.push(node);
        next = node.link(0).node();
    }
    let mut old = &near[..];
    let mut merged = SmallVec::<[(PageRange, &V); 4]>::new();
    let mut add = |at: PageRange, value| match merged.last_mut() {
        Some(last) if last.0.end == at.start && last.1 == value => last.0.end = at.end,
        _ => merged.push((at, value)),
    };
    if let Some(node) = old.first().filter(|node| node.start < range.start) {
        add(PageRange::raw(node.start, range.start), node.get().value());
    }
    for (at, value) in intervals {
        if let Some(at) = at.intersect(range) {
            add(at, value);
        }
    }
    if let Some(node) = old.last().filter(|node| node.end > range.end) {
        add(PageRange::raw(range.end, node.end), node.get().value());
    }

    // Nodes that would be copied unchanged stay as they are.
    let same = |node: &Node<V>, new: &(PageRange, &V)| (node.range(), node.value()) == *new;
    let mut new = &merged[..];
    while let ([node, later @ ..], [interval, rest @ ..]) = (old, new)
        && same(node, interval)
    {
        (pred, old, new) = (*node, later, rest);
    }
    while let ([earlier @ .., node], [rest @ .., interval]) = (old, new)
        && same(node, interval)
    {
        (old, new) = (earlier, rest);
    }
    if !old.is_empty() || !new.is_empty() {
        exchange(list, pin, (view, pred), old, new);
    }
}

/// Puts nodes for `new` in the place of the `old` ones, which follow `pred` in a window. It is inlined
/// so that its loops vanish where the lengths are known.
#[inline(always)]
fn exchange<'a, V: Clone + Eq>(
    list: &IntervalSkiplist<V>,
    pin: &Pin<'a, V>,
    (view, pred): (View<'a, V>, NodeRef<'a, V>),
    old: &[NodeRef<'a, V>],
    new: &[(PageRange, &V)],
) {
    let (mut bags, mut nodes) = (pin.bags(), Nodes::new());
    for &(at, value) in new {
        // SAFETY: the node becomes part of the window, which the pin outlives.
        nodes.push(unsafe { NodeRef::allocate(&mut bags, at, value.clone(), list.height_at(at.start)) });
    }
    replace(view, pred, old, &nodes[..new.len()]);
    // SAFETY: `replace` has unlinked them, and only the holder of their locks gets here.
    unsafe { bags.retire(old.iter().map(|node| node.as_ptr())) };
}

/// The read-copy-update step. The new nodes are born locked, so the guard keeps its range.
#[inline(always)]
fn replace<'a, V>(view: View<'a, V>, pred: NodeRef<'a, V>, old: &[NodeRef<'a, V>], new: &[NodeRef<'a, V>]) {
    let (shortcuts, rest) = (&view.section.shortcuts, old.last().unwrap_or(&pred).link(0));
    let table = shortcuts.table();
    if let Some(table) = table {
        old.iter().for_each(|&node| table.remove(node));
    }
    levels::lower(view.separator, old);
    let mut chain = rest;
    for &node in new.iter().rev() {
        node.set_link(0, chain);
        chain = Link::to(Some(node)).with(LOCKED);
    }
    pred.set_link(0, chain); // The linearization point.
    for node in old {
        node.set_link(0, node.link(0).with(if Sabotage::NoInvalidation.is_on() { 0 } else { INVALIDATED }));
    }
    levels::raise(view.separator, new);
    if let Some(table) = table {
        let mut before = pred;
        for &node in new {
            table.enter(Some(std::mem::replace(&mut before, node)), node);
        }
    }
    shortcuts.count(view.separator, old, new);
}
