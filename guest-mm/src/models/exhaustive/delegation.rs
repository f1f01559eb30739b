//! A block on its way to the host kernel and back, against plugs, unplugs and touches.

use super::paging::{Machine, PAGE};
use super::*;
use crate::host::Advice;
use crate::sync::meet_the_host;
use crate::{Features, Gfn};

const OTHER: Gfn = Gfn(200);

impl Machine {
    fn delegating() -> Self {
        Self::with(Features { write_protect: true, poison: true, ..Features::NONE }, true)
    }

    /// Whether the kernel gives [`OTHER`] to a toucher. A trapped fault of a system call fails here, and waits for nobody.
    fn touch(&self) -> bool {
        meet_the_host();
        self.space.backings.of(OTHER).span(OTHER.range()).advise(Advice::PopulateWrite).is_ok()
    }

    fn is_delegated(&self) -> bool {
        self.space.table.read(PAGE.block()).1.is_delegated
    }
}

#[test]
fn i1_a_plug_against_a_delegation_and_against_a_drain() {
    let plug = |machine: &Machine| machine.arena().plug(OTHER.range()).unwrap();
    let check = |machine: &Machine| assert!(!machine.is_delegated() || machine.touch(), "a plugged page is barred");
    explore(2, move || {
        let machine = Machine::delegating();
        machine.arena().unplug(OTHER.range()).unwrap();
        let machine = race(machine, Machine::fault, plug);
        check(&machine);
        assert_eq!(machine.space.audit().unwrap(), None);
    });
    explore(2, move || {
        let machine = Machine::delegating();
        machine.fault();
        machine.arena().unplug(OTHER.range()).unwrap();
        check(&race(machine, |machine| machine.space.reclaim.drain_all().unwrap(), plug));
    });
}

#[test]
fn seeded_a_plug_that_does_not_wait_for_the_bars() {
    assert_caught(i1_a_plug_against_a_delegation_and_against_a_drain, Sabotage::HastyUnbar, "a plugged page is barred");
}

#[test]
fn i5_an_unplug_against_a_delegation_and_against_a_touch() {
    let unplug = |machine: &Machine| {
        machine.arena().unplug(OTHER.range()).unwrap();
        machine.space.reclaim.drain_all().unwrap();
    };
    let check = |machine: &Machine| {
        assert!(!machine.touch(), "an unplugged page is handed out");
        assert_eq!(machine.space.audit().unwrap(), None);
    };
    explore(2, move || check(&race(Machine::delegating(), Machine::fault, unplug)));
    explore(2, move || {
        let machine = Machine::delegating();
        machine.fault();
        check(&race(machine, |machine| _ = machine.touch(), unplug));
    });
}

/// The drain may claim the page while it is still plugged, and the fault may find its own page gone.
#[test]
fn i5_an_unplug_of_a_page_that_is_being_discarded_or_filled() {
    let settle = |machine: &Machine| {
        machine.space.reclaim.drain_all().unwrap();
        assert_eq!(machine.space.audit().unwrap(), None);
    };
    let unplug = |machine: &Machine| machine.arena().unplug(PAGE.range()).unwrap();
    explore(2, move || {
        let machine = Machine::delegating();
        machine.fault();
        machine.arena().inflate(&[PAGE]);
        settle(&race(machine, |machine| machine.space.reclaim.drain_all().unwrap(), unplug));
    });
    explore(2, move || settle(&race(Machine::delegating(), Machine::fault, unplug)));
}

#[test]
fn seeded_a_drain_that_leaves_a_hole_open() {
    assert_caught(i5_an_unplug_against_a_delegation_and_against_a_touch, Sabotage::OpenHole, "is handed out");
}

/// A page that the table did not know of would be missing from a save, and from the limit's count.
#[test]
fn i7_a_recall_against_a_touch() {
    explore(2, || {
        let machine = Machine::delegating();
        machine.fault();
        assert!(machine.is_delegated());
        let recall = |machine: &Machine| machine.space.delegation.recall(A, PAGE.block()).unwrap();
        let machine = race(machine, |machine| _ = machine.touch(), recall);
        assert_eq!(machine.space.audit().unwrap(), None);
    });
}

#[test]
fn seeded_a_recall_that_counts_too_early() {
    assert_caught(i7_a_recall_against_a_touch, Sabotage::EarlyCensus, "the host backs a page that counts as absent");
}
