//! Epoch reclamation with all of its bookkeeping per arena.
//!
//! Threads: any thread may pin on any arena; there is no registration.
//! Guarantee: a node retired in epoch `e` is reused or freed only from epoch `e + 2` on, and a pin
//! taken in epoch `p` keeps the epoch at or below `p + 1`.
//! Sharing: a pin writes its own arena's line and reads the epoch. Other arenas' lines are read
//! only to advance the epoch, after one arena has retired a whole batch within a single epoch.

// Owns the nodes' memory, which is freed long after it is unlinked.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use crate::ArenaId;
use crate::sabotage::Sabotage;
use crate::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use crate::sync::{CachePadded, Mutex, MutexGuard, note_new};

/// A node of a structure that is read without locks.
pub(crate) trait Recycled {
    /// How many of them an arena retires before it tries to end the epoch.
    const BATCH: usize;
    /// Whether [`Self::clear`] does anything.
    const HOLDS_RESOURCES: bool = false;

    /// Lets go of what a node should not keep while it waits for reuse.
    fn clear(&mut self) {}
}

/// A node that is out of its structure. Dropping it frees the node.
struct Unlinked<T>(NonNull<T>);

// SAFETY: it owns the node, as a `Box` would.
unsafe impl<T: Send> Send for Unlinked<T> {}

impl<T> Drop for Unlinked<T> {
    fn drop(&mut self) {
        // SAFETY: the node came from a `Box` in `OpenBags`. Bags drop their nodes only after
        // the grace period, or with the collector, which no pin outlives.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

fn fresh<T>(node: T) -> NonNull<T> {
    let node = NonNull::from(Box::leak(Box::new(node)));
    note_new(node.as_ptr());
    node
}

struct Bags<T> {
    /// The epoch in which `current` was retired.
    epoch: u64,
    current: Vec<Unlinked<T>>,
    /// Retired before `epoch`.
    previous: Vec<Unlinked<T>>,
    /// Past their grace period, and kept for reuse.
    spare: Vec<Unlinked<T>>,
    /// Nodes linked minus nodes retired through this arena.
    balance: isize,
}

impl<T: Recycled> Bags<T> {
    fn catch_up(&mut self, epoch: u64) {
        for _ in 0..(epoch - self.epoch).min(2) {
            for node in self.previous.iter_mut().filter(|_| T::HOLDS_RESOURCES) {
                // SAFETY: two epochs have passed, so no pin can reach the node.
                unsafe { node.0.as_mut() }.clear();
            }
            self.spare.append(&mut self.previous);
            self.spare.truncate(2 * T::BATCH);
            std::mem::swap(&mut self.previous, &mut self.current);
        }
        self.epoch = epoch;
    }
}

struct Local<T> {
    /// Pins taken in even and in odd epochs.
    pins: [AtomicUsize; 2],
    bags: Mutex<Bags<T>>,
}

pub(crate) struct Collector<T> {
    epoch: CachePadded<AtomicU64>,
    locals: Box<[CachePadded<Local<T>>]>,
}

impl<T> Collector<T> {
    pub(crate) fn new(arenas: usize) -> Self {
        let local = |_| {
            let (current, previous, spare) = Default::default();
            let bags = Mutex::new(Bags { epoch: 0, current, previous, spare, balance: 0 });
            CachePadded::new(Local { pins: Default::default(), bags })
        };
        Self { epoch: CachePadded::default(), locals: (0..arenas).map(local).collect() }
    }

    pub(crate) fn pin(&self, arena: ArenaId) -> Pin<'_, T> {
        let local = &*self.locals[arena.0];
        loop {
            // SeqCst, against `try_advance`: either its scan sees this pin and gives up, or the
            // second load sees the epoch that the scan started from, and the pin is taken again.
            let epoch = self.epoch.load(Ordering::SeqCst);
            let count = &local.pins[(epoch % 2) as usize];
            count.fetch_add(1, Ordering::SeqCst);
            let pin = Pin { collector: self, local, count };
            if self.epoch.load(Ordering::SeqCst) == epoch {
                return pin;
            }
        }
    }

    fn try_advance(&self, epoch: u64) {
        let older = ((epoch + 1) % 2) as usize;
        if self.locals.iter().all(|local| local.pins[older].load(Ordering::SeqCst) == 0) || Sabotage::EarlyEpoch.is_on()
        {
            // Losing means that another arena advanced it.
            let _ = self.epoch.compare_exchange(epoch, epoch + 1, Ordering::SeqCst, Ordering::Relaxed);
        }
    }

    /// For retiring without a pin.
    pub(crate) fn bags(&self, arena: ArenaId) -> OpenBags<'_, T> {
        OpenBags { collector: self, bags: self.locals[arena.0].bags.lock() }
    }

    /// Checks that every node is either retired or one of so many `linked`, and counts the retired ones.
    pub(crate) fn check(&self, linked: usize) -> Result<usize, String> {
        let (alive, kept) = self.locals.iter().fold((0, 0), |(alive, kept), local| {
            let bags = local.bags.lock();
            (alive + bags.balance, kept + bags.current.len() + bags.previous.len() + bags.spare.len())
        });
        if alive == linked as isize {
            Ok(kept)
        } else {
            Err(format!("{linked} nodes are linked, but {alive} are alive"))
        }
    }
}

/// Keeps every node that its holder can reach allocated.
pub(crate) struct Pin<'c, T> {
    collector: &'c Collector<T>,
    local: &'c Local<T>,
    count: &'c AtomicUsize,
}

impl<'c, T> Pin<'c, T> {
    pub(crate) fn bags(&self) -> OpenBags<'c, T> {
        OpenBags { collector: self.collector, bags: self.local.bags.lock() }
    }
}

/// An arena's nodes, for the length of one change.
pub(crate) struct OpenBags<'c, T> {
    collector: &'c Collector<T>,
    bags: MutexGuard<'c, Bags<T>>,
}

impl<T: Recycled> OpenBags<'_, T> {
    /// Allocates a node, which the caller must link or retire. It is a `Box`, for whoever frees the
    /// structure.
    pub(crate) fn allocate(&mut self, node: T) -> NonNull<T> {
        let Some(mut spare) = self.reuse() else { return fresh(node) };
        // SAFETY: it is past its grace period, so this is the only reference.
        *unsafe { spare.as_mut() } = node;
        spare
    }

    /// The same, for a node that is cheaper to `renew` than to replace.
    pub(crate) fn allocate_with(&mut self, blank: impl FnOnce() -> T, renew: impl FnOnce(&mut T)) -> NonNull<T> {
        let mut node = self.reuse().unwrap_or_else(|| fresh(blank()));
        // SAFETY: it is new or past its grace period, so this is the only reference.
        renew(unsafe { node.as_mut() });
        node
    }

    fn reuse(&mut self) -> Option<NonNull<T>> {
        self.bags.balance += 1;
        Some(std::mem::ManuallyDrop::new(self.bags.spare.pop()?).0)
    }

    /// # Safety
    /// The nodes must come from this collector, be out of reach of new pins, and not have been
    /// retired before.
    pub(crate) unsafe fn retire(&mut self, nodes: impl ExactSizeIterator<Item = NonNull<T>>) {
        if nodes.len() == 0 {
            return;
        }
        // Orders the unlinking before the load: a pin of any later epoch cannot find the nodes.
        fence(Ordering::SeqCst);
        let (bags, epoch) = (&mut *self.bags, self.collector.epoch.load(Ordering::SeqCst));
        if epoch > bags.epoch {
            bags.catch_up(epoch);
        }
        bags.balance -= nodes.len() as isize;
        let batches = bags.current.len() / T::BATCH;
        nodes.for_each(|node| bags.current.push(Unlinked(node)));
        if bags.current.len() / T::BATCH > batches {
            self.collector.try_advance(epoch);
        }
    }
}

impl<T> Drop for Pin<'_, T> {
    fn drop(&mut self) {
        // Release, paired with the scan in `try_advance`: reads under the pin precede any reuse.
        self.count.fetch_sub(1, Ordering::Release);
    }
}
