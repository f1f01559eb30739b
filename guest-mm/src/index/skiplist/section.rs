//! One section's list, and the two searches in it.

// Hands out references to the separator, and through the shortcuts.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::levels;
use super::node::{Node, NodeRef, Pin};
use super::shortcuts::Shortcuts;
use crate::PageRange;
use crate::index::alloc::Hints;
use crate::sync::CachePadded;

/// The nodes that a search passes on level 0 before it gives its shortcut up.
const WALK: usize = 6;

/// What every search reads is apart from the separator, which swaps write.
#[repr(C, align(128))]
pub(super) struct Section<V> {
    separator: Node<V>,
    pub(super) range: PageRange,
    pub(super) shortcuts: Shortcuts<V>,
    pub(super) hints: CachePadded<Hints>,
}

impl<V> Section<V> {
    pub(super) fn new(range: PageRange, shortcuts: bool) -> Self {
        Self {
            separator: Node::separator(range.start),
            range,
            shortcuts: Shortcuts::new(shortcuts),
            hints: CachePadded::default(),
        }
    }

    pub(super) fn view<'p>(&'p self, _pin: &'p Pin<'_, V>) -> View<'p, V> {
        // SAFETY: the result borrows the pin.
        unsafe { self.view_unbound() }
    }

    /// # Safety
    /// The result, and all reached through it, may be used only while the list is pinned.
    pub(super) unsafe fn view_unbound(&self) -> View<'_, V> {
        // SAFETY: the separator lives as long as `self`, and the caller's pin covers the rest.
        View { section: self, separator: unsafe { NodeRef::new(NonNull::from(&self.separator)) } }
    }
}

/// A section under a pin.
pub(super) struct View<'p, V> {
    pub(super) section: &'p Section<V>,
    pub(super) separator: NodeRef<'p, V>,
}

impl<'p, V> View<'p, V> {
    fn near(self, key: u64, usable: impl Fn(&Node<V>) -> bool) -> Option<NodeRef<'p, V>> {
        // SAFETY: the table is the current one, and a view exists only during a pin.
        unsafe { self.section.shortcuts.table()?.near(key, usable) }
    }

    /// The node that holds `page`, or else the next one.
    pub(super) fn first_from(self, page: u64) -> Option<NodeRef<'p, V>> {
        if let Some(mut node) = self.near(page, |node| node.start <= page) {
            for _ in 0..WALK {
                if node.end > page {
                    return Some(node);
                }
                node = node.link(0).node()?;
            }
        }
        levels::seek(self.separator, |node| node.end <= page).1
    }

    /// The last node that neither holds nor touches `page` and lies before it, or the separator.
    pub(super) fn last_ending_before(self, page: u64) -> NodeRef<'p, V> {
        let before = |node: &Node<V>| node.end < page;
        if let Some(mut node) = self.near(page, before) {
            for _ in 0..WALK {
                match node.link(0).node().filter(|next| before(next)) {
                    Some(next) => node = next,
                    None => return node,
                }
            }
        }
        levels::seek(self.separator, before).0
    }
}

impl<V> Clone for View<'_, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for View<'_, V> {}
