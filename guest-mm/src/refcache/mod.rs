//! Refcache: reference counts that are changed without touching a shared cache line. From section 3.1
//! of Clements, Kaashoek and Zeldovich, "RadixVM" (EuroSys 2013).
//!
//! Each arena keeps its changes in a small *delta cache*. An *epoch* flushes every cache into the
//! objects' global counts. A global count of zero proves nothing by itself, so the object is marked
//! *dying* and reviewed after the next whole epoch. If any cache has had an entry for it meanwhile,
//! the zero is *dirty* and it waits again. Otherwise it is released, unless a [`Weak`] has revived it.
//!
//! ```
//! use guest_mm::{ArenaId, refcache::Refcache};
//!
//! let (counted, arena) = (Refcache::new(1), ArenaId(0));
//! let held = counted.insert(arena, "a source");
//! let weak = held.weak();
//! drop(held);
//! assert_eq!(counted.try_get(arena, weak).as_deref(), Some(&"a source")); // Revived.
//! counted.settle(|_, value| assert_eq!(value, "a source"));
//! assert!(counted.try_get(arena, weak).is_none());
//! ```
//!
//! Threads: any thread may use any arena, and one at a time ends an epoch.
//! Lock order: the epoch, an arena's cache, an object's count. So a thread that has a [`Local`] must
//! not end an epoch, open a second one or drop a [`Ref`].
//! Guarantee: an object is released only once it has had no [`Ref`] and no link for a whole epoch, and
//! never while a [`Local`] that has got it is open.

// An object is borrowed without a lock of its own.
#![allow(unsafe_code)]

mod cache;
mod object;
mod slab;

use std::cell::RefCell;

use crate::ArenaId;
use crate::sync::{CachePadded, Mutex, MutexGuard};
use cache::Cache;
pub use object::Weak;
use object::{Counts, Verdict};
use slab::Slab;

/// Owns objects, and counts the references to them.
///
/// There are two kinds of reference. A [`Ref`] gives access. A *link* is counted by hand, for a [`Weak`]
/// that is stored in some structure; a wrong count of those releases an object early or never, but
/// cannot free one that is in use.
///
/// Every method panics if it is given an [`ArenaId`] beyond the number of arenas.
pub struct Refcache<T> {
    slab: Slab<T>,
    caches: Box<[CachePadded<Mutex<Cache>>]>,
    /// What was dying before the last epoch ended. Its lock is the right to end the next.
    due: CachePadded<Mutex<Vec<Weak>>>,
}

impl<T> Refcache<T> {
    /// An empty one, for so many arenas.
    pub fn new(arenas: usize) -> Self {
        let caches = (0..arenas).map(|_| CachePadded::default()).collect();
        Self { slab: Slab::default(), caches, due: CachePadded::default() }
    }

    /// Opens an arena's cache for a few quick steps. An epoch cannot end meanwhile.
    pub fn local(&self, arena: ArenaId) -> Local<'_, T> {
        Local { slab: &self.slab, cache: RefCell::new(self.caches[arena.0].lock()) }
    }

    /// Takes an object, and gives the first reference to it.
    pub fn insert(&self, arena: ArenaId, value: T) -> Ref<'_, T> {
        let local = self.local(arena);
        self.hold(&local, arena, local.insert(value)).expect("no epoch has ended since it was inserted")
    }

    /// A reference to the object, unless it has been released. This revives one that is dying.
    pub fn try_get(&self, arena: ArenaId, weak: Weak) -> Option<Ref<'_, T>> {
        self.hold(&self.local(arena), arena, weak)
    }

    fn hold(&self, local: &Local<'_, T>, arena: ArenaId, weak: Weak) -> Option<Ref<'_, T>> {
        let object = self.slab.get(weak).filter(|object| object.revive(weak))?;
        local.count(weak, Counts { refs: 1, links: 0 });
        // SAFETY: it was alive with the cache open, and from then on the `Ref` is counted.
        Some(Ref { owner: self, arena, weak, value: unsafe { object.value() } })
    }

    /// Ends an epoch, and hands over the objects that this releases. `release` may open a cache.
    pub fn advance(&self, release: impl FnMut(Weak, T)) {
        self.end_epoch(&mut self.due.lock(), release);
    }

    /// The same, unless another thread is at it.
    pub fn try_advance(&self, release: impl FnMut(Weak, T)) {
        if let Some(mut due) = self.due.try_lock() {
            self.end_epoch(&mut due, release);
        }
    }

    /// Ends enough epochs to release all that was unused at the call and stays so, and all that only
    /// those objects kept.
    pub fn settle(&self, mut release: impl FnMut(Weak, T)) {
        // One epoch flushes, the next may find that zero dirty, and the third is clean.
        let (mut due, mut quiet) = (self.due.lock(), 0);
        while quiet < 3 {
            quiet += 1;
            self.end_epoch(&mut due, |weak, value| {
                quiet = 0;
                release(weak, value);
            });
        }
    }

    fn end_epoch(&self, due: &mut Vec<Weak>, mut release: impl FnMut(Weak, T)) {
        let reviewed = std::mem::take(due);
        for cache in &self.caches {
            cache.lock().flush(&self.slab, due);
        }
        for weak in reviewed {
            let object = self.slab.get(weak).expect("it is counted, so it has a place");
            // SAFETY: it has been dying since before every cache was flushed above, and only this
            // thread reviews.
            match unsafe { object.review(weak) } {
                Verdict::InUse => {}
                Verdict::Doubtful => due.push(weak),
                Verdict::Released(value) => {
                    self.slab.vacate(weak);
                    release(weak, value);
                }
            }
        }
    }

    /// The objects that have not been released.
    pub fn len(&self) -> usize {
        self.slab.len()
    }

    /// Whether all have been.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// An object's links, as far as they have been flushed.
    pub fn links(&self, weak: Weak) -> i64 {
        self.slab.get(weak).map_or(0, |object| object.counts(weak).links)
    }
}

/// An arena's open cache. It stands for the paper's section without preemption.
pub struct Local<'r, T> {
    slab: &'r Slab<T>,
    cache: RefCell<MutexGuard<'r, Cache>>,
}

impl<T> Local<'_, T> {
    fn count(&self, weak: Weak, change: Counts) {
        self.cache.borrow_mut().add(self.slab, weak, change);
    }

    /// Takes an object, which has no reference yet.
    pub fn insert(&self, value: T) -> Weak {
        let weak = self.slab.insert(value);
        // The entry's flush finds the zero, if it is never linked.
        self.count(weak, Counts::default());
        weak
    }

    /// The object, for as long as the cache is open, unless it has been released. This revives one
    /// that is dying, and otherwise writes nothing.
    pub fn get(&self, weak: Weak) -> Option<&T> {
        // SAFETY: it is alive and not dying now. So a whole epoch must pass before it is released, and
        // none can while the result borrows this cache.
        self.slab.get(weak).filter(|object| object.revive(weak)).map(|object| unsafe { object.value() })
    }

    /// Adds links to an object that has a reference or was just got, or takes some away.
    pub fn link(&self, weak: Weak, change: i64) {
        self.count(weak, Counts { refs: 0, links: change });
    }

    /// Closes the cache, and says whether it has seen enough changes in this epoch to end it. This is
    /// the clock of an owner that has no other.
    #[must_use]
    pub fn close(self) -> bool {
        self.cache.borrow().is_due()
    }
}

/// A counted reference.
pub struct Ref<'r, T> {
    owner: &'r Refcache<T>,
    arena: ArenaId,
    weak: Weak,
    /// Not a reference, since the object may go before `'r` ends.
    value: *const T,
}

// SAFETY: it is a shared reference to a `T` and to its `Refcache`.
unsafe impl<T: Send + Sync> Send for Ref<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Ref<'_, T> {}

impl<T> Ref<'_, T> {
    /// A name for the object that does not keep it.
    pub fn weak(&self) -> Weak {
        self.weak
    }
}

impl<T> std::ops::Deref for Ref<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        crate::sync::note_read(self.value);
        // SAFETY: an object is not released while a `Ref` to it is counted.
        unsafe { &*self.value }
    }
}

impl<T> Drop for Ref<'_, T> {
    fn drop(&mut self) {
        self.owner.local(self.arena).count(self.weak, Counts { refs: -1, links: 0 });
    }
}
