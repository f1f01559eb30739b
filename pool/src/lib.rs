//! Keeps many guests within one memory budget, by moving their limits.
//!
//! A pool holds no guest's data, and is on no fault's path. Each guest enforces its own *share*, so it goes on within that when the pool has gone.
//!
//! Threads: one watches each guest, one decides, and one carries out each order. So a guest that does not answer holds up no other.
//! Lock order: nothing is taken, and no guest is called, under the one lock.
//!
//! This package serves the `bellows` command, and promises no stable API.

#![expect(missing_docs, reason = "it is internal, so comments are left for what a name cannot say")]

mod member;
mod policy;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use guest_mm::ByteSize;
use parking_lot::{Condvar, Mutex};

use member::{Member, Urge, mib};
pub use member::{Reading, Terms};
use policy::{Books, Key, Order};

/// The least time between two readings of a guest, and between two decisions.
const PACE: Duration = Duration::from_millis(10);
/// The pause after a guest has failed a call.
const RETRY: Duration = Duration::from_millis(200);
/// How long a newcomer waits for more than its floor, and for that.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];

/// A pool's way to a guest.
pub trait Guest: Send + Sync + 'static {
    /// With `waits` it answers once the guest is short of memory, or after a second or more. `None` if the guest has left.
    fn read(&self, waits: bool) -> Result<Option<Reading>>;
    fn set_share(&self, share: ByteSize) -> Result<()>;
    fn hibernate(&self) -> Result<()>;
}

struct State<G> {
    books: Books,
    guests: BTreeMap<Key, Arc<G>>,
    next: Key,
    has_news: bool,
    is_over: bool,
}

struct Shared<G> {
    state: Mutex<State<G>>,
    news: Condvar,
    decided: Condvar,
}

/// Dropping it leaves each guest with its last share.
pub struct Pool<G>(Arc<Shared<G>>);

/// A guest as the pool sees it.
pub struct Standing<G> {
    pub guest: Arc<G>,
    pub terms: Terms,
    pub share: ByteSize,
    pub reading: Option<Reading>,
}

pub struct Survey<G> {
    pub budget: ByteSize,
    pub layers: ByteSize,
    pub overhead: ByteSize,
    /// In no guest's share.
    pub free: ByteSize,
    pub guests: Vec<Standing<G>>,
}

/// What newcomers may take.
pub struct Admitted {
    pub shares: Vec<ByteSize>,
    /// For their fork's new layer.
    pub room: ByteSize,
}

impl<G> State<G> {
    fn add(&mut self, guest: G, member: Member) -> Key {
        self.next += 1;
        self.guests.insert(self.next, guest.into());
        self.books.members.insert(self.next, member);
        self.next
    }

    fn remove(&mut self, key: Key) {
        self.guests.remove(&key);
        self.books.members.remove(&key);
    }
}

impl<G: Guest> Pool<G> {
    /// `members` are those of an earlier pool. No share changes before each has been asked for its own.
    pub fn new(budget: ByteSize, members: Vec<(G, Terms)>) -> Result<Self> {
        let books = Books { budget: budget.mib(), members: BTreeMap::new() };
        let mut state = State { books, guests: BTreeMap::new(), next: 0, has_news: true, is_over: false };
        let even = budget.mib() / members.len().max(1) as u64;
        let ask = |(guest, _): &(G, Terms)| guest.read(false);
        let readings: Vec<_> = std::thread::scope(|scope| {
            let threads = Vec::from_iter(members.iter().map(|it| (it, Builder::new().spawn_scoped(scope, || ask(it)))));
            let answer = |(it, thread): (_, Result<std::thread::ScopedJoinHandle<'_, _>, _>)| {
                thread.map_or_else(|_| ask(it), |thread| thread.join().expect("no reading panics"))
            };
            threads.into_iter().map(answer).collect()
        });
        for ((guest, terms), reading) in members.into_iter().zip(readings).filter(|it| !matches!(it.1, Ok(None))) {
            let (mut member, reading) = (Member::new(terms, Instant::now()), reading.ok().flatten());
            // One that does not answer is taken for an average one meanwhile.
            let share = reading.as_ref().and_then(|it| it.share).map_or(even, mib).max(member.floor());
            (member.share, member.held, member.urge, member.is_arriving) = (share, share, Urge::None, false);
            reading.into_iter().for_each(|reading| member.observe(Instant::now(), reading));
            state.add(guest, member);
        }
        let keys = Vec::from_iter(state.guests.keys().copied());
        let pool = Self(Arc::new(Shared { state: state.into(), news: Condvar::new(), decided: Condvar::new() }));
        pool.0.spawn("balancer", Shared::balance)?;
        keys.into_iter().try_for_each(|key| pool.0.spawn("watcher", move |it| it.watch(key))).map(|()| pool)
    }

    /// Makes room for `newcomers`, which must then start with these shares, and for as much of a layer of the size `room` as fits.
    /// They take the place of the members that they are `the_same` as.
    pub fn admit(
        &self,
        newcomers: Vec<(G, Terms)>,
        room: ByteSize,
        the_same: impl Fn(&G, &G) -> bool,
    ) -> Result<Admitted> {
        let (mut state, start) = (self.0.state.lock(), Instant::now());
        let is_replaced = |old: &G| newcomers.iter().any(|(new, _)| the_same(old, new));
        let replaced = Vec::from_iter(state.guests.iter().filter(|it| is_replaced(it.1)).map(|it| *it.0));
        let replaced = Vec::from_iter(replaced.into_iter().filter_map(|key| state.books.members.remove_entry(&key)));
        let (floors, overhead, left) = (state.books.floors(), state.books.overhead(), state.books.above_floors());
        let keys =
            Vec::from_iter(newcomers.into_iter().map(|(guest, terms)| state.add(guest, Member::new(terms, start))));
        let Ok(spare) = u64::try_from(state.books.above_floors()) else {
            let [needed, left, budget, floors] =
                [left - state.books.above_floors(), left.max(0), state.books.budget as i64, floors as i64]
                    .map(|it| ByteSize::from_mib(it as u64));
            keys.iter().for_each(|&key| state.remove(key));
            let layers = state.books.layers();
            state.books.members.extend(replaced);
            bail!(
                "the floor does not fit into the pool: it takes {needed} with its monitor, and {left} of {budget} is left beside {floors} of \
                 other floors, {overhead} for their monitors and {layers} of shared layers"
            );
        };
        replaced.into_iter().for_each(|(key, _)| state.remove(key));
        let room = mib(room).min(spare);
        keys.first().and_then(|key| state.books.members.get_mut(key)).into_iter().for_each(|first| first.room = room);

        let has_arrived = |books: &Books, key: &Key| {
            let is_content =
                |it: &Member| it.share >= it.want || it.share >= it.floor() && start.elapsed() > PATIENCE[0];
            books.members.get(key).is_some_and(is_content)
        };
        while state.books.free() < 0 || !keys.iter().all(|key| has_arrived(&state.books, key)) {
            if start.elapsed() > PATIENCE[1] {
                keys.iter().for_each(|&key| state.remove(key));
                bail!("the pool's guests have not made room within {:?}: see whether one is stalled", PATIENCE[1]);
            }
            self.0.tell(&mut state);
            self.0.decided.wait_for(&mut state, RETRY);
        }
        let mut shares = Vec::new();
        for key in keys {
            let member = state.books.members.get_mut(&key).expect("it has arrived");
            (member.is_arriving, member.urge) = (false, Urge::None);
            shares.push(ByteSize::from_mib(member.share));
            self.0.spawn("watcher", move |it| it.watch(key)).inspect_err(|_| state.remove(key))?;
        }
        Ok(Admitted { shares, room: ByteSize::from_mib(room) })
    }

    pub fn survey(&self) -> Survey<G> {
        let State { books, guests, .. } = &*self.0.state.lock();
        let standing = |(key, member): (&Key, &Member)| Standing {
            guest: guests[key].clone(),
            terms: member.terms,
            share: ByteSize::from_mib(member.share),
            reading: member.reading().cloned(),
        };
        let [budget, free] = [books.budget, books.free().max(0) as u64].map(ByteSize::from_mib);
        let guests = books.members.iter().map(standing).collect();
        Survey { budget, layers: books.layers(), overhead: books.overhead(), free, guests }
    }
}

impl<G> Drop for Pool<G> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        (state.is_over, state.guests, state.books.members) = (true, BTreeMap::new(), BTreeMap::new());
        self.0.news.notify_one();
    }
}

impl<G: Guest> Shared<G> {
    fn spawn(self: &Arc<Self>, name: &str, body: impl FnOnce(&Arc<Self>) + Send + 'static) -> Result<()> {
        let this = self.clone();
        Builder::new().name(name.into()).spawn(move || body(&this)).map(drop).context("the pool cannot start a thread")
    }

    fn tell(&self, state: &mut State<G>) {
        state.has_news = true;
        self.news.notify_one();
    }

    fn balance(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !state.is_over {
            state.has_news = false;
            for (key, order) in state.books.decide(Instant::now()) {
                let guest = state.guests[&key].clone();
                if self.spawn("order", move |it| it.carry_out(key, &guest, order)).is_err() {
                    state.books.members.entry(key).and_modify(|member| member.ordered = None);
                }
            }
            self.decided.notify_all();
            parking_lot::MutexGuard::unlocked(&mut state, || std::thread::sleep(PACE / 2));
            // Time alone may let a guest be asked for more.
            let nap = if state.books.deficit() > 0 { RETRY / 4 } else { Duration::MAX };
            self.news.wait_while_for(&mut state, |state| !state.has_news && !state.is_over, nap);
        }
    }

    fn carry_out(&self, key: Key, guest: &G, order: Order) {
        let done = match order {
            Order::Share(share) => guest.set_share(share),
            Order::Hibernate => guest.hibernate(),
        };
        let reading = done.and_then(|()| guest.read(false)).inspect_err(|_| std::thread::sleep(RETRY));
        let mut state = self.state.lock();
        state.books.members.entry(key).and_modify(|member| {
            member.ordered = None;
            reading.into_iter().flatten().for_each(|reading| member.observe(Instant::now(), reading));
        });
        self.tell(&mut state);
    }

    /// Until the guest has left.
    fn watch(&self, key: Key) {
        let next = || {
            let state = self.state.lock();
            let member = state.books.members.get(&key)?;
            let is_stuck = member.reading().is_some_and(|it| it.is_stuck);
            Some((state.guests[&key].clone(), member.latest.is_some() && (member.held == member.share || is_stuck)))
        };
        while let Some((guest, waits)) = next() {
            let reading = guest.read(waits);
            let (pause, mut state) = (if reading.is_ok() { PACE } else { RETRY }, self.state.lock());
            match reading {
                Ok(Some(reading)) => {
                    _ = state.books.members.entry(key).and_modify(|it| it.observe(Instant::now(), reading))
                }
                Ok(None) => state.remove(key),
                Err(_) => {}
            }
            self.tell(&mut state);
            drop(state);
            std::thread::sleep(pause);
        }
    }
}
