//! An ordered map for many updates and few reads, such as a reverse map.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Log, Scope, Ticket, absorb};
use crate::ArenaId;
use crate::sabotage::Sabotage;
use crate::sync::{Mutex, MutexGuard};

const INSERT: u8 = 1;
const REMOVE: u8 = 2;

#[derive(Default)]
struct State {
    /// As its owner sees it.
    present: bool,
    /// At most one of the two updates.
    waiting: u8,
    ticket: Ticket,
}

/// On a line of its own, since each is changed by its own owner.
#[repr(align(64))]
struct Object<K, V> {
    state: Mutex<State>,
    key: K,
    value: V,
}

/// A key and a value that can go in and out of one [`Map`]. Dropping it does not take it out.
pub struct Item<K, V>(Arc<Object<K, V>>);

impl<K, V> Item<K, V> {
    /// One that is in no map yet.
    pub fn new(key: K, value: V) -> Self {
        Self(Arc::new(Object { state: Mutex::default(), key, value }))
    }
}

/// Items with one key stand side by side, told apart by their address. That makes the updates of
/// different items commute, which a log for each arena needs.
type Tree<K, V> = BTreeMap<(K, usize), Arc<Object<K, V>>>;

/// An ordered multimap whose updates are deferred until it is read.
pub struct Map<K, V> {
    log: Log<Arc<Object<K, V>>>,
    tree: Mutex<Tree<K, V>>,
}

impl<K: Ord + Clone, V> Map<K, V> {
    /// An empty one.
    pub fn new(scope: Scope) -> Self {
        Self { log: Log::new(scope), tree: Mutex::default() }
    }

    /// Puts the item in, and says whether it was out.
    pub fn insert(&self, arena: ArenaId, item: &Item<K, V>) -> bool {
        self.update(arena, item, INSERT, REMOVE)
    }

    /// Takes the item out, and says whether it was in.
    pub fn remove(&self, arena: ArenaId, item: &Item<K, V>) -> bool {
        self.update(arena, item, REMOVE, INSERT)
    }

    fn update(&self, arena: ArenaId, item: &Item<K, V>, update: u8, opposite: u8) -> bool {
        let State { present, waiting, ticket } = &mut *item.0.state.lock();
        let changes = std::mem::replace(present, update == INSERT) != *present;
        if changes && absorb(waiting, opposite) == 0 {
            self.log.defer(arena, (waiting, ticket), update, || item.0.clone());
        }
        changes
    }

    /// Does every update that was made before the call. Later ones go on, and wait for the next call.
    pub fn synchronize(&self) -> View<'_, K, V> {
        let mut tree = self.tree.lock();
        for object in self.log.take(|_| false) {
            let waiting = {
                let mut state = object.state.lock();
                if !Sabotage::KeptTicket.is_on() {
                    state.ticket.redeem();
                }
                std::mem::take(&mut state.waiting)
            };
            let place = || (object.key.clone(), Arc::as_ptr(&object).addr());
            match waiting {
                INSERT => _ = tree.insert(place(), object),
                REMOVE => _ = tree.remove(&place()),
                _ => {}
            }
        }
        View(tree)
    }
}

/// A [`Map`] as it was synchronized. Other readers wait until this is dropped.
pub struct View<'m, K, V>(MutexGuard<'m, Tree<K, V>>);

impl<K: Ord, V> View<'_, K, V> {
    /// The items from `key` on, ascending.
    pub fn starting_at(&self, key: K) -> impl Iterator<Item = (&K, &V)> {
        self.0.range((key, 0)..).map(|(_, object)| (&object.key, &object.value))
    }
}
