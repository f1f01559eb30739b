//! Faults, discards, their cancellation and eviction, on the real host. No pager or reclaimer thread runs: the
//! models take those steps themselves, and ask the host what it backs.

use std::num::NonZeroUsize;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::fault::Step;
use crate::mask::Mask;
use crate::reclaim::Batch;
use crate::sync::meet_the_host;
use crate::{
    AddressSpace, Arena, ByteSize, Config, FaultScope, Features, Gfn, PageRange, Paging, Region, RegionKind,
    index::Index,
};

pub(super) const PAGE: Gfn = Gfn(100);
const WORD: u64 = 0x5eed;

pub(super) struct Machine {
    pub(super) space: AddressSpace,
}

impl Machine {
    fn new() -> Self {
        Self::with(Features::NONE, false)
    }

    pub(super) fn with(features: Features, delegates: bool) -> Self {
        let ram = Region { range: PageRange::raw(0, 512), kind: RegionKind::Ram };
        let mut config = Config::new(vec![ram], NonZeroUsize::MIN);
        (config.paging, config.fault_scope, config.features) = (Some(Paging::Managed), FaultScope::User, features);
        config.pager_threads = Some(NonZeroUsize::MIN);
        config.mechanisms.delegation = delegates;
        Self { space: AddressSpace::without_threads(&config, Arc::new(|error| panic!("{error}"))).unwrap() }
    }

    pub(super) fn arena(&self) -> Arena<'_> {
        self.space.arena(A)
    }

    pub(super) fn fault(&self) {
        let mut pager = self.space.faults.pager(self.space.arenas.pager(0));
        let step = pager.claim(PAGE);
        meet_the_host();
        match step {
            Step::Fill(fill) => pager.fill(fill).unwrap(),
            Step::Refault(refault) => pager.refault(refault).unwrap(),
            Step::Delegate(handover) => pager.delegate(handover).unwrap(),
            _ => {}
        }
    }

    /// With a cold store, and with [`WORD`] in the page.
    fn evicting() -> Self {
        let machine = Self::with(Features { write_protect: true, ..Features::NONE }, false);
        let file = memfd_create("store", MemfdFlags::CLOEXEC).unwrap().into();
        machine.space.add_evictor(file, |_| Ok(())).unwrap();
        machine.fault();
        machine.space.backings.of(PAGE).span(PAGE.range()).volatile().copy_from(&[WORD]);
        machine
    }

    fn evict(&self) {
        let evictor = self.space.evictor.get().unwrap();
        evictor
            .evict(&mut evictor.store.segments.lock(), 1, [(PAGE.block(), crate::evict::all_pages)].into_iter())
            .unwrap()
            .expect("there is no limit");
    }

    /// Nothing is left in the store, and only what is backed or staged counts against a limit.
    fn assert_nothing_cold(&self) {
        let (pages, store) = (self.space.table.read(PAGE.block()).0, &self.space.evictor.get().unwrap().store);
        assert!(!pages.cold.any() && store.live() == ByteSize::ZERO, "the store keeps a page that nobody wants");
        assert_eq!(self.space.budget.used(), pages.resident.count() + store.staged().pages());
    }

    fn is_backed(&self) -> bool {
        meet_the_host();
        self.space.backings.of(PAGE).in_core(PAGE.block()).unwrap().has(PAGE.offset())
    }

    /// The page is backed or not, the books agree, and nothing is left claimed.
    fn assert_at_rest(&self, backed: bool, otherwise: &str) {
        assert_eq!(self.is_backed(), backed, "{otherwise}");
        let (pages, flags) = self.space.table.read(PAGE.block());
        assert!(!pages.busy().any() && !pages.pending.any() && !flags.parked);
        let counts = [pages.resident.count(), self.space.table.resident.sum()];
        assert_eq!(counts, [u64::from(backed); 2], "the books disagree with the host");
        self.space.map.index.check().unwrap();
    }
}

/// The fault is the first in its part of the page table, so the unplug may find no block to visit.
#[test]
fn i3_a_fault_against_a_discard() {
    explore(2, || {
        let unplug = |machine: &Machine| {
            machine.arena().unplug(PAGE.range()).unwrap();
            machine.space.reclaim.drain_all().unwrap();
            meet_the_host();
        };
        race(Machine::new(), Machine::fault, unplug).assert_at_rest(false, "a fill has landed after the discard");
    });
}

#[test]
fn seeded_a_discard_that_does_not_wait_for_a_fill() {
    assert_caught(i3_a_fault_against_a_discard, Sabotage::I3, "a fill has landed after the discard");
}

/// The guest gets its page back, by a deflate or a plug, and finds it backed or faults it in. From then
/// on it owns the page.
#[test]
fn i2_a_cancellation_against_a_drain() {
    type Steps = [fn(Arena<'_>); 2];
    let balloon: Steps = [|arena| assert_eq!(arena.inflate(&[PAGE]), 0), |arena| arena.deflate(&[PAGE])];
    let hotplug: Steps = [|arena| arena.unplug(PAGE.range()).unwrap(), |arena| arena.plug(PAGE.range()).unwrap()];
    for [give_back, take_back] in [balloon, hotplug] {
        explore(2, move || {
            let machine = Machine::new();
            machine.fault();
            give_back(machine.arena());
            let drain = |machine: &Machine| {
                let batch = Batch::claim(&machine.space.reclaim, &mut &[PAGE.block()][..], true);
                meet_the_host();
                batch.discard().unwrap();
            };
            let reuse = |machine: &Machine| {
                take_back(machine.arena());
                if !machine.is_backed() {
                    machine.fault();
                }
            };
            race(machine, drain, reuse).assert_at_rest(true, "a page that the guest owns was discarded");
        });
    }
}

#[test]
fn seeded_a_take_back_that_does_not_wait_for_a_discard() {
    assert_caught(i2_a_cancellation_against_a_drain, Sabotage::HastyTakeBack, "that the guest owns was discarded");
}

/// The guest reports a page while the reclaimer drains it, and owns it from the answer on.
#[test]
fn i2_two_drains_of_one_block() {
    explore(2, || {
        let machine = Machine::new();
        machine.fault();
        machine.space.reclaim.defer_discard(A, PAGE.block(), |_| Mask::of(PAGE.block(), PAGE.range()));
        let report = |machine: &Machine| {
            machine.space.reclaim.drain_blocks(vec![PAGE.block()]).unwrap();
            machine.fault();
        };
        let machine = race(machine, |machine| machine.space.reclaim.drain_all().unwrap(), report);
        machine.assert_at_rest(true, "a page that the guest owns was discarded");
    });
}

#[test]
fn seeded_a_drain_that_claims_what_another_has() {
    assert_caught(i2_two_drains_of_one_block, Sabotage::SharedClaim, "the books disagree with the host");
}

/// The page comes back whole after a fault at any moment, and leaves no record after an unplug.
#[test]
fn i1_an_eviction_against_a_fault_and_an_unplug() {
    explore(2, || {
        let machine = race(Machine::evicting(), Machine::evict, Machine::fault);
        machine.fault();
        machine.assert_at_rest(true, "a fault has not brought the page back");
        machine.assert_nothing_cold();
        let mut found = [0];
        machine.space.backings.of(PAGE).span(PAGE.range()).volatile().copy_to(&mut found);
        assert_eq!(found, [WORD]);
    });
    explore(2, || {
        let machine = race(Machine::evicting(), Machine::evict, |it| it.arena().unplug(PAGE.range()).unwrap());
        machine.space.reclaim.drain_all().unwrap();
        machine.assert_at_rest(false, "the page has outlasted its unplug");
        machine.assert_nothing_cold();
    });
}

#[test]
fn seeded_an_eviction_that_overlooks_an_unplug() {
    assert_caught(i1_an_eviction_against_a_fault_and_an_unplug, Sabotage::KeptGarbage, "that nobody wants");
}
