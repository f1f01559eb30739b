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

use anyhow::{Context, Result, bail, ensure};
use guest_mm::ByteSize;
use parking_lot::{Condvar, Mutex};

use member::{Member, Urge, mib};
pub use member::{Reading, Terms};
use policy::{Books, Key, Order};

/// The least time between two readings of a guest, and between two decisions.
const PACE: Duration = Duration::from_millis(10);
/// The pause after a guest has failed a call.
const RETRY: Duration = Duration::from_millis(200);
/// How long a new pool waits for an earlier one's guests, before it serves the others.
const ROLL_CALL: Duration = Duration::from_secs(2);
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
        self.books.observe(key, Instant::now(), None);
    }
}

impl<G: Guest> Pool<G> {
    /// `members` are those of an earlier pool. While one has not said what it holds, it is taken to hold all that the others do not.
    pub fn new(budget: ByteSize, members: Vec<(G, Terms)>) -> Result<Self> {
        let (start, next) = (Instant::now(), members.len() as Key);
        let entry = |(key, (guest, terms))| ((key, Arc::new(guest)), (key, Member::inherited(terms, start)));
        let (guests, members) = (1..).zip(members).map(entry).unzip();
        let state = State { books: Books::new(budget.mib(), members), guests, next, has_news: true, is_over: false };
        let pool = Self(Arc::new(Shared { state: state.into(), news: Condvar::new(), decided: Condvar::new() }));
        (1..=next).try_for_each(|key| pool.0.spawn("watcher", move |it| it.watch(key)))?;
        pool.0.news.wait_while_until(&mut pool.0.state.lock(), |it| it.books.has_unknown(), start + ROLL_CALL);
        pool.0.spawn("balancer", Shared::balance).map(|()| pool)
    }

    /// Changes the terms of the member that `is_meant`, and says whether there is one. It keeps what it holds.
    pub fn amend(&self, is_meant: impl Fn(&G) -> bool, change: impl FnOnce(&mut Terms)) -> Result<bool> {
        let mut state = self.0.state.lock();
        let Some(key) = state.guests.iter().find(|it| is_meant(it.1)).map(|it| *it.0) else { return Ok(false) };
        let (left, member) =
            (state.books.above_floors().max(0) as u64, state.books.members.get_mut(&key).expect("it is a guest"));
        let (most, mut terms) = (ByteSize::from_mib(member.floor() + left), member.terms);
        change(&mut terms);
        ensure!(
            terms.floor <= most,
            "the floor does not fit into the pool: the other floors, the monitors and the layers leave {most}"
        );
        member.terms = terms;
        self.0.tell(&mut state);
        Ok(true)
    }

    /// Makes room for `newcomers`, which must then start with these shares, and for as much of a layer of the size `room` as fits.
    /// They take the place of the members that they are `the_same` as, which must have ended.
    pub fn admit(
        &self,
        newcomers: Vec<(G, Terms)>,
        room: ByteSize,
        the_same: impl Fn(&G, &G) -> bool,
    ) -> Result<Admitted> {
        let (mut state, start) = (self.0.state.lock(), Instant::now());
        let is_replaced = |old: &G| newcomers.iter().any(|(new, _)| the_same(old, new));
        let replaced = Vec::from_iter(state.guests.iter().filter(|it| is_replaced(it.1)).map(|it| *it.0));
        replaced.into_iter().for_each(|key| state.remove(key));
        let (floors, overhead, left) = (state.books.floors(), state.books.overhead(), state.books.above_floors());
        let keys =
            Vec::from_iter(newcomers.into_iter().map(|(guest, terms)| state.add(guest, Member::new(terms, start))));
        let Ok(spare) = u64::try_from(state.books.above_floors()) else {
            let [needed, left, budget, floors] =
                [left - state.books.above_floors(), left.max(0), state.books.budget as i64, floors as i64]
                    .map(|it| ByteSize::from_mib(it as u64));
            keys.iter().for_each(|&key| state.remove(key));
            let layers = state.books.layers();
            bail!(
                "the floor does not fit into the pool: it takes {needed} with its monitor, and {left} of {budget} is left beside {floors} of \
                 other floors, {overhead} for their monitors and {layers} of shared layers"
            );
        };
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
                Ok(Some(reading)) => state.books.observe(key, Instant::now(), Some(reading)),
                Ok(None) => state.remove(key),
                Err(_) => {}
            }
            self.tell(&mut state);
            drop(state);
            std::thread::sleep(pause);
        }
    }
}
