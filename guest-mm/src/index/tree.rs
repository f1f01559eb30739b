//! A B-tree of intervals with no locking of its own, for `global` and `ranged`.
//!
//! A change that keeps the number of intervals can be made in place, through a shared reference. It
//! moves bounds only within the changed range. So for a thread that keeps a page away from that range
//! every comparison comes out the same before and after, and the locks do all the ordering.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{Census, Value};
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{note_read, note_write};
use crate::{Gfn, PageRange};

type Interval = (PageRange, Value);
type Few<T> = SmallVec<[T; 4]>;

struct Start(AtomicU64);

impl Start {
    fn at(page: u64) -> Self {
        Self(AtomicU64::new(page))
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Ord for Start {
    fn cmp(&self, other: &Self) -> Ordering {
        self.get().cmp(&other.get())
    }
}

impl PartialOrd for Start {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Start {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Start {}

struct Rest {
    end: AtomicU64,
    value: AtomicU64,
}

type Entry<'t> = (&'t Start, &'t Rest);

fn read((start, rest): Entry<'_>) -> Interval {
    (PageRange::raw(start.get(), rest.end.load(Relaxed)), Value::new(rest.value.load(Relaxed)))
}

#[derive(Default)]
pub(super) struct Tree(BTreeMap<Start, Rest>);

impl Tree {
    #[allow(clippy::mutable_key_type, reason = "keys move, but keep their order")]
    fn map(&self) -> &BTreeMap<Start, Rest> {
        note_read(self);
        &self.0
    }

    /// The entries that start before `end` and end after `start`, descending.
    fn between(&self, start: Option<u64>, end: u64) -> impl Iterator<Item = Entry<'_>> {
        self.map().range(..Start::at(end)).rev().take_while(move |(_, rest)| Some(rest.end.load(Relaxed)) > start)
    }

    pub(super) fn find(&self, page: Gfn, reach: PageRange) -> Option<Interval> {
        let next = || {
            let later = PageRange::between(page.0 + 1, reach.end)?;
            self.map().range(Start::at(later.start)..).next().filter(|(start, _)| start.get() < later.end)
        };
        self.between(Some(page.0), page.0 + 1).next().or_else(next).map(read)
    }

    /// The intervals that overlap `within`, ascending and cut to it.
    pub(super) fn intervals(&self, within: PageRange) -> impl Iterator<Item = Interval> + use<> {
        let found: Few<_> = self.between(Some(within.start), within.end).map(read).collect();
        found.into_iter().rev().filter_map(move |(range, value)| Some((range.intersect(within)?, value)))
    }

    /// What overlaps or touches `range`, and what takes its place; both ascending.
    fn plan(&self, range: PageRange, value: Option<Value>) -> (Few<(Entry<'_>, Interval)>, Few<Interval>) {
        let touching = self.between(range.start.checked_sub(1), range.end + 1);
        let mut old: Few<_> = touching.map(|entry| (entry, read(entry))).collect();
        old.reverse();
        let before =
            old.first().and_then(|&(_, (at, value))| Some((PageRange::between(at.start, range.start)?, value)));
        let after = old.last().and_then(|&(_, (at, value))| Some((PageRange::between(range.end, at.end)?, value)));
        let mut new = Few::<Interval>::new();
        for (at, value) in [before, value.map(|value| (range, value)), after].into_iter().flatten() {
            match new.last_mut() {
                Some(last) if last.0.end == at.start && last.1 == value => last.0.end = at.end,
                _ => new.push((at, value)),
            }
        }
        (old, new)
    }

    /// Makes the change if it keeps the tree's shape. The caller keeps others from `range` and from the
    /// page on either side.
    pub(super) fn try_set_in_place(&self, range: PageRange, value: Option<Value>) -> bool {
        let (old, new) = self.plan(range, value);
        if old.len() != new.len() {
            return false;
        }
        for (((start, rest), was), now) in old.into_iter().zip(new) {
            let fields = [(&start.0, was.0.start, now.0.start), (&rest.end, was.0.end, now.0.end)];
            // A bound that stays may lie in another thread's range, and be moving.
            for (field, _, now) in
                fields.into_iter().chain([(&rest.value, was.1.get(), now.1.get())]).filter(|it| it.1 != it.2)
            {
                field.store(now, Relaxed);
            }
        }
        true
    }

    pub(super) fn set(&mut self, range: PageRange, value: Option<Value>) {
        note_write(self);
        let (old, new) = self.plan(range, value);
        let old: Few<_> = old.into_iter().map(|(_, interval)| interval).collect();
        for (at, _) in old.iter().filter(|interval| !new.contains(interval)) {
            self.0.remove(&Start::at(at.start));
        }
        for (at, value) in new.into_iter().filter(|interval| !old.contains(interval)) {
            self.0
                .insert(Start::at(at.start), Rest { end: AtomicU64::new(at.end), value: AtomicU64::new(value.get()) });
        }
    }

    /// Its size leaves out the B-tree's empty places.
    pub(super) fn check(&self) -> Result<Census, String> {
        let intervals: Vec<_> = self.map().iter().map(read).collect();
        for (a, b) in intervals.iter().zip(intervals.iter().skip(1)) {
            if a.0.end > b.0.start || (a.0.end == b.0.start && a.1 == b.1) {
                return Err(format!("{} and {} overlap or should be one", a.0, b.0));
            }
        }
        Ok(Census::new(intervals.len(), 0, size_of::<(Start, Rest)>()))
    }
}
