//! Carries a guest's output, which comes a byte or a word at a time, to the host in batches.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_on_call::{Bell, Next};
use parking_lot::{Condvar, Mutex};

use crate::threads::{self, Kind};

/// The most that waits for the host.
const CAPACITY: usize = 64 << 10;
/// The pause after a write of less than `LARGE`, so that a stream does not wake the thread for every byte.
const GATHER: Duration = Duration::from_millis(5);
const LARGE: usize = 16 << 10;
/// How long a flush waits where output may be dropped.
const LAST_CHANCE: Duration = Duration::from_secs(1);

/// What happens when the sink does not keep up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overflow {
    /// The writer waits, and nothing is lost.
    Wait,
    /// The writer goes on, and what does not fit is lost.
    Drop,
}

#[derive(Default)]
struct State {
    waiting: Vec<u8>,
    writing: bool,
    /// A thread looks at this state before it rests.
    is_attended: bool,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// A bounded buffer, and a thread that empties it into a sink while there is output.
pub struct Output(Arc<Shared>, Overflow, Bell);

impl Output {
    /// If the sink fails, `on_error` hears of it and later output is dropped.
    pub fn new(
        mut sink: impl Write + Send + 'static,
        overflow: Overflow,
        on_error: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let (theirs, mut on_error) = (shared.clone(), Some(on_error));
        let work = move |patience| {
            let next = theirs.drain_into(&mut sink, patience).unwrap_or_else(|error| {
                on_error.take().expect("the first error is the last")(error);
                Next::Done
            });
            if next == Next::Done {
                *theirs.state.lock() = State { closed: true, is_attended: true, ..State::default() };
                theirs.changed.notify_all();
            }
            next
        };
        Ok(Self(shared, overflow, threads::on_call(Kind::Output, "output".into(), Vec::new(), work)?.detach()))
    }

    fn note_change(&self, state: &mut State) {
        self.0.changed.notify_all();
        if !std::mem::replace(&mut state.is_attended, true) {
            self.2.ring();
        }
    }

    /// Appends `bytes`, whole or not at all.
    pub fn push(&self, bytes: &[u8]) {
        self.offer(bytes);
    }

    /// The same, and says whether it has taken them.
    pub fn offer(&self, bytes: &[u8]) -> bool {
        let (mut state, is_full) = (self.0.state.lock(), |state: &State| state.waiting.len() >= CAPACITY);
        self.0.changed.wait_while(&mut state, |state| self.1 == Overflow::Wait && is_full(state) && !state.closed);
        let takes = !state.closed && !is_full(&state);
        if takes {
            state.waiting.extend_from_slice(bytes);
            self.note_change(&mut state);
        }
        takes
    }

    /// Appends `bytes` without waiting, for a writer that has waited for room before.
    pub fn push_at_once(&self, bytes: &[u8]) {
        let mut state = self.0.state.lock();
        if !state.closed {
            state.waiting.extend_from_slice(bytes);
            self.note_change(&mut state);
        }
    }

    /// Waits until the sink has taken everything so far, or only briefly if output may be dropped.
    pub fn flush(&self) {
        let (mut state, is_busy) =
            (self.0.state.lock(), |state: &mut State| state.writing || !state.waiting.is_empty());
        match self.1 {
            Overflow::Wait => self.0.changed.wait_while(&mut state, is_busy),
            Overflow::Drop => _ = self.0.changed.wait_while_for(&mut state, is_busy, LAST_CHANCE),
        }
    }

    /// Takes no more, and releases whoever waits to push. What is buffered still reaches the sink.
    pub fn close(&self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        self.note_change(&mut state);
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.close();
    }
}

impl Shared {
    fn drain_into(&self, sink: &mut impl Write, patience: Duration) -> io::Result<Next> {
        let mut batch = Vec::new();
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while_for(&mut state, |state| state.waiting.is_empty() && !state.closed, patience);
            if state.waiting.is_empty() {
                (state.is_attended, state.waiting) = (false, Vec::new());
                return Ok(if state.closed { Next::Done } else { Next::Rest(None) });
            }
            batch.clear();
            std::mem::swap(&mut batch, &mut state.waiting);
            state.writing = true;
            drop(state);
            self.changed.notify_all();
            sink.write_all(&batch).and_then(|()| sink.flush())?;
            self.state.lock().writing = false;
            self.changed.notify_all();
            if patience.is_zero() {
                return Ok(Next::Rest(Some(Instant::now())));
            }
            (batch.len() < LARGE).then(|| std::thread::sleep(GATHER));
        }
    }
}
