//! What the pool knows of one guest. All of it is the host's measurement, and none the guest's word.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use guest_mm::{AddressSpace, ByteSize};

/// A guest stalls if it waits for more than one part in so many of the time.
const STALLING: u32 = 50;
/// It idles if it runs for less.
const IDLING: u32 = 20;
const IDLE_AFTER: Duration = Duration::from_millis(500);
/// So long after it has stalled or been given more, nothing but fairness takes from it.
const SETTLING: Duration = Duration::from_millis(200);
/// A stall within this time after a cut is that cut's fault.
const AFTERMATH: Duration = Duration::from_secs(1);
const LONGEST_RESPITE: Duration = Duration::from_secs(60);
const BETWEEN_HIBERNATIONS: Duration = Duration::from_secs(10);
/// In MiB: what a guest starts with, if others can spare that.
const FIRST_SHARE: u64 = 32;
const LEAST_GROWTH: u64 = 4;

/// What a guest joins with.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Its share is never lower.
    pub floor: ByteSize,
    /// Guests that all stall divide what is above their floors in proportion to this.
    pub weight: NonZeroU32,
    /// As in [`Reading`], until there is one.
    pub overhead: ByteSize,
}

#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// As the guest has it. `None` before it has started.
    pub share: Option<ByteSize>,
    /// The most that it may hold from here on.
    pub bound: ByteSize,
    /// The highest share that it has a use for.
    pub most: ByteSize,
    pub private: ByteSize,
    pub shared: ByteSize,
    pub cold: ByteSize,
    /// What it is about to prefetch.
    pub waking: ByteSize,
    /// What its monitor and the host's kernel hold for it, outside the share.
    pub overhead: ByteSize,
    /// The layers of memory that it keeps, each with its number. `None` while one is still being written.
    pub layers: Option<Vec<(u64, ByteSize)>>,
    /// Like the next two, since its start.
    pub stalled: Duration,
    pub shortages: u64,
    pub cpu: Duration,
    /// Its store fails, so it can give nothing up.
    pub is_stuck: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urge {
    None,
    /// It is losing pages that it does not miss yet, so it gets only what is free.
    Growing,
    Stalling,
}

/// Its amounts are in MiB.
pub(crate) struct Member {
    pub(crate) terms: Terms,
    pub(crate) share: u64,
    /// The share, or more until the guest is known to be down to that.
    pub(crate) held: u64,
    /// Kept for the layer of the fork that makes it.
    pub(crate) room: u64,
    pub(crate) want: u64,
    pub(crate) urge: Urge,
    /// Its first share is still being found.
    pub(crate) is_arriving: bool,
    /// It is an earlier pool's, and has yet to say what it holds.
    pub(crate) is_unknown: bool,
    /// What the order that is on its way should free.
    pub(crate) ordered: Option<u64>,
    pub(crate) latest: Option<(Instant, Reading)>,
    /// The processor time at the start of the present period.
    period: Option<(Instant, Duration)>,
    pub(crate) idle_since: Option<Instant>,
    settled_at: Instant,
    cut_at: Option<Instant>,
    spared_until: Instant,
    slept_at: Option<Instant>,
}

pub(crate) fn mib(size: ByteSize) -> u64 {
    size.bytes().div_ceil(ByteSize::from_mib(1).bytes())
}

impl Member {
    pub(crate) fn new(terms: Terms, now: Instant) -> Self {
        Self {
            terms,
            share: 0,
            held: 0,
            room: 0,
            want: FIRST_SHARE.max(mib(terms.floor)),
            urge: Urge::Stalling,
            is_arriving: true,
            is_unknown: false,
            ordered: None,
            latest: None,
            period: None,
            idle_since: None,
            settled_at: now,
            cut_at: None,
            spared_until: now,
            slept_at: None,
        }
    }

    pub(crate) fn inherited(terms: Terms, now: Instant) -> Self {
        let mut member = Self { urge: Urge::None, is_arriving: false, is_unknown: true, ..Self::new(terms, now) };
        member.raise(member.floor(), now);
        member
    }

    pub(crate) fn reading(&self) -> Option<&Reading> {
        self.latest.as_ref().map(|latest| &latest.1)
    }

    pub(crate) fn floor(&self) -> u64 {
        mib(self.terms.floor.max(AddressSpace::MIN_LIMIT))
    }

    pub(crate) fn most(&self) -> u64 {
        self.reading().map_or(u64::MAX, |it| mib(it.most)).max(self.floor())
    }

    pub(crate) fn overhead(&self) -> ByteSize {
        self.reading().map_or(self.terms.overhead, |it| it.overhead)
    }

    /// The share under which it would lose nothing, and could grow a little.
    pub(crate) fn need(&self) -> u64 {
        let used = self.reading().map_or(0, |it| it.private.bytes() + it.waking.bytes());
        mib(AddressSpace::limit_for(ByteSize::new(used + used / 32))).max(self.floor())
    }

    /// What it wants beyond its share, if it has that `urge`. A floor that has risen is as urgent as a stall.
    pub(crate) fn lack(&self, urge: Urge) -> u64 {
        let want = if self.urge == urge { self.want.min(self.most()) } else { 0 };
        want.max(if urge == Urge::Stalling { self.floor() } else { 0 }).saturating_sub(self.share)
    }

    pub(crate) fn takes_orders(&self) -> bool {
        self.is_arriving || self.ordered.is_none() && self.latest.is_some()
    }

    pub(crate) fn can_give(&self) -> bool {
        self.takes_orders() && self.reading().is_none_or(|it| !it.is_stuck) && self.share > self.floor()
    }

    pub(crate) fn is_calm(&self, now: Instant) -> bool {
        self.can_give() && !self.is_arriving && self.lack(Urge::Stalling) == 0 && now >= self.settled_at
    }

    /// Whether pages that it may be using can be taken on trial.
    pub(crate) fn can_be_cut(&self, now: Instant) -> bool {
        self.is_calm(now) && self.held == self.share && now >= self.spared_until
    }

    /// A floor is memory that a guest is to keep.
    pub(crate) fn can_hibernate(&self, now: Instant) -> bool {
        let is_worth_it = self.floor() == mib(AddressSpace::MIN_LIMIT) && self.need() > 2 * self.floor();
        let is_due = self.slept_at.is_none_or(|then| now >= then + BETWEEN_HIBERNATIONS);
        self.idle_since.is_some() && is_worth_it && is_due && self.can_be_cut(now)
    }

    pub(crate) fn raise(&mut self, by: u64, now: Instant) {
        self.share += by;
        (self.held, self.settled_at) = (self.held.max(self.share), now + SETTLING);
    }

    pub(crate) fn note_cut(&mut self, now: Instant, is_hibernation: bool) {
        self.cut_at = Some(now);
        self.slept_at = is_hibernation.then_some(now).or(self.slept_at);
    }

    pub(crate) fn observe(&mut self, now: Instant, reading: Reading) {
        if std::mem::take(&mut self.is_unknown) {
            self.share = reading.share.map_or(self.share, mib);
        }
        let bound = mib(reading.bound).max(self.share);
        let is_current = self.ordered.is_none() && reading.share.map(mib) == Some(self.share);
        self.held = if is_current { bound } else { self.held.max(bound) };
        self.room *= u64::from(reading.layers.is_none());

        let (since, cpu) = *self.period.get_or_insert((now, reading.cpu));
        if reading.cpu.saturating_sub(cpu) * IDLING > (now - since).max(IDLE_AFTER) {
            (self.period, self.idle_since) = (Some((now, reading.cpu)), None);
        } else if now - since >= IDLE_AFTER {
            (self.period, self.idle_since) = (Some((now, reading.cpu)), self.idle_since.or(Some(since)));
        }

        let is_waking = reading.waking > ByteSize::ZERO;
        let (then, before) = self.latest.replace((now, reading.clone())).unwrap_or_else(|| (now, reading.clone()));
        let price = reading.stalled.saturating_sub(before.stalled).saturating_mul(STALLING);
        if self.cut_at.is_some_and(|cut| then < cut + AFTERMATH) {
            self.spared_until = (self.spared_until.max(now) + price.min(LONGEST_RESPITE)).min(now + LONGEST_RESPITE);
        }
        // Shortages from before a raise say nothing of the new share.
        let is_short = reading.shortages > before.shortages && 4 * self.need() >= 3 * self.share;
        let growth = self.share.clamp(LEAST_GROWTH, FIRST_SHARE).max(self.share / 4);
        (self.urge, self.want) = match is_short {
            _ if is_waking => (Urge::Stalling, self.need()),
            // Only a share that holds all of it ends its pause.
            _ if reading.is_stuck => (Urge::Stalling, self.need() + LEAST_GROWTH),
            true if price > now - then => (Urge::Stalling, self.share + growth),
            true => (Urge::Growing, self.share + growth),
            false => (Urge::None, 0),
        };
        if self.urge == Urge::Stalling {
            self.settled_at = now + SETTLING;
        }
    }
}
