//! What arrives, and what is not sent.

use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::scope;
use std::time::Duration;

use bellows_migration::{Migration, Mode, Phase, Plan, Security};
use guest_mm::{AddressSpace, ArenaId, ByteSize, Pace, Paging, Stock};

use crate::guest::{HOTPLUG, Machine, config, mib, space};
use crate::rig::{eventually, migrate, migrate_with, plan, receive, send};
use crate::wire::{Wire, message};

const SIZE: u64 = 32;

fn limit(space: &AddressSpace, mib: Option<u64>) {
    let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    space.attach_cold_store(file, |stall| panic!("{stall:?}")).unwrap();
    space.set_limit(mib.map(ByteSize::from_mib)).unwrap();
}

/// Does `work` while the guest takes random steps.
fn running<T>(machine: &mut Machine, seed: u64, work: impl FnOnce(&mut Machine) -> T) -> T {
    let (space, pages, is_braked, is_over) =
        (machine.space.clone(), machine.pages.clone(), machine.is_braked.clone(), AtomicBool::new(false));
    let mut dice = fastrand::Rng::with_seed(seed);
    (0..200).for_each(|_| pages.lock().step(&space, SIZE, &mut dice));
    scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let mut pages = pages.lock();
                let runs = !pages.is_paused && !is_braked.load(Relaxed);
                runs.then(|| pages.step(&space, SIZE, &mut dice));
                parking_lot::MutexGuard::unlock_fair(pages);
                (!runs).then(|| std::thread::sleep(Duration::from_millis(1)));
            }
        });
        struct Ending<'a>(&'a AtomicBool);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let _ending = Ending(&is_over);
        work(machine)
    })
}

#[test]
fn i1_pre_copy_brings_every_page_while_the_guest_writes_balloons_plugs_and_is_evicted() {
    let ways =
        [(Paging::Managed, Paging::Managed), (Paging::Kernel, Paging::Managed), (Paging::Managed, Paging::Kernel)];
    for (seed, (from, to)) in (0..12).zip(ways.into_iter().cycle()) {
        let (mut machine, there) = (Machine::new(&config(SIZE, from)), space(&config(SIZE, to)));
        (seed % 2 == 1 && from == Paging::Managed).then(|| limit(&machine.space, Some(20)));
        (seed % 4 == 3 && to == Paging::Managed).then(|| limit(&there, Some(20)));
        let status = running(&mut machine, seed, |machine| migrate(plan(Mode::PreCopy), machine, &there, || ()));
        assert_eq!((status.state, there.outline()), (Phase::Done, machine.space.outline()), "seed {seed}");
        machine.expected().check(&there);
        assert_eq!(there.audit().unwrap(), None);
    }
}

#[test]
fn i1_post_copy_brings_every_page_while_the_guest_does_the_same_at_the_destination() {
    for seed in 0..12 {
        let (mut machine, there) =
            (Machine::new(&config(SIZE, Paging::Managed)), space(&config(SIZE, Paging::Managed)));
        (seed % 2 == 1).then(|| [&machine.space, &there].map(|space| limit(space, Some(20))));
        let mut dice = fastrand::Rng::with_seed(seed);
        (0..300).for_each(|_| machine.pages.lock().step(&machine.space, SIZE, &mut dice));
        let (mut pages, plan) =
            (machine.expected(), Plan { express_streams: seed as usize % 3, ..plan(Mode::PostCopy) });
        let status = migrate(plan, &mut machine, &there, || (0..100).for_each(|_| pages.step(&there, SIZE, &mut dice)));
        assert_eq!((status.state, status.remaining_bytes), (Phase::Done, 0));
        drop(machine);
        pages.check(&there);
        assert_eq!(there.audit().unwrap(), None);
    }
}

#[test]
fn i12_what_the_destination_has_is_not_sent_and_damage_to_that_only_saves_less() {
    for (mode, is_compressed) in [Mode::PreCopy, Mode::PostCopy].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let settings = config(SIZE, Paging::Managed);
        let (mut machine, there, file) = (Machine::new(&settings), space(&settings), tempfile::tempfile().unwrap());
        let (space, mut pages) = (machine.space.clone(), machine.pages.lock());
        pages.write(&space, mib(0, 16).iter(), 1);
        let capture = space.capture(Pace::Paused).unwrap();
        let saved = if is_compressed { capture.write_compressed(&file, drop) } else { capture.write(&file, drop) };
        pages.write(&space, mib(0, 4).iter().step_by(4).chain(mib(20, 2).iter()), 2);
        pages.write(&space, mib(6, 1).iter(), 0);
        drop(pages);
        // One page has changed, and the last block cannot be read.
        (!is_compressed).then(|| file.write_all_at(b"wrong", 9 << 20).and_then(|()| file.set_len(15 << 20)).unwrap());
        let mut stock = Stock::default();
        stock.add_below(file, saved.unwrap().into(), &settings.regions).unwrap();

        let expected = machine.expected();
        let status = migrate_with(Some(stock), plan(mode), &mut machine, &there, || ());
        assert_eq!(status.memory_bytes, (3 << 20) + if is_compressed { 0 } else { (2 << 20) + 4096 }, "{mode:?}");
        expected.check(&there);
    }
}

#[test]
fn only_data_is_sent_and_no_cold_page_is_woken() {
    for mode in [Mode::PreCopy, Mode::PostCopy] {
        let (mut machine, there) =
            (Machine::new(&config(SIZE, Paging::Managed)), space(&config(SIZE, Paging::Managed)));
        let (space, mut pages) = (machine.space.clone(), machine.pages.lock());
        space.arena(ArenaId(0)).plug(mib(HOTPLUG, 8)).unwrap();
        pages.write(&space, mib(0, 20).iter().chain(mib(HOTPLUG, 8).iter()), 1);
        pages.write(&space, mib(0, 3).iter(), 0);
        pages.inflate(&space, mib(4, 4).iter().step_by(2).chain(mib(8, 2).iter()).collect());
        space.arena(ArenaId(0)).discard(&[mib(11, 1)]).unwrap();
        pages.write(&space, mib(11, 1).iter(), 0);
        pages.unplug(&space, mib(HOTPLUG + 2, 6));
        limit(&space, None);
        space.evict_all(drop).unwrap();
        // These have been given back, and not yet discarded.
        pages.write(&space, mib(24, 2).iter(), 2);
        pages.inflate(&space, mib(24, 2).iter().collect());
        drop(pages);

        let status = migrate(plan(mode), &mut machine, &there, || ());
        assert_eq!(ByteSize::new(status.memory_bytes), ByteSize::from_mib(20 - 3 - 2 - 2 - 1 + 2));
        space.reclaim().unwrap();
        assert_eq!(
            (space.host_resident().unwrap(), there.host_resident().unwrap()),
            (ByteSize::ZERO, ByteSize::from_mib(14))
        );
        machine.expected().check(&there);
    }
}

/// A source and a destination with a wire between them. `work` gets the two migrations once both have begun.
fn over_a_wire(
    (machine, plan): (&mut Machine, Plan),
    judge: impl Fn(&mut Vec<u8>) -> bool + Send + Sync + 'static,
    work: impl FnOnce([&Migration; 2], &Wire, &AddressSpace) + Send,
) -> [Result<(), String>; 2] {
    let (folder, there) = (tempfile::tempdir().unwrap(), space(&config(SIZE, Paging::Managed)));
    let (path, outgoing, incoming) = (folder.path().join("door"), Migration::outgoing(), Migration::incoming());
    let (listener, wire) = (UnixListener::bind(&path).unwrap(), Wire::new(&path, judge));
    let finish = |handover: bellows_migration::Handover| handover.finish(&there).map(|()| handover.linger());
    let results = scope(|scope| {
        let receiver = scope.spawn(|| receive(&incoming, (listener, Security::Plain), &there).and_then(finish));
        scope.spawn(|| work([&outgoing, &incoming], &wire, &there));
        [send(&outgoing, (&wire.path, Security::Plain), plan, machine), receiver.join().unwrap()]
    });
    results[1].is_ok().then(|| machine.expected().check(&there));
    results.map(|result| result.map_err(|error| format!("{error:#}")))
}

fn filled() -> Machine {
    let machine = Machine::new(&config(SIZE, Paging::Managed));
    machine.pages.lock().write(&machine.space, mib(0, SIZE).iter(), 1);
    machine
}

fn is_a_parcel(frame: &[u8]) -> bool {
    message(frame).contains("Parcel")
}

#[test]
fn i12_a_damaged_block_ends_the_migration_and_both_sides_say_so() {
    let (mut machine, count) = (filled(), AtomicUsize::new(0));
    let damage = move |frame: &mut Vec<u8>| {
        let middle = frame.len() / 2;
        frame[middle] ^= u8::from(is_a_parcel(frame) && count.fetch_add(1, Relaxed) == 5);
        true
    };
    let [sent, received] = over_a_wire((&mut machine, plan(Mode::PreCopy)), damage, |_, _, _| ());
    assert_eq!(received.unwrap_err(), "a frame has been damaged on its way");
    assert_eq!(sent.unwrap_err(), "the other side says: a frame has been damaged on its way");
    assert!(!machine.is_paused());
}

#[test]
fn i13_either_side_can_cancel_while_nothing_moves_and_the_other_hears_why() {
    for side in [0, 1] {
        let (mut machine, (stalled, stall), (_open, gate)) = (filled(), mpsc::channel(), mpsc::channel::<()>());
        let gate = parking_lot::Mutex::new(gate);
        let hold =
            move |frame: &mut Vec<u8>| !is_a_parcel(frame) || stalled.send(()).is_err() || gate.lock().recv().is_err();
        let cancel = move |sides: [&Migration; 2], _: &Wire, _: &AddressSpace| {
            stall.recv().unwrap();
            assert_eq!(sides[side].status().state, Phase::Copying);
            sides[side].cancel("no more").unwrap();
        };
        let results = over_a_wire((&mut machine, plan(Mode::PreCopy)), hold, cancel);
        assert_eq!(
            [side, 1 - side].map(|it| results[it].clone().unwrap_err()),
            ["no more", "the other side says: no more"]
        );
        assert!(!machine.is_paused());
    }
}

#[test]
fn i13_a_copy_that_is_late_in_the_pause_lets_the_guest_go_on() {
    let mut machine = filled();
    let (pages, is_late) = (machine.pages.clone(), Arc::new(AtomicBool::new(false)));
    let was_late = is_late.clone();
    // The first round in a pause stands still until the guest runs again.
    let stall = move |frame: &mut Vec<u8>| {
        if message(frame).contains("EndOfRound") && !is_late.load(Relaxed) && pages.lock().is_paused {
            eventually("it runs again", || !pages.lock().is_paused || is_late.load(Relaxed));
            is_late.store(true, Relaxed);
        }
        true
    };
    let plan = Plan { downtime: Duration::from_secs(4), ..plan(Mode::PreCopy) };
    assert_eq!(over_a_wire((&mut machine, plan), stall, |_, _, _| ()), [Ok(()), Ok(())]);
    assert!(was_late.load(Relaxed) && machine.pauses[0] >= plan.downtime / 2 && machine.is_paused());
}

#[test]
fn a_guest_that_writes_too_fast_is_slowed_until_it_fits() {
    let mut machine = filled();
    let (space, pages, is_braked) = (machine.space.clone(), machine.pages.clone(), machine.is_braked.clone());
    let (has_been_slowed, stamp) = (Arc::new(AtomicBool::new(false)), AtomicUsize::new(2));
    let seen = has_been_slowed.clone();
    // A block takes 200 ms, and all of memory is written anew in each round until the guest has been braked.
    let slow = move |frame: &mut Vec<u8>| {
        if is_a_parcel(frame) && !has_been_slowed.load(Relaxed) {
            let mut pages = pages.lock();
            (!pages.is_paused).then(|| pages.write(&space, mib(0, SIZE).iter(), stamp.fetch_add(1, Relaxed) as u64));
            drop(pages);
            for _ in 0..40 {
                has_been_slowed.fetch_or(is_braked.load(Relaxed), Relaxed);
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        true
    };
    let plan = Plan { downtime: Duration::from_secs(2), ..plan(Mode::PreCopy) };
    let is_reported = |[source, _]: [&Migration; 2], _: &Wire, _: &AddressSpace| {
        eventually("it is slowed", || source.status().throttle_percent >= 50);
    };
    assert_eq!(over_a_wire((&mut machine, plan), slow, is_reported), [Ok(()), Ok(())]);
    assert!(seen.load(Relaxed) && !machine.is_braked.load(Relaxed));
}

#[test]
fn i12_a_fault_overtakes_a_background_copy_that_stands_still_and_waits_out_a_broken_connection() {
    let (mut machine, (open, gate)) = (filled(), mpsc::channel::<()>());
    let (expected, gate, has_cut) = (machine.expected(), parking_lot::Mutex::new(gate), AtomicBool::new(false));
    // A whole block is the background copy's. The first is held, and then cut off.
    let hold =
        move |frame: &mut Vec<u8>| frame.len() < 2 << 20 || gate.lock().recv().is_ok() || has_cut.swap(true, Relaxed);
    let touch = move |sides: [&Migration; 2], wire: &Wire, there: &AddressSpace| {
        eventually("the guest runs", || sides[1].status().state == Phase::PostCopy);
        expected.check_only(there, mib(SIZE - 1, 1).iter().skip(7).step_by(50));
        assert_eq!(sides[1].status().remaining_bytes, ByteSize::from_mib(SIZE).bytes());
        drop(open);
        eventually("both know", || sides.iter().all(|side| side.status().state == Phase::Interrupted));
        assert!(sides.iter().all(|side| side.cancel("too late").is_err()));
        scope(|scope| {
            let reader = scope.spawn(|| expected.check_only(there, mib(SIZE - 3, 1).iter().skip(7).step_by(50)));
            std::thread::sleep(Duration::from_millis(300));
            assert!(!reader.is_finished());
            wire.mend();
        });
    };
    assert_eq!(over_a_wire((&mut machine, plan(Mode::PostCopy)), hold, touch), [Ok(()), Ok(())]);
}

#[test]
fn a_fault_in_the_block_that_is_on_its_way_gets_the_stream_that_it_shares() {
    let (mut machine, (stalled, stall), (open, gate)) = (filled(), mpsc::channel(), mpsc::channel::<()>());
    let (expected, gate) = (machine.expected(), parking_lot::Mutex::new(gate));
    let hold =
        move |frame: &mut Vec<u8>| !is_a_parcel(frame) || stalled.send(()).is_err() || gate.lock().recv().is_err();
    let touch = move |_: [&Migration; 2], _: &Wire, there: &AddressSpace| {
        stall.recv().unwrap();
        scope(|scope| {
            scope.spawn(|| expected.check_only(there, mib(1, 1).iter().take(1)));
            // Time for the fault to claim its page. If it is later than that, it does not have to wait.
            std::thread::sleep(Duration::from_millis(300));
            drop(open);
        });
    };
    let plan = Plan { streams: 1, express_streams: 0, ..plan(Mode::PostCopy) };
    assert_eq!(over_a_wire((&mut machine, plan), hold, touch), [Ok(()), Ok(())]);
}

#[test]
fn i12_post_copy_sends_nothing_that_was_read_after_the_memory_has_been_spoilt() {
    let mut machine = filled();
    let is_spoilt = machine.is_spoilt.clone();
    let spoil = move |frame: &mut Vec<u8>| {
        is_spoilt.fetch_or(message(frame).contains("Go"), Relaxed);
        true
    };
    let give_up = |sides: [&Migration; 2], _: &Wire, _: &AddressSpace| {
        eventually("the guest runs", || sides[1].status().state == Phase::PostCopy);
        std::thread::sleep(Duration::from_millis(500));
        let statuses = sides.map(Migration::status);
        sides.iter().for_each(|side| side.end());
        assert_eq!(statuses.map(|status| status.memory_bytes), [0, 0]);
    };
    let [sent, received] = over_a_wire((&mut machine, plan(Mode::PostCopy)), spoil, give_up);
    assert_eq!(sent.unwrap_err(), "the VM has been stopped while the destination lacked 32 MiB, so the guest is lost");
    assert_eq!(received.unwrap_err(), "the VM has been stopped");
}
