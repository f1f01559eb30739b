//! Where a process's input goes: to its VM, and after a rollback or an upgrade to the process that has taken that one's place.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::succession::Line;
use crate::Vm;
use crate::vm::INPUT_PATIENCE;

#[derive(Clone)]
pub(super) enum Occupant {
    Vm(Arc<Vm>),
    Successor(Arc<Line>),
    /// Input is dropped.
    Nobody,
}

struct State {
    occupant: Occupant,
    has_input_ended: bool,
}

#[derive(Clone)]
pub(super) struct Seat(Arc<Mutex<State>>);

impl Seat {
    pub(super) fn of(vm: &Arc<Vm>) -> Self {
        Self(Arc::new(Mutex::new(State { occupant: Occupant::Vm(vm.clone()), has_input_ended: false })))
    }

    pub(super) fn occupant(&self) -> Occupant {
        self.0.lock().occupant.clone()
    }

    /// For a process whose API is not served yet.
    pub(super) fn vm(&self) -> Arc<Vm> {
        let Occupant::Vm(vm) = self.occupant() else { unreachable!("only the API can give a seat away") };
        vm
    }

    /// Says whether the input had ended before.
    pub(super) fn give_to(&self, occupant: Occupant) -> bool {
        let mut state = self.0.lock();
        state.occupant = occupant;
        state.has_input_ended
    }

    /// Says whether the guest has taken `bytes` within `patience`. None mean the end of the input.
    pub(super) fn offer(&self, bytes: &[u8], patience: Duration) -> bool {
        let occupant = {
            let mut state = self.0.lock();
            state.has_input_ended |= bytes.is_empty();
            state.occupant.clone()
        };
        match occupant {
            Occupant::Vm(vm) => vm.offer_to_job(bytes, patience),
            Occupant::Successor(line) => line.offer_input(bytes, patience),
            Occupant::Nobody => true,
        }
    }

    /// The same, for as long as that takes.
    pub(super) fn send(&self, bytes: &[u8]) {
        while !self.offer(bytes, INPUT_PATIENCE) {}
    }
}
