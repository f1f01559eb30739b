//! The structural check.

use std::collections::HashSet;

use super::node::{INVALIDATED, LOCKED, MAX_HEIGHT, Node};
use super::{IntervalSkiplist, level};
use crate::index::Census;
use crate::{ArenaId, ByteSize};

impl<V: Clone + Eq> IntervalSkiplist<V> {
    /// Checks order, merging, levels, shortcuts, flags and that no node leaked. Call it while nobody writes.
    ///
    /// # Errors
    /// A description of the first flaw.
    pub fn check(&self) -> Result<Census, String> {
        let pin = self.collector.pin(ArenaId(0));
        let mut linked = 0;
        for section in &self.sections {
            let separator = section.view(&pin).separator;
            let nodes: Vec<_> = level(separator, 0).collect();
            linked += nodes.len();
            if let Some(node) = nodes.iter().find(|node| !section.range.covers(node.range())) {
                return Err(format!("{} leaves its section", node.range()));
            }
            for (a, b) in nodes.iter().zip(nodes.iter().skip(1)) {
                if a.end > b.start || (a.end == b.start && a.value == b.value) {
                    return Err(format!("{} and {} overlap or should be one", a.range(), b.range()));
                }
            }
            let addresses: HashSet<_> = nodes.iter().map(|node| node.as_ptr()).collect();
            if section.shortcuts.entries().any(|entry| !addresses.contains(&entry)) {
                return Err(format!("a shortcut of {} leads to no linked node", section.range));
            }
            for at in 0..MAX_HEIGHT {
                let tall = nodes.iter().filter(|node| usize::from(node.height) > at);
                if !tall.clone().map(|n| n.as_ptr()).eq(level(separator, at).map(|n| n.as_ptr())) {
                    return Err(format!("level {at} of {} has the wrong nodes", section.range));
                }
                if tall.chain([&separator]).any(|node| node.link(at).has(LOCKED | INVALIDATED)) {
                    return Err(format!("a flag is left on level {at} of {}", section.range));
                }
            }
        }
        let census = Census::new(linked, self.collector.check(linked)?, size_of::<Node<V>>());
        let tables: usize = self.sections.iter().map(|section| section.shortcuts.bytes()).sum();
        Ok(Census { size: census.size.saturating_add(ByteSize::new(tables as u64)), ..census })
    }
}
