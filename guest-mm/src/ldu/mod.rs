//! LDU, from "A Lightweight Log-based Deferred Update for Linux Kernel Scalability": an update is noted
//! in its object, and done later by whoever needs the result.
//!
//! - **Update-side absorbing.** An update that undoes a waiting one only clears its mark ([`absorb`]).
//! - **Log reuse.** An object has at most one entry in the log, which later updates use again
//!   ([`Ticket`]). So the log is bounded by the number of objects, and needs no timestamps.
//!
//! The marks and the ticket live in the object, under a lock of its own. [`Map`] puts the parts together.
//!
//! Threads: any number defer, and one at a time takes the entries and does the updates.
//! Lock order: an object, then the log.
//! Guarantee: an object with a waiting update has an entry in the log, or in the hands of the taker.

mod map;

use std::ops::{BitAnd, BitOr, Not};

pub use map::{Item, Map, View};

use crate::ArenaId;
use crate::sync::{CachePadded, Mutex};

/// A set of updates that can wait in one object, such as the bits of an integer.
pub trait Updates: Copy + Default + Eq + BitAnd<Output = Self> + BitOr<Output = Self> + Not<Output = Self> {}

impl<U: Copy + Default + Eq + BitAnd<Output = U> + BitOr<Output = U> + Not<Output = U>> Updates for U {}

/// Takes back those of `updates` that are still `waiting`, and returns them. The log is not touched.
pub fn absorb<U: Updates>(waiting: &mut U, updates: U) -> U {
    let absorbed = *waiting & updates;
    *waiting = *waiting & !updates;
    absorbed
}

/// Says whether an object has an entry in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket(bool);

impl Ticket {
    /// For whoever has taken the entry, as it reads the object's updates. The next one makes a new entry.
    pub fn redeem(&mut self) {
        self.0 = false;
    }
}

/// Where entries go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// To one log, in the order of their arrival. Every new entry writes the same cache line.
    Global,
    /// To a log for each of so many arenas. The order between arenas is lost.
    PerArena(usize),
}

/// What [`Log::defer`] has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deferred<U> {
    /// The updates that were not waiting already.
    pub fresh: U,
    /// Whether it has made an entry in a log that was empty.
    pub began_log: bool,
}

/// The entries of objects that may have updates waiting.
pub struct Log<T> {
    /// Each with its oldest entry first.
    lanes: Box<[CachePadded<Mutex<Vec<T>>>]>,
}

impl<T> Log<T> {
    /// An empty one.
    pub fn new(scope: Scope) -> Self {
        let lanes = if let Scope::PerArena(arenas) = scope { arenas.max(1) } else { 1 };
        Self { lanes: (0..lanes).map(|_| CachePadded::default()).collect() }
    }

    /// Adds `updates` to those `waiting` in an object, and logs its `entry` unless it has one.
    pub fn defer<U: Updates>(
        &self,
        arena: ArenaId,
        (waiting, ticket): (&mut U, &mut Ticket),
        updates: U,
        entry: impl FnOnce() -> T,
    ) -> Deferred<U> {
        let fresh = updates & !*waiting;
        *waiting = *waiting | fresh;
        let began_log = fresh != U::default() && !std::mem::replace(&mut ticket.0, true) && {
            let mut lane = self.lanes[arena.0.min(self.lanes.len() - 1)].lock();
            lane.push(entry());
            lane.len() == 1
        };
        Deferred { fresh, began_log }
    }

    /// Takes the entries, except for each log's newest if that `can_wait`, which may lock its object.
    /// The caller must [redeem](Ticket::redeem) the ticket of each.
    pub fn take(&self, can_wait: impl Fn(&T) -> bool) -> Vec<T> {
        let mut taken = Vec::new();
        for lane in &self.lanes {
            let known = taken.len();
            taken.append(&mut lane.lock());
            if taken.len() > known
                && let Some(newest) = taken.pop_if(|newest| can_wait(newest))
            {
                lane.lock().insert(0, newest);
            }
        }
        taken
    }

    /// The least `age` of each log's oldest entry.
    pub fn oldest<A: Ord>(&self, age: impl Fn(&T) -> A) -> Option<A> {
        self.lanes.iter().filter_map(|lane| lane.lock().first().map(&age)).min()
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn an_object_has_one_entry_however_often_it_changes() {
        let (log, mut waiting, mut ticket) = (Log::new(Scope::PerArena(2)), 0u8, Ticket::default());
        for turn in 0..100 {
            let deferred = log.defer(ArenaId(turn % 2), (&mut waiting, &mut ticket), 0b11, || turn);
            assert_eq!(deferred, Deferred { fresh: if turn == 0 { 0b11 } else { 0b01 }, began_log: turn == 0 });
            assert_eq!(absorb(&mut waiting, 0b101), 0b01);
        }
        assert_eq!((log.take(|_| false), waiting), (vec![0], 0b10));
        ticket.redeem();
        assert!(log.defer(ArenaId(1), (&mut waiting, &mut ticket), 0b01, || 7).began_log);
    }

    #[test]
    fn the_global_log_keeps_the_order_and_each_logs_newest_entry_can_wait() {
        for (scope, taken, left) in [(Scope::Global, &[0, 1, 2][..], &[3][..]), (Scope::PerArena(3), &[0], &[3, 1, 2])]
        {
            let log = Log::new(scope);
            (0..4).for_each(|entry| _ = log.defer(ArenaId(entry % 3), (&mut 0u8, &mut Ticket::default()), 1, || entry));
            assert_eq!(log.take(|_| true), taken);
            assert_eq!(log.oldest(|&entry| entry), left.iter().min().copied());
            assert_eq!(log.take(|_| false), left);
        }
    }
}
