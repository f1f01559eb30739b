//! Every order of the hand-over's events, with words that are lost or late, sides that are killed, and an operator who
//! decides once.

use std::collections::{BTreeMap, BTreeSet};

use crate::Side;
use crate::custody::{Custody, Event};
use crate::message::Word;

const SOURCE: usize = 0;
const DESTINATION: usize = 1;

type Rules = fn(Custody, Event) -> Custody;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct World {
    custody: [Custody; 2],
    is_alive: [bool; 2],
    /// What each has ever said. Any of it may arrive, at any time and more than once, or never.
    said: [BTreeSet<Word>; 2],
    /// Whether each has run the guest since the last pause.
    has_run: [bool; 2],
}

impl World {
    fn with(&self, side: usize, event: Event, rules: Rules) -> Self {
        let mut next = self.clone();
        next.custody[side] = rules(self.custody[side], event);
        next.has_run[side] |= matches!(next.custody[side], Custody::Kept | Custody::Taken);
        next.said[side].extend(next.custody[side].word(0));
        next
    }

    fn living(&self) -> impl Iterator<Item = usize> {
        [SOURCE, DESTINATION].into_iter().filter(|&side| self.is_alive[side])
    }

    /// The steps that two monitors take by themselves, once they can reach each other.
    fn progress(&self, rules: Rules) -> Vec<Self> {
        let events = |side: usize| {
            let heard = self.said[1 - side].iter().copied().map(Event::Heard);
            heard.chain([Event::Built, Event::Trouble]).map(move |event| self.with(side, event, rules))
        };
        self.living().flat_map(events).collect()
    }

    /// The manual's advice: a side may be told `Here` once the other has ended without running the guest, and `There` if the other runs it.
    fn commands(&self, rules: Rules) -> Vec<Self> {
        let command = |side: usize| match (self.is_alive[1 - side], self.has_run[1 - side]) {
            (_, true) => Some(Side::There),
            (false, false) => Some(Side::Here),
            (true, false) => None,
        };
        self.living().filter_map(|side| Some(self.with(side, Event::Told(command(side)?), rules))).collect()
    }

    fn kills(&self) -> Vec<Self> {
        let kill = |side| Self { is_alive: [0, 1].map(|it| self.is_alive[it] && it != side), ..self.clone() };
        self.living().map(kill).collect()
    }

    /// Whether a monitor that lives has the guest, running or not.
    fn is_whole(&self) -> bool {
        self.living()
            .any(|side| !matches!(self.custody[side], Custody::Released | Custody::Receiving | Custody::Dropped))
    }
}

fn reachable(start: World, steps: impl Fn(&World) -> Vec<World>) -> BTreeSet<World> {
    let (mut seen, mut fresh) = (BTreeSet::from([start.clone()]), vec![start]);
    while let Some(world) = fresh.pop() {
        fresh.extend(steps(&world).into_iter().filter(|next| seen.insert(next.clone())));
    }
    seen
}

/// The first promise that some order breaks.
fn check(rules: Rules) -> Result<BTreeSet<World>, (&'static str, World)> {
    let custody = [Custody::Sending, Custody::Receiving];
    let start = World { custody, is_alive: [true; 2], said: Default::default(), has_run: [false; 2] };
    let all = reachable(start, |world| [world.progress(rules), world.commands(rules), world.kills()].concat());
    for world in &all {
        let demand = |promise, holds: bool| holds.then_some(()).ok_or((promise, world.clone()));
        let runs = |world: &World| world.has_run.contains(&true);
        demand("it never runs on both", world.has_run != [true; 2])?;
        let has_lost_its_owner = !world.is_alive[SOURCE] && !world.said[DESTINATION].contains(&Word::Ready)
            || [SOURCE, DESTINATION].into_iter().any(|side| world.has_run[side] && !world.is_alive[side]);
        demand("it is never lost", world.is_whole() || has_lost_its_owner || world.living().count() == 0)?;
        if world.is_alive == [true; 2] {
            demand("two that meet need nobody", reachable(world.clone(), |it| it.progress(rules)).iter().any(runs))?;
        } else if world.is_whole() {
            let steps = |it: &World| [it.progress(rules), it.commands(rules)].concat();
            demand("one command is enough", reachable(world.clone(), steps).iter().any(runs))?;
        }
    }
    Ok(all)
}

#[test]
fn i13_the_guest_never_runs_on_both_sides_and_is_never_lost() {
    let mut pairs = BTreeMap::<_, usize>::new();
    check(Custody::after).unwrap().iter().for_each(|world| *pairs.entry(world.custody).or_default() += 1);
    for pair in
        [[Custody::Promised, Custody::Ready], [Custody::Kept, Custody::Ready], [Custody::Released, Custody::Taken]]
    {
        assert!(pairs.contains_key(&pair), "{pair:?} was never reached");
    }
}

#[test]
fn the_model_catches_a_side_that_decides_on_a_silence() {
    let mistakes: [(Rules, _); 3] = [
        (
            |it, event| {
                if (it, event) == (Custody::Promised, Event::Trouble) { Custody::Kept } else { it.after(event) }
            },
            "it never runs on both",
        ),
        (
            |it, event| if (it, event) == (Custody::Ready, Event::Trouble) { Custody::Taken } else { it.after(event) },
            "it never runs on both",
        ),
        (
            |it, event| {
                if (it, event) == (Custody::Ready, Event::Trouble) { Custody::Dropped } else { it.after(event) }
            },
            "it is never lost",
        ),
    ];
    for (rules, promise) in mistakes {
        assert_eq!(check(rules).map(drop).map_err(|broken| broken.0), Err(promise));
    }
}
