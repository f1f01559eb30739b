//! The connection is cut at each frame in turn. Then it comes back, or one side has been killed.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::scope;

use bellows_migration::{Migration, Mode, Phase, Security, Side};
use guest_mm::Paging;
use parking_lot::Mutex;

use crate::guest::{Machine, config, mib, space};
use crate::rig::{Abandoned, eventually, plan, receive, send};
use crate::wire::{Wire, message};

const SOURCE: usize = 0;
const DESTINATION: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Stayed,
    Moved,
    /// After one command.
    Settled(usize),
    /// The side that was killed had the only whole copy.
    Lost,
}

/// Cuts the wire in the place of the frame `step`, and at that moment kills the `victim`. `None` if there are fewer frames.
fn trial(mode: Mode, step: usize, victim: Option<usize>) -> Option<Fate> {
    let (mut machine, there) = (Machine::new(&config(4, Paging::Managed)), space(&config(4, Paging::Managed)));
    machine.pages.lock().write(&machine.space, mib(1, 2).iter().step_by(64), 1);
    let (folder, sides, expected) =
        (tempfile::tempdir().unwrap(), [Migration::outgoing(), Migration::incoming()], machine.expected());
    let (path, seen, count) = (folder.path().join("door"), Arc::new(Mutex::new(Vec::new())), AtomicUsize::new(0));
    let (listener, passed) = (UnixListener::bind(&path).unwrap(), seen.clone());
    let wire = Wire::new(&path, move |frame| {
        let place = count.fetch_add(1, SeqCst);
        passed.lock().extend((place < step).then(|| message(frame).to_owned()));
        place != step
    });
    let has_passed = |word: &str| seen.lock().iter().any(|message| message.contains(word));
    let mut settled = None;
    let runs = scope(|scope| {
        let source = scope.spawn(|| {
            send(&sides[SOURCE], (&wire.path, Security::Plain), plan(mode), &mut machine)
                .is_err_and(|error| !error.is::<Abandoned>())
        });
        let destination = scope.spawn(|| {
            let Ok(handover) = receive(&sides[DESTINATION], (listener, Security::Plain), &there) else { return false };
            handover.finish(&there).is_ok().then(|| expected.check(&there));
            handover.linger();
            true
        });
        let is_over = |side: usize| [&source, &destination][side].is_finished();
        eventually("the wire is cut", || wire.is_cut() || is_over(SOURCE) && is_over(DESTINATION));
        let was_cut = wire.is_cut();
        match victim {
            // The wire stays cut, so nothing that it does from here on is seen.
            Some(victim) => sides[victim].end(),
            None => wire.mend(),
        }
        for side in [SOURCE, DESTINATION].into_iter().filter(|&side| Some(side) != victim) {
            let is_stuck = || match sides[side].status().state {
                Phase::InDoubt | Phase::Interrupted => victim.is_some(),
                // It waits for another source, or for this one to hear the last word.
                Phase::Waiting | Phase::Done => side == DESTINATION,
                _ => false,
            };
            eventually("it has come to rest", || is_over(side) || is_stuck());
            // An operator, who knows what the other has done.
            let has_run_there = side == SOURCE && sides[DESTINATION].status().state == Phase::Done;
            if sides[side].status().state == Phase::InDoubt
                && sides[side].settle(if has_run_there { Side::There } else { Side::Here }).is_ok()
            {
                settled = Some(side);
                eventually("it has done so", || is_over(side) || sides[side].status().state == Phase::Done);
            }
            sides[side].end();
        }
        was_cut.then_some([source, destination].map(|side| side.join().unwrap()))
    })?;
    assert_eq!(runs[SOURCE], !machine.is_paused());
    let case = format!("{mode:?}, {victim:?} killed after {:#?}", seen.lock());
    let alive = [SOURCE, DESTINATION].map(|side| runs[side] && victim != Some(side));
    assert!(alive != [true; 2] && (victim.is_some() || runs != [true; 2]), "it runs on both: {case}");
    let fate = match (alive, settled) {
        ([false, false], _) => Fate::Lost,
        (_, Some(side)) => Fate::Settled(side),
        ([true, _], _) => Fate::Stayed,
        _ => Fate::Moved,
    };
    let has_lost_its_owner = match victim {
        None => false,
        Some(SOURCE) => !has_passed("State") || mode == Mode::PostCopy,
        _ => has_passed("Go"),
    };
    assert!(fate != Fate::Lost || has_lost_its_owner, "it is lost: {case}");
    // A source that is told to go on has made sure of that.
    assert!(
        fate != Fate::Stayed || !has_passed("Go") || victim.is_none(),
        "the source has gone back on its word: {case}"
    );
    Some(fate)
}

fn fates(mode: Mode, victim: Option<usize>) -> Vec<Fate> {
    let next = AtomicUsize::new(0);
    let work = || Vec::from_iter(std::iter::from_fn(|| trial(mode, next.fetch_add(1, SeqCst), victim)));
    let mut fates = scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()).concat());
    assert!(fates.len() >= 20, "there are only {} steps", fates.len());
    fates.sort();
    fates.dedup();
    fates
}

#[test]
fn i13_after_a_cut_at_any_frame_the_two_sides_agree_by_themselves() {
    for mode in [Mode::PreCopy, Mode::PostCopy] {
        assert_eq!(fates(mode, None), [Fate::Stayed, Fate::Moved]);
    }
}

#[test]
fn i13_a_source_that_is_killed_at_any_frame_leaves_the_guest_with_a_destination_that_has_all_of_it() {
    assert_eq!(fates(Mode::PreCopy, Some(SOURCE)), [Fate::Moved, Fate::Settled(DESTINATION), Fate::Lost]);
    assert!(fates(Mode::PostCopy, Some(SOURCE)).contains(&Fate::Lost));
}

#[test]
fn i13_a_destination_that_is_killed_at_any_frame_before_it_runs_the_guest_leaves_that_with_the_source() {
    for mode in [Mode::PreCopy, Mode::PostCopy] {
        assert_eq!(fates(mode, Some(DESTINATION)), [Fate::Stayed, Fate::Settled(SOURCE), Fate::Lost]);
    }
}
