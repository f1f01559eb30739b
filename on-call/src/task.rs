//! One duty's way from rest to work and back.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::Builder;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::standby::Standby;
use crate::{Duty, Next, PATIENCE, RETRY, Source};

pub(crate) type Work = Box<dyn FnMut(Duration) -> Next + Send>;

enum Phase {
    Resting(Option<Instant>),
    /// It is due, and is tried again at this time.
    Refused(Instant),
    Working,
    Over,
}

struct State {
    phase: Phase,
    is_rung: bool,
    sources: Vec<Source>,
    /// Present if it may block.
    standby: Option<Standby>,
}

pub(crate) struct Task {
    name: String,
    prepare: Box<dyn Fn() + Send + Sync>,
    /// Only whoever has ended the rest takes this lock.
    work: Mutex<Option<Work>>,
    state: Mutex<State>,
    returned: Condvar,
    /// Has the dispatcher look again.
    alarm: Arc<OwnedFd>,
}

/// What ends a rest.
pub(crate) struct Awaited {
    pub(crate) sources: Vec<Source>,
    pub(crate) due: Option<Instant>,
}

impl Task {
    pub(crate) fn new(
        Duty { name, sources, due, prepare, .. }: Duty,
        work: Work,
        alarm: Arc<OwnedFd>,
        standby: Option<Standby>,
    ) -> Self {
        let state = Mutex::new(State { phase: Phase::Resting(due), is_rung: false, sources, standby });
        Self { name, prepare, work: Mutex::new(Some(work)), state, returned: Condvar::new(), alarm }
    }

    pub(crate) fn is_over(&self) -> bool {
        matches!(self.state.lock().phase, Phase::Over)
    }

    /// `None` unless it rests.
    pub(crate) fn awaited(&self) -> Option<Awaited> {
        let state = self.state.lock();
        match state.phase {
            Phase::Resting(_) if state.is_rung => Some(Awaited { sources: Vec::new(), due: Some(Instant::now()) }),
            Phase::Resting(due) => Some(Awaited { sources: state.sources.clone(), due }),
            Phase::Refused(due) => Some(Awaited { sources: Vec::new(), due: Some(due) }),
            Phase::Working | Phase::Over => None,
        }
    }

    pub(crate) fn ring(&self) {
        self.state.lock().is_rung = true;
        self.tell_dispatcher();
    }

    /// For the dispatcher.
    pub(crate) fn start(self: Arc<Self>) {
        let standby = {
            let mut state = self.state.lock();
            let (Phase::Resting(_) | Phase::Refused(_)) = state.phase else { return };
            (state.phase, state.is_rung) = (Phase::Working, false);
            state.standby.clone()
        };
        let task = self.clone();
        if Builder::new().name(self.name.clone()).spawn(move || task.run(&*task.prepare, PATIENCE)).is_ok() {
            return;
        }
        let task = self.clone();
        match standby {
            None => self.run_briefly(),
            Some(standby) if standby.take(move || task.run_briefly()) => {}
            Some(_) => self.enter(Phase::Refused(Instant::now() + RETRY)),
        }
    }

    /// On a thread that is not its own.
    fn run_briefly(&self) {
        self.run(&|| (), Duration::ZERO);
    }

    fn run(&self, prepare: &dyn Fn(), patience: Duration) {
        let call = || {
            prepare();
            self.work.lock().as_mut().map_or(Next::Done, |work| work(patience))
        };
        // A panic has been reported by now, and must not keep the owner waiting.
        match catch_unwind(AssertUnwindSafe(call)) {
            Ok(Next::Rest(due)) => self.enter(Phase::Resting(due)),
            Ok(Next::Done) | Err(_) => self.end(),
        }
    }

    pub(crate) fn dismiss(&self) {
        let mut state = self.state.lock();
        self.returned.wait_while(&mut state, |state| matches!(state.phase, Phase::Working));
        state.phase = Phase::Over;
        drop(state);
        self.end();
    }

    fn end(&self) {
        drop(self.work.lock().take());
        let mut state = self.state.lock();
        (state.sources, state.standby) = (Vec::new(), None);
        drop(state);
        self.enter(Phase::Over);
    }

    fn enter(&self, phase: Phase) {
        self.state.lock().phase = phase;
        self.returned.notify_all();
        self.tell_dispatcher();
    }

    pub(crate) fn tell_dispatcher(&self) {
        rustix::io::write(&*self.alarm, &1u64.to_ne_bytes()).expect("an eventfd takes 2^64 writes");
    }
}
