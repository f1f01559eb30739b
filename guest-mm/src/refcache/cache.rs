//! One arena's delta cache and review queue.

use super::object::{Counts, Weak};
use super::slab::Slab;
use crate::sync::{note_write, scaled};

const WAYS: usize = scaled(32, 2);
/// The changes in one arena after which an epoch is worth its visit to every other.
const CHANGES_PER_EPOCH: usize = scaled(1 << 14, 4);

/// On lines of its own, which are written with every change.
#[derive(Default)]
#[repr(align(64))]
struct Ways([Option<(Weak, Counts)>; WAYS]);

#[derive(Default)]
pub(super) struct Cache {
    /// Direct-mapped, and made on first use.
    ways: Option<Box<Ways>>,
    /// What reached zero when it was evicted from here.
    dying: Vec<Weak>,
    changes: usize,
}

fn evict<T>(slab: &Slab<T>, way: &mut Option<(Weak, Counts)>, dying: &mut Vec<Weak>) {
    if let Some((weak, change)) = way.take() {
        note_write(way);
        dying.extend(slab.get(weak).filter(|object| object.absorb(weak, change)).map(|_| weak));
    }
}

impl Cache {
    pub(super) fn add<T>(&mut self, slab: &Slab<T>, weak: Weak, change: Counts) {
        // Fibonacci hashing, since an arena's objects may lie at any stride.
        let hash = (weak.place() as u32).wrapping_mul(0x9e37_79b9) >> (u32::BITS - WAYS.ilog2());
        let way = &mut self.ways.get_or_insert_default().0[hash as usize];
        if way.is_some_and(|(cached, _)| cached != weak) {
            evict(slab, way, &mut self.dying);
        }
        note_write(way);
        way.get_or_insert((weak, Counts::default())).1 += change;
        self.changes += 1;
    }

    pub(super) fn is_due(&self) -> bool {
        self.changes >= CHANGES_PER_EPOCH
    }

    /// Empties the cache, and moves its review queue to `due`.
    pub(super) fn flush<T>(&mut self, slab: &Slab<T>, due: &mut Vec<Weak>) {
        if std::mem::take(&mut self.changes) > 0 {
            self.ways.iter_mut().flat_map(|ways| &mut ways.0).for_each(|way| evict(slab, way, due));
            due.append(&mut self.dying);
        }
    }
}
