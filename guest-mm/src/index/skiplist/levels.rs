//! Searching one section, and changing the heights of a run of nodes collectively.
//!
//! Levels above 0 are Harris lists: a node leaves by having its link marked, after which anyone
//! may unlink it. Only the holder of a node's lock changes its height, it lowers old nodes before
//! the swap and raises new ones after it, and so every node on a higher level is also on level 0.

use super::node::{DELETED, Link, MAX_HEIGHT, Node, NodeRef};

/// The last node for which `before` holds, or the separator, and the node after it. Never waits
/// and never writes. The two were neighbours at some moment during the call.
pub(super) fn seek<'p, V>(
    separator: NodeRef<'p, V>,
    before: impl Fn(&Node<V>) -> bool,
) -> (NodeRef<'p, V>, Option<NodeRef<'p, V>>) {
    let mut pred = separator;
    let mut next = None;
    for level in (0..MAX_HEIGHT).rev() {
        next = pred.link(level).node();
        while let Some(node) = next.filter(|node| before(node)) {
            let link = node.link(level);
            if level == 0 || !link.has(DELETED) {
                pred = node;
            }
            next = link.node();
        }
    }
    (pred, next)
}

/// For each level above 0, the last node that starts before some key, and its link.
type Bookmarks<'p, V> = [(NodeRef<'p, V>, Link<'p, V>); MAX_HEIGHT];

/// Bookmarks `key`, and unlinks the marked nodes before it with one exchange per run.
fn bookmark<V>(separator: NodeRef<'_, V>, key: u64) -> Bookmarks<'_, V> {
    'restart: loop {
        let mut marks = [(separator, Link::to(None)); MAX_HEIGHT];
        let mut pred = separator;
        for level in (1..MAX_HEIGHT).rev() {
            let mut link = pred.link(level);
            if link.has(DELETED) {
                continue 'restart;
            }
            loop {
                let (mut live, mut skipped, mut step) = (link.with(0), false, None);
                while let Some(node) = live.node().filter(|node| node.start < key) {
                    let after = node.link(level);
                    if !after.has(DELETED) {
                        step = Some((node, after));
                        break;
                    }
                    (live, skipped) = (after.with(0), true);
                }
                if skipped && !pred.replace_link(level, link, live) {
                    continue 'restart;
                }
                let Some(step) = step else {
                    marks[level] = (pred, live);
                    break;
                };
                (pred, link) = step;
            }
        }
        return marks;
    }
}

/// Takes consecutive, locked nodes off every level but 0.
pub(super) fn lower<'p, V>(separator: NodeRef<'p, V>, nodes: &[NodeRef<'p, V>]) {
    let mut last_tall = None;
    for node in nodes.iter().filter(|node| node.height > 1) {
        (1..node.height.into()).rev().for_each(|level| node.mark_deleted(level));
        last_tall = Some(node.end);
    }
    if let Some(end) = last_tall {
        bookmark(separator, end);
    }
}

/// Brings consecutive, locked nodes from level 0 to their heights, with one exchange per level.
pub(super) fn raise<'p, V>(separator: NodeRef<'p, V>, nodes: &[NodeRef<'p, V>]) {
    let height = nodes.iter().map(|node| usize::from(node.height)).max().unwrap_or(0);
    if height < 2 {
        return;
    }
    let mut marks = bookmark(separator, nodes[0].start);
    for level in 1..height {
        loop {
            let (pred, successor) = marks[level];
            let mut chain = successor;
            for &node in nodes.iter().rev().filter(|node| usize::from(node.height) > level) {
                node.set_link(level, chain);
                chain = Link::to(Some(node));
            }
            if pred.replace_link(level, successor, chain) {
                break;
            }
            marks = bookmark(separator, nodes[0].start);
        }
    }
}
