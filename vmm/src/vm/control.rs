//! Tells the vCPU threads whether to run.
//!
//! A vCPU looks at the order only after a kick, so a running one shares no cache line with another.
//! The order changes under the lock, before the kicks, so none is missed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use kvm_ioctls::VcpuFd;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Exit;
use super::kick::Kicker;
use super::pause::PAUSE_TIMEOUT;
use crate::{Error, SnapshotError};

/// How long a pause waits for a vCPU that is stuck outside the guest.
const VCPU_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Pause,
    Run,
    Stop,
}

type VcpuRequest = Box<dyn FnOnce(&VcpuFd) + Send>;

type Precondition = Box<dyn Fn() -> Result<(), Error> + Send + Sync>;

struct State {
    order: Order,
    /// The cold store holds the vCPUs as a pause does, whatever the order.
    is_stalled: bool,
    /// So does a migration, for a part of the time.
    is_braked: bool,
    /// The pause is one of Bellows' own, which nobody has to end.
    is_held: bool,
    /// The vCPUs that are not waiting in `wait_while_paused`, by number.
    running: BTreeMap<u32, Kicker>,
    /// Those that the guest does not have. They wait as in a pause, so it cannot start them.
    unplugged: BTreeSet<u32>,
    /// What paused vCPUs have yet to do, by number. The end of the pause drops it.
    requests: BTreeMap<u32, VcpuRequest>,
    on_exit: Option<Box<dyn FnOnce(Exit) + Send>>,
    /// The guest has switched itself off, or has reset the machine.
    has_ended_itself: bool,
}

impl State {
    fn holds(&self, vcpu: u32) -> bool {
        self.order == Order::Pause
            || self.order == Order::Run && (self.is_stalled || self.is_braked || self.unplugged.contains(&vcpu))
    }

    fn give(&mut self, order: Order, changed: &Condvar) {
        if self.order != order && self.order != Order::Stop {
            self.order = order;
            self.requests.clear();
            self.running.values().for_each(|kicker| kicker.kick());
            changed.notify_all();
        }
    }
}

pub(super) struct Control {
    state: Mutex<State>,
    /// For the vCPUs.
    changed: Condvar,
    /// For a pause. On one with theirs, each vCPU that comes to rest would wake all others.
    rested: Condvar,
    /// Each vCPU asks it before it goes on from a kick or a pause, and so after the process has been suspended.
    /// An error ends the VM.
    pub(super) precondition: OnceLock<Precondition>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Motion {
    Running,
    /// It will run on by itself.
    Held,
    /// It has been paused, has stalled or has ended.
    Stopped,
}

impl Control {
    /// The vCPUs start paused.
    pub(super) fn new(on_exit: Box<dyn FnOnce(Exit) + Send>) -> Self {
        let state = State {
            order: Order::Pause,
            is_stalled: false,
            is_braked: false,
            is_held: false,
            running: BTreeMap::new(),
            unplugged: BTreeSet::new(),
            requests: BTreeMap::new(),
            on_exit: Some(on_exit),
            has_ended_itself: false,
        };
        Self {
            state: Mutex::new(state),
            changed: Condvar::new(),
            rested: Condvar::new(),
            precondition: OnceLock::new(),
        }
    }

    /// An error has ended the VM.
    pub(super) fn check_precondition(&self) -> Result<(), Error> {
        let Some(check) = self.precondition.get() else { return Ok(()) };
        let Err(error) = check() else { return Ok(()) };
        let said = SnapshotError::Refused(error.to_string());
        self.end(Exit::Failed(error));
        Err(said.into())
    }

    pub(super) fn resume(&self) {
        self.state.lock().give(Order::Run, &self.changed);
    }

    pub(super) fn pause(&self, patience: Duration) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.give(Order::Pause, &self.changed);
        if self
            .rested
            .wait_while_for(&mut state, |state| !state.running.is_empty(), patience.min(VCPU_TIMEOUT))
            .timed_out()
        {
            state.give(Order::Run, &self.changed);
            return Err(Error::Busy);
        }
        Ok(())
    }

    /// Gives the same order, which stays, and returns at once.
    pub(super) fn begin_pause(&self) {
        self.state.lock().give(Order::Pause, &self.changed);
    }

    /// Returns at once: a vCPU may be waiting for a page.
    pub(super) fn set_stalled(&self, is_stalled: bool) {
        self.hold_all(|state| &mut state.is_stalled, is_stalled);
    }

    /// The same.
    pub(super) fn set_braked(&self, is_braked: bool) {
        self.hold_all(|state| &mut state.is_braked, is_braked);
    }

    fn hold_all(&self, reason: fn(&mut State) -> &mut bool, on: bool) {
        let mut state = self.state.lock();
        if std::mem::replace(reason(&mut state), on) != on {
            state.running.values().filter(|_| on).for_each(|kicker| kicker.kick());
            self.changed.notify_all();
        }
    }

    /// The same for those vCPUs alone.
    pub(super) fn set_unplugged(&self, unplugged: &BTreeSet<u32>) {
        let state = &mut *self.state.lock();
        unplugged
            .difference(&state.unplugged)
            .filter_map(|vcpu| state.running.get(vcpu))
            .for_each(|kicker| kicker.kick());
        if !std::mem::replace(&mut state.unplugged, unplugged.clone()).is_subset(unplugged) {
            self.changed.notify_all();
        }
    }

    pub(super) fn motion(&self) -> Motion {
        let state = self.state.lock();
        match state.order {
            _ if state.is_stalled => Motion::Stopped,
            Order::Run => Motion::Running,
            Order::Pause if state.is_held => Motion::Held,
            _ => Motion::Stopped,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.motion() == Motion::Running
    }

    pub(super) fn has_ended(&self) -> bool {
        !matches!(self.state.lock().order, Order::Run | Order::Pause)
    }

    pub(super) fn has_ended_itself(&self) -> bool {
        self.state.lock().has_ended_itself
    }

    /// While it is so, no pause shows in [`Self::is_paused`].
    pub(super) fn set_held(&self, is_held: bool) {
        self.state.lock().is_held = is_held;
    }

    pub(super) fn is_paused(&self) -> bool {
        let state = self.state.lock();
        state.order == Order::Pause && state.running.is_empty() && !state.is_held
    }

    /// Has each of so many paused vCPUs answer `question` on its own thread, side by side.
    pub(super) fn ask<T: Send + 'static>(
        &self,
        vcpus: usize,
        question: impl FnOnce(u32, &VcpuFd) -> Result<T, Error> + Clone + Send + 'static,
    ) -> Result<Vec<T>, Error> {
        let mut state = self.state.lock();
        if state.order != Order::Pause || !state.running.is_empty() {
            return Err(Error::NotPaused);
        }
        let post = |number| {
            let ((sender, answer), question) = (mpsc::sync_channel(1), question.clone());
            state.requests.insert(number, Box::new(move |fd| _ = sender.send(question(number, fd))));
            answer
        };
        let answers: Vec<_> = (0..vcpus as u32).map(post).collect();
        drop(state);
        self.changed.notify_all();
        let receive = |(number, answer): (u32, mpsc::Receiver<_>)| match answer.recv_timeout(PAUSE_TIMEOUT) {
            Ok(answer) => answer,
            Err(mpsc::RecvTimeoutError::Timeout) => Err(Error::Stuck(format!("vCPU {number}"))),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(Error::NotPaused),
        };
        (0..).zip(answers).map(receive).collect()
    }

    /// Stops the vCPUs, and returns the owner's callback unless an earlier end has taken it.
    pub(super) fn stop(&self) -> Option<Box<dyn FnOnce(Exit) + Send>> {
        let mut state = self.state.lock();
        state.give(Order::Stop, &self.changed);
        state.on_exit.take()
    }

    /// Stops the vCPUs and tells the owner why. The first reason counts.
    pub(super) fn end(&self, exit: Exit) {
        self.state.lock().has_ended_itself |= matches!(exit, Exit::PowerOff | Exit::Reboot);
        if let Some(on_exit) = self.stop() {
            on_exit(exit);
        }
    }

    /// For a vCPU's own thread: waits out a pause, in which it runs requests, and says whether to run. Once
    /// it has said yes, the thread must call it again before it ends.
    pub(super) fn wait_while_paused(&self, vcpu: u32, kicker: Kicker, fd: &VcpuFd) -> bool {
        let mut state = self.state.lock();
        if state.running.remove(&vcpu).is_some() && state.running.is_empty() {
            self.rested.notify_all();
        }
        if state.holds(vcpu) {
            // The guest's watchdog is told of a pause. That fails while it has no clock to be told by.
            let _ = MutexGuard::unlocked(&mut state, || fd.kvmclock_ctrl());
        }
        while state.holds(vcpu) {
            match state.requests.remove(&vcpu) {
                Some(request) => MutexGuard::unlocked(&mut state, || request(fd)),
                None => self.changed.wait(&mut state),
            }
        }
        if state.order == Order::Run {
            state.running.insert(vcpu, kicker);
        }
        state.order == Order::Run
    }
}
