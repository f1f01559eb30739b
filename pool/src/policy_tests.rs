//! The policy against guests that are played in steps of 10 ms.

use std::time::Duration;

use guest_mm::AddressSpace;

use super::*;
use crate::Terms;

const STEP: Duration = Duration::from_millis(10);
/// In MiB a step.
const SPEED: u64 = 4;

#[derive(Default)]
struct Played {
    /// What it works on, in MiB. Without any it idles.
    hot: u64,
    reading: Reading,
    hibernations: u32,
}

impl Played {
    fn step(&mut self) {
        let reading = &mut self.reading;
        let (share, private) = (reading.share.unwrap(), reading.private.mib());
        let fits = |mib| AddressSpace::limit_for(ByteSize::from_mib(mib)) <= share;
        let next = match private {
            _ if !fits(private) && !reading.is_stuck => {
                (private.saturating_sub(SPEED)..private).rfind(|&it| fits(it)).unwrap_or(private.saturating_sub(SPEED))
            }
            _ => (private..=self.hot.min(private + SPEED)).rfind(|&it| fits(it)).unwrap_or(private),
        };
        let is_short = next < self.hot && !fits(next + 1);
        reading.shortages += u64::from(is_short || next < private);
        reading.stalled += STEP / 2 * u32::from(is_short);
        reading.cpu += STEP * u32::from(self.hot > 0);
        reading.private = ByteSize::from_mib(next);
        reading.bound = if fits(next) { share } else { reading.bound.min(AddressSpace::limit_for(reading.private)) };
    }
}

struct Stage {
    books: Books,
    guests: Vec<Played>,
    now: Instant,
}

impl Stage {
    /// Each guest has a floor and a weight.
    fn new(budget: u64, guests: &[(u64, u32)]) -> Self {
        let (mut books, now) = (Books::new(budget, BTreeMap::new()), Instant::now());
        for (key, &(floor, weight)) in (0..).zip(guests) {
            let terms = Terms {
                floor: ByteSize::from_mib(floor),
                weight: weight.try_into().unwrap(),
                overhead: ByteSize::ZERO,
            };
            books.members.insert(key, Member::new(terms, now));
        }
        books.decide(now);
        let start = |member: &mut Member| {
            let (share, most) = (ByteSize::from_mib(member.share), ByteSize::from_mib(1 << 20));
            member.is_arriving = false;
            Played {
                reading: Reading { share: Some(share), bound: share, most, ..Reading::default() },
                ..Played::default()
            }
        };
        Self { guests: books.members.values_mut().map(start).collect(), books, now }
    }

    fn play(&mut self, hot: &[u64], seconds: u32) -> Vec<u64> {
        self.guests.iter_mut().zip(hot).for_each(|(guest, &hot)| guest.hot = hot);
        for _ in 0..seconds {
            self.step_for(1);
            assert!(self.books.members.values().all(|it| it.share >= it.floor()));
        }
        self.guests.iter().map(|it| it.reading.private.mib()).collect()
    }

    fn step_for(&mut self, seconds: u32) {
        for _ in 0..100 * seconds {
            self.now += STEP;
            for (guest, member) in self.guests.iter_mut().zip(self.books.members.values_mut()) {
                guest.step();
                member.ordered = None;
                member.observe(self.now, guest.reading.clone());
            }
            for (key, order) in self.books.decide(self.now) {
                let Played { reading, hibernations, .. } = &mut self.guests[key as usize];
                match order {
                    Order::Share(share) => (reading.share, reading.bound) = (Some(share), reading.bound.max(share)),
                    Order::Hibernate => (reading.private, *hibernations) = (ByteSize::ZERO, *hibernations + 1),
                }
            }
            assert!(self.guests.iter().map(|it| it.reading.bound.mib()).sum::<u64>() <= self.books.budget);
        }
    }
}

#[test]
fn memory_follows_the_need_and_an_idle_guest_goes_whole_only_when_that_is_needed() {
    let mut stage = Stage::new(512, &[(0, 1), (0, 1)]);
    assert_eq!(stage.play(&[400, 0], 3), [400, 0]);
    assert_eq!((stage.play(&[0, 40], 3), stage.guests[0].hibernations), (vec![400, 40], 0));
    assert_eq!((stage.play(&[0, 400], 3), stage.guests[0].hibernations), (vec![0, 400], 1));
    assert_eq!(stage.play(&[400, 20], 5)[0], 400);
}

#[test]
fn guests_that_all_stall_divide_by_weight_above_their_floors() {
    let mut stage = Stage::new(1000, &[(200, 1), (0, 1), (0, 2)]);
    stage.play(&[0, 9999, 0], 5);
    stage.play(&[9999; 3], 5);
    let shares = stage.books.members.values().zip([399, 201, 400]);
    assert!(
        shares.clone().all(|(it, fair)| it.share.abs_diff(fair) <= 2),
        "{:?}",
        Vec::from_iter(shares.map(|it| it.0.share))
    );
}

#[test]
fn a_guest_that_never_has_enough_costs_a_modest_one_next_to_nothing() {
    let mut stage = Stage::new(1000, &[(0, 1), (0, 1)]);
    stage.play(&[300, 0], 2);
    let before = stage.guests[0].reading.stalled;
    assert!(stage.play(&[300, 9999], 100)[1] > 600);
    assert!(stage.guests[0].reading.stalled - before <= Duration::from_secs(2));
}

#[test]
fn a_guest_whose_store_fails_keeps_what_it_has_and_holds_up_no_other() {
    let mut stage = Stage::new(600, &[(0, 1); 3]);
    stage.play(&[250, 250, 0], 3);
    stage.guests[0].reading.is_stuck = true;
    assert_eq!(stage.play(&[0, 0, 250], 4), [250, 0, 250]);
}

#[test]
fn i13_a_guest_that_its_store_has_paused_gets_what_is_free() {
    let mut stage = Stage::new(600, &[(0, 1); 2]);
    stage.play(&[400, 0], 3);
    let member = stage.books.member(0);
    (member.share, stage.guests[0].reading.is_stuck) = (20, true);
    stage.play(&[0, 0], 1);
    assert!(stage.guests[0].reading.share >= Some(AddressSpace::limit_for(ByteSize::from_mib(400))));
}

#[test]
fn i7_a_later_pool_gives_away_nothing_that_a_silent_guest_may_hold() {
    let (mut stage, now) = (Stage::new(600, &[(0, 1); 3]), Instant::now());
    stage.play(&[100, 50, 300], 3);
    let before = Vec::from_iter(stage.books.members.values().map(|it| it.share));
    let inherited = stage.books.members.iter().map(|(&key, it)| (key, Member::inherited(it.terms, now)));
    stage.books = Books::new(600, inherited.collect());
    let silent = stage.guests.pop().unwrap();
    (0..).zip(&stage.guests).for_each(|(key, it)| stage.books.observe(key, stage.now, Some(it.reading.clone())));
    // The others still trade.
    assert!(stage.play(&[0, 9999], 5)[1] > 130);
    assert!(stage.books.sum(|it| it.held) as u64 - 2 <= before[0] + before[1]);
    stage.books.observe(2, stage.now, Some(silent.reading));
    assert!(stage.books.members[&2].share == before[2] && stage.books.free() >= 0 && stage.books.unaccounted == 0);
}

#[test]
fn a_floor_that_rises_is_met_from_what_others_give_up() {
    let mut stage = Stage::new(600, &[(0, 1); 2]);
    stage.play(&[9999, 0], 3);
    stage.books.member(1).terms.floor = ByteSize::from_mib(400);
    stage.step_for(2);
    assert!(stage.books.members[&1].share >= 400);
}

#[test]
fn i7_no_change_of_needs_takes_the_guests_past_the_budget_or_one_below_its_floor() {
    let mut dice = fastrand::Rng::with_seed(1);
    let mut stage = Stage::new(700, &[(0, 1), (100, 1), (0, 5), (30, 2), (0, 1), (0, 1)]);
    for _ in 0..60 {
        stage.play(&[(); 6].map(|()| dice.u64(..3) * dice.u64(..300)), 1);
    }
    assert!(stage.play(&[60; 6], 5).iter().all(|&private| private >= 60));
}

#[test]
fn a_layer_counts_once() {
    let mut stage = Stage::new(512, &[(0, 1); 3]);
    for (guest, own) in stage.guests.iter_mut().zip([2, 2, 3]) {
        guest.reading.layers = Some(vec![(1, ByteSize::from_mib(100)), (own, ByteSize::from_mib(10))]);
    }
    stage.play(&[9999; 3], 3);
    assert_eq!(stage.books.members.values().map(|it| it.share).sum::<u64>(), 512 - 120);
}
