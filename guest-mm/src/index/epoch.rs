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

use super::node::{Node, NodeRef};
use crate::sync::atomic::{AtomicU64, AtomicUsize, Ordering, fence};
use crate::sync::{CachePadded, Mutex, MutexGuard, note_write};
use crate::{ArenaId, PageRange};

const BATCH: usize = if cfg!(any(test, miri)) { 8 } else { 512 };

/// A node that is out of the list. Dropping it frees the node.
struct Unlinked<V>(NonNull<Node<V>>);

// SAFETY: it owns the node, as a `Box` would.
unsafe impl<V: Send> Send for Unlinked<V> {}

impl<V> Drop for Unlinked<V> {
    fn drop(&mut self) {
        // SAFETY: the node came from a `Box` in `OpenBags::allocate`. Bags drop their nodes only after
        // the grace period, or with the collector, which no pin outlives.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

struct Bags<V> {
    /// The epoch in which `current` was retired.
    epoch: u64,
    current: Vec<Unlinked<V>>,
    /// Retired before `epoch`.
    previous: Vec<Unlinked<V>>,
    /// Past their grace period, and kept for reuse.
    spare: Vec<Unlinked<V>>,
    /// Nodes linked minus nodes retired through this arena.
    balance: isize,
}

impl<V> Bags<V> {
    fn catch_up(&mut self, epoch: u64) {
        for _ in 0..(epoch - self.epoch).min(2) {
            for node in self.previous.iter_mut().filter(|_| std::mem::needs_drop::<V>()) {
                note_write(node.0.cast::<u64>().as_ptr());
                // SAFETY: two epochs have passed, so no pin can reach the node.
                unsafe { node.0.as_mut() }.value = None;
            }
            self.spare.append(&mut self.previous);
            self.spare.truncate(2 * BATCH);
            std::mem::swap(&mut self.previous, &mut self.current);
        }
        self.epoch = epoch;
    }
}

struct Local<V> {
    /// Pins taken in even and in odd epochs.
    pins: [AtomicUsize; 2],
    bags: Mutex<Bags<V>>,
}

pub(super) struct Collector<V> {
    epoch: CachePadded<AtomicU64>,
    locals: Box<[CachePadded<Local<V>>]>,
}

impl<V> Collector<V> {
    pub(super) fn new(arenas: usize) -> Self {
        let local = |_| {
            let (current, previous, spare) = Default::default();
            let bags = Mutex::new(Bags { epoch: 0, current, previous, spare, balance: 0 });
            CachePadded::new(Local { pins: Default::default(), bags })
        };
        Self { epoch: CachePadded::default(), locals: (0..arenas).map(local).collect() }
    }

    pub(super) fn pin(&self, arena: ArenaId) -> Pin<'_, V> {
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
        if self.locals.iter().all(|local| local.pins[older].load(Ordering::SeqCst) == 0) {
            // Losing means that another arena advanced it.
            let _ = self.epoch.compare_exchange(epoch, epoch + 1, Ordering::SeqCst, Ordering::Relaxed);
        }
    }

    /// The number of nodes that should be linked, and the number kept after being unlinked.
    pub(super) fn census(&self) -> (isize, usize) {
        self.locals.iter().fold((0, 0), |(linked, kept), local| {
            let bags = local.bags.lock();
            let here = bags.current.len() + bags.previous.len() + bags.spare.len();
            (linked + bags.balance, kept + here)
        })
    }
}

/// Keeps every node that its holder can reach allocated.
pub(super) struct Pin<'c, V> {
    collector: &'c Collector<V>,
    local: &'c Local<V>,
    count: &'c AtomicUsize,
}

impl<'c, V> Pin<'c, V> {
    pub(super) fn bags(&self) -> OpenBags<'c, V> {
        OpenBags { collector: self.collector, bags: self.local.bags.lock() }
    }
}

/// An arena's nodes, for the length of one swap.
pub(super) struct OpenBags<'c, V> {
    collector: &'c Collector<V>,
    bags: MutexGuard<'c, Bags<V>>,
}

impl<'c, V> OpenBags<'c, V> {
    /// Allocates a node, whose links the caller must set, and which it must link.
    ///
    /// # Safety
    /// The result must not be used once the pin that opened the bags is dropped.
    pub(super) unsafe fn allocate(&mut self, range: PageRange, value: V, height: u8) -> NodeRef<'c, V> {
        self.bags.balance += 1;
        let mut pointer = match self.bags.spare.pop() {
            Some(spare) => std::mem::ManuallyDrop::new(spare).0,
            None => NonNull::from(Box::leak(Box::new(Node::separator(0)))),
        };
        note_write(pointer.cast::<u64>().as_ptr());
        // SAFETY: the node is new or past its grace period, so this is the only reference.
        let node = unsafe { pointer.as_mut() };
        (node.start, node.end, node.value, node.height) = (range.start, range.end, Some(value), height);
        // SAFETY: the node can be retired no earlier than now, so the pin protects it.
        unsafe { NodeRef::new(pointer) }
    }

    /// # Safety
    /// The nodes must come from [`Self::allocate`], be unlinked at every level, and not have been
    /// retired before.
    pub(super) unsafe fn retire(&mut self, nodes: &[NodeRef<'c, V>]) {
        if nodes.is_empty() {
            return;
        }
        // Orders the unlinking before the load: a pin of any later epoch cannot find the nodes.
        fence(Ordering::SeqCst);
        let (bags, epoch) = (&mut *self.bags, self.collector.epoch.load(Ordering::SeqCst));
        if epoch > bags.epoch {
            bags.catch_up(epoch);
        }
        bags.balance -= nodes.len() as isize;
        let batches = bags.current.len() / BATCH;
        nodes.iter().for_each(|node| bags.current.push(Unlinked(node.as_ptr())));
        if bags.current.len() / BATCH > batches {
            self.collector.try_advance(epoch);
        }
    }
}

impl<V> Drop for Pin<'_, V> {
    fn drop(&mut self) {
        // Release, paired with the scan in `try_advance`: reads under the pin precede any reuse.
        self.count.fetch_sub(1, Ordering::Release);
    }
}
