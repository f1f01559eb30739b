//! The open connections, what each is doing, and which of them makes room for one too many.
//!
//! Threads: only the API's own uses these locks.

use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::answers::PendingAnswer;
use super::caller::Caller;

/// With one more, the one that has waited longest is closed.
pub(super) const MOST_CONNECTIONS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// It has sent nothing yet.
    New,
    /// A part of a request has come.
    Midway,
    /// The request is being served.
    Working,
    /// The answer is not yet in the socket.
    Answering,
    /// It is kept alive between requests.
    Idle,
    /// It has had its last answer, and may still be writing.
    Closing,
}

struct State {
    phase: Phase,
    since: Instant,
    answer: Option<PendingAnswer>,
    /// Dropped with `answer`.
    on_answer: Option<oneshot::Sender<()>>,
    is_evicted: bool,
}

/// One connection's progress.
pub(super) struct Progress(Mutex<State>, Caller);

impl Progress {
    pub(super) fn new() -> Arc<Self> {
        let state =
            State { phase: Phase::New, since: Instant::now(), answer: None, on_answer: None, is_evicted: false };
        Arc::new(Self(Mutex::new(state), Caller::default()))
    }

    pub(super) fn caller(&self) -> &Caller {
        &self.1
    }

    pub(super) fn phase(&self) -> Phase {
        self.0.lock().phase
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.0.lock().is_evicted
    }

    pub(super) fn enter(&self, phase: Phase) {
        let mut state = self.0.lock();
        (state.phase, state.since) = (phase, Instant::now());
        match phase {
            Phase::Working => state.answer = Some(PendingAnswer::new()),
            Phase::Answering => {}
            _ => (state.answer, state.on_answer) = (None, None),
        }
    }

    /// Is ready once the answer to the present request is in the socket, or the client has gone.
    pub(super) fn answered(&self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.0.lock().on_answer = Some(sender);
        receiver
    }
}

/// Each with the task that serves it.
#[derive(Default)]
pub(super) struct Clients(Mutex<Vec<(Weak<Progress>, AbortHandle)>>);

impl Clients {
    pub(super) fn add(&self, progress: &Arc<Progress>, task: AbortHandle) {
        self.0.lock().push((Arc::downgrade(progress), task));
    }

    pub(super) fn is_full(&self) -> bool {
        let mut all = self.0.lock();
        all.retain(|(progress, _)| progress.strong_count() > 0);
        all.len() >= MOST_CONNECTIONS
    }

    /// Closes one, unless all are being served.
    pub(super) fn evict(&self) -> bool {
        let mut all = self.0.lock();
        let waiting = all.iter().enumerate().filter_map(|(place, (progress, _))| {
            let progress = progress.upgrade()?;
            let state = progress.0.lock();
            Some((place, state.phase, state.since))
        });
        let Some(place) = choose_victim(waiting) else { return false };
        let (progress, task) = all.remove(place);
        progress.upgrade().inspect(|progress| progress.0.lock().is_evicted = true);
        task.abort();
        true
    }
}

/// The oldest of the idle ones or of the unfinished ones, whichever are more. So a flood of either kind costs a
/// client of the other kind nothing, and a newcomer is the last to go.
fn choose_victim(all: impl Iterator<Item = (usize, Phase, Instant)>) -> Option<usize> {
    let (idle, unfinished): (Vec<_>, Vec<_>) =
        all.filter(|&(_, phase, _)| phase != Phase::Working).partition(|&(_, phase, _)| phase == Phase::Idle);
    let larger = if idle.len() > unfinished.len() { idle } else { unfinished };
    larger.into_iter().min_by_key(|&(_, _, since)| since).map(|(place, ..)| place)
}
