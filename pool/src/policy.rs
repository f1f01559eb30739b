//! Who gets memory, and who gives it. It takes no lock and calls nobody.
//!
//! Guarantee: a share rises only into memory that no guest may hold, so the guests stay within the budget whatever becomes of the pool.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use guest_mm::ByteSize;

use crate::member::{Member, Reading, Urge, mib};

/// Names a member for good.
pub(crate) type Key = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Order {
    Share(ByteSize),
    Hibernate,
}

/// Its amounts are in MiB.
pub(crate) struct Books {
    pub(crate) budget: u64,
    pub(crate) members: BTreeMap<Key, Member>,
    /// What the unknown members may hold beyond their floors. That is all that no other has accounted for.
    pub(crate) unaccounted: u64,
}

impl Books {
    pub(crate) fn new(budget: u64, inherited: BTreeMap<Key, Member>) -> Self {
        let mut books = Self { budget, members: inherited, unaccounted: 0 };
        books.unaccounted = if books.has_unknown() { books.free().max(0) as u64 } else { 0 };
        books
    }

    pub(crate) fn has_unknown(&self) -> bool {
        self.members.values().any(|it| it.is_unknown)
    }

    /// Takes a member's reading, or with `None` its leave.
    pub(crate) fn observe(&mut self, key: Key, now: Instant, reading: Option<Reading>) {
        let free = self.members.get(&key).is_some_and(|it| it.is_unknown).then(|| self.free());
        match reading {
            Some(reading) => _ = self.members.entry(key).and_modify(|it| it.observe(now, reading)),
            None => _ = self.members.remove(&key),
        }
        if let Some(before) = free {
            self.unaccounted =
                self.unaccounted.saturating_add_signed(self.free() - before) * u64::from(self.has_unknown());
        }
    }

    fn sum(&self, of: impl Fn(&Member) -> u64) -> i64 {
        self.members.values().map(of).sum::<u64>() as i64
    }

    /// Each counts once, however many guests have it.
    pub(crate) fn layers(&self) -> ByteSize {
        let all = self.members.values().filter_map(|member| member.reading()?.layers.as_ref()).flatten();
        BTreeMap::from_iter(all.copied()).into_values().sum()
    }

    pub(crate) fn overhead(&self) -> ByteSize {
        self.members.values().map(Member::overhead).sum()
    }

    /// What there is for shares.
    fn available(&self) -> i64 {
        self.budget as i64 - mib(self.layers().saturating_add(self.overhead())) as i64 - self.sum(|it| it.room)
    }

    pub(crate) fn floors(&self) -> u64 {
        self.sum(Member::floor) as u64
    }

    /// What would be left if every guest were at its floor.
    pub(crate) fn above_floors(&self) -> i64 {
        self.available() - self.floors() as i64
    }

    pub(crate) fn free(&self) -> i64 {
        self.available() - self.sum(|it| it.held) - self.unaccounted as i64
    }

    /// What earlier orders are about to free.
    fn coming(&self) -> i64 {
        let of = |it: &Member| it.held - it.share + it.ordered.unwrap_or(0);
        self.sum(|it| if it.reading().is_some_and(|reading| reading.is_stuck) { 0 } else { of(it) })
    }

    /// What stalling guests lack beyond that, or else by how much the guests are over the budget.
    pub(crate) fn deficit(&self) -> i64 {
        self.sum(|it| it.lack(Urge::Stalling)) - self.free() - self.coming()
    }

    /// Weighted max-min fairness above the floors.
    fn fair_shares(&self) -> BTreeMap<Key, u64> {
        let demand = |it: &Member| (it.share + it.lack(Urge::Stalling)).saturating_sub(it.floor());
        let weight = |it: &Member| u64::from(it.terms.weight.get());
        let mut members = Vec::from_iter(&self.members);
        members.sort_by_key(|(_, it)| (u128::from(demand(it)) << 32) / u128::from(weight(it)));
        let (mut left, mut weights) =
            ((self.above_floors() - self.unaccounted as i64).max(0) as u64, self.sum(weight) as u64);
        let allot = |(&key, it): (&Key, &Member)| {
            let part = demand(it).min((u128::from(left) * u128::from(weight(it)) / u128::from(weights)) as u64);
            (left, weights) = (left - part, weights - weight(it));
            (key, it.floor() + part)
        };
        members.into_iter().map(allot).collect()
    }

    /// Those that are `chosen`, in their `order`.
    fn ranked<R: Ord>(&self, chosen: impl Fn(&Member) -> bool, order: impl Fn(&Member) -> R) -> Vec<Key> {
        let mut members = Vec::from_iter(self.members.iter().filter(|(_, it)| chosen(it)));
        members.sort_by_cached_key(|(_, it)| order(it));
        members.into_iter().map(|(&key, _)| key).collect()
    }

    fn member(&mut self, key: Key) -> &mut Member {
        self.members.get_mut(&key).expect("it has just been listed")
    }

    /// Floors first, and then the poorest for their weight. What nobody lacks goes out generously, since it is taken back at no cost.
    fn give(&mut self, now: Instant) {
        let mut free = self.free().max(0) as u64;
        for key in self.ranked(|it| it.is_arriving, |_| ()) {
            let member = self.member(key);
            let by = member.floor().saturating_sub(member.share).min(free);
            member.raise(by, now);
            free -= by;
        }
        for urge in [Urge::Stalling, Urge::Growing] {
            let mut lacking =
                self.sum(|it| it.lack(Urge::Stalling) + it.lack(urge) * u64::from(urge == Urge::Growing)) as u64;
            free -= if urge == Urge::Growing { (self.sum(|it| it.lack(Urge::Stalling)) as u64).min(free) } else { 0 };
            let wealth = |it: &Member| (it.share.saturating_sub(it.floor()) << 20) / u64::from(it.terms.weight.get());
            for key in self.ranked(|it| it.lack(urge) > 0 && it.takes_orders(), wealth) {
                let member = self.member(key);
                let (lack, bonus) = (member.lack(urge), free.saturating_sub(lacking) / 4);
                let by = (lack + bonus).min(free).min(member.most().saturating_sub(member.share));
                (by > 0).then(|| member.raise(by, now));
                (free, lacking) = (free - by, lacking.saturating_sub(lack));
            }
        }
    }

    /// Lowers the shares of these members, each to its `least` at most, until `wanted` is covered. Returns those that it has lowered.
    fn take(&mut self, keys: Vec<Key>, wanted: i64, least: impl Fn(Key, &Member) -> u64) -> Vec<Key> {
        let mut wanted = wanted.max(0) as u64;
        let lower = |&key: &Key| {
            let member = self.member(key);
            let by = member.share.saturating_sub(least(key, member).max(member.floor())).min(wanted);
            (member.share, wanted) = (member.share - by, wanted - by);
            // It has no guest yet that could hold any.
            member.held -= if member.is_arriving { by } else { 0 };
            by > 0
        };
        keys.into_iter().filter(lower).collect()
    }

    /// The cheapest first. Returns those that are to hibernate.
    fn make_room(&mut self, now: Instant) -> BTreeSet<Key> {
        // What guests have freed, and the cold pages that their monitors have evicted ahead of need.
        let spare = self.ranked(|it| it.is_calm(now), |it| Reverse(it.share.saturating_sub(it.need())));
        self.take(spare, self.deficit(), |_, it| it.need());

        let (mut deficit, mut sleepers) = (self.deficit(), BTreeSet::new());
        for key in self.ranked(|it| it.can_hibernate(now), |it| it.idle_since) {
            let member = self.member(key);
            if deficit > 0 {
                deficit -= *member.ordered.insert(member.share - member.floor()) as i64;
                member.note_cut(now, true);
                sleepers.insert(key);
            }
        }

        let fair = self.fair_shares();
        let owed = |(key, it): (&Key, &Member)| fair[key].saturating_sub(it.share) as i64;
        // A MiB that rounding has left over would go round and round.
        let owed = self.members.iter().map(owed).filter(|&mib| mib > 1).sum::<i64>() - self.free() - self.coming();
        self.take(self.ranked(Member::can_give, |it| (it.urge, Reverse(it.share))), owed, |key, _| fair[&key]);

        // A guest that runs well may have pages that it will not miss. If it does, it is spared for fifty times as long as it has stalled.
        let calm = self.ranked(|it| it.can_be_cut(now), |it| Reverse(it.share));
        for key in self.take(calm, self.deficit(), |_, it| it.share - it.share.div_ceil(8)) {
            self.member(key).note_cut(now, false);
        }
        sleepers
    }

    /// Each member that gets an order gets no other before that is [`Member::ordered`] no more.
    pub(crate) fn decide(&mut self, now: Instant) -> Vec<(Key, Order)> {
        self.give(now);
        let sleepers = if self.deficit() > 0 { self.make_room(now) } else { BTreeSet::new() };
        let order = |(&key, it): (&Key, &mut Member)| {
            let share = ByteSize::from_mib(it.share);
            if sleepers.contains(&key) {
                return Some((key, Order::Hibernate));
            }
            let is_due = !it.is_arriving && it.takes_orders() && it.reading()?.share != Some(share);
            is_due.then(|| it.ordered = Some(0)).map(|()| (key, Order::Share(share)))
        };
        self.members.iter_mut().filter_map(order).collect()
    }
}

#[cfg(test)]
#[path = "policy_tests.rs"]
mod tests;
