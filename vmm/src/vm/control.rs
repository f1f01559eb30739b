//! Tells the vCPU threads whether to run.
//!
//! A vCPU looks at the order only after a kick, so a running one shares no cache line with another.
//! The order changes under the lock, before the kicks, so none is missed.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Exit;
use super::kick::Kicker;
use crate::Error;

/// How long a pause waits for a vCPU that is stuck outside the guest.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Pause,
    Run,
    Stop,
}

struct State {
    order: Order,
    /// The vCPUs that are not waiting in `obey`, by number.
    running: Vec<(u32, Kicker)>,
    on_exit: Option<Box<dyn FnOnce(Exit) + Send>>,
}

impl State {
    fn give(&mut self, order: Order, changed: &Condvar) {
        if self.order != order && self.order != Order::Stop {
            self.order = order;
            self.running.iter().for_each(|(_, kicker)| kicker.kick());
            changed.notify_all();
        }
    }
}

pub(super) struct Control {
    state: Mutex<State>,
    changed: Condvar,
}

impl Control {
    /// The vCPUs start paused.
    pub(super) fn new(on_exit: Box<dyn FnOnce(Exit) + Send>) -> Self {
        let state = State { order: Order::Pause, running: Vec::new(), on_exit: Some(on_exit) };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    pub(super) fn resume(&self) {
        self.state.lock().give(Order::Run, &self.changed);
    }

    pub(super) fn pause(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.give(Order::Pause, &self.changed);
        if self.changed.wait_while_for(&mut state, |state| !state.running.is_empty(), PATIENCE).timed_out() {
            state.give(Order::Run, &self.changed);
            return Err(Error::Busy);
        }
        Ok(())
    }

    pub(super) fn is_paused(&self) -> bool {
        let state = self.state.lock();
        state.order == Order::Pause && state.running.is_empty()
    }

    /// Stops the vCPUs, and returns the owner's callback unless an earlier end has taken it.
    pub(super) fn stop(&self) -> Option<Box<dyn FnOnce(Exit) + Send>> {
        let mut state = self.state.lock();
        state.give(Order::Stop, &self.changed);
        state.on_exit.take()
    }

    /// Stops the vCPUs and tells the owner why. The first reason counts.
    pub(super) fn end(&self, exit: Exit) {
        if let Some(on_exit) = self.stop() {
            on_exit(exit);
        }
    }

    /// For a vCPU's own thread: waits out a pause, after `on_pause`, and says whether to run. Once
    /// it has said yes, the thread must call it again before it ends.
    pub(super) fn obey(&self, vcpu: u32, kicker: Kicker, on_pause: impl FnOnce()) -> bool {
        let mut state = self.state.lock();
        state.running.retain(|(number, _)| *number != vcpu);
        if state.order == Order::Pause {
            on_pause();
        }
        if state.running.is_empty() {
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut state, |state| state.order == Order::Pause);
        if state.order == Order::Run {
            state.running.push((vcpu, kicker));
        }
        state.order == Order::Run
    }
}
