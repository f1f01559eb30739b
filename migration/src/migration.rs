//! One side's state, which the migration's threads and the API share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};
use parking_lot::{Condvar, Mutex, MutexGuard};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::custody::{Custody, Event};
use crate::stream::{Closed, Refusal};
use crate::{Halt, Mode, Side, Stream};

/// How far a migration has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[schemars(inline, description = "")]
pub enum Phase {
    /// For the other side.
    #[default]
    Waiting,
    /// The guest is the source's, and the migration can be cancelled.
    Copying,
    /// One side is about to hear which of them runs it.
    HandingOver,
    /// That word has not come. The guest is whole here, and paused until it does or an operator decides.
    InDoubt,
    /// The destination runs it, and still needs the source's memory.
    PostCopy,
    /// The same, without a connection.
    Interrupted,
    /// The destination has it.
    Done,
    /// The source has it.
    Failed,
}

/// What one side knows.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[schemars(rename = "MigrationStatus")]
pub struct Status {
    /// How far it has come.
    pub state: Phase,
    /// When the memory moves.
    pub mode: Mode,
    /// The memory that has gone over the streams so far.
    pub memory_bytes: u64,
    /// The same for the disks.
    pub disk_bytes: u64,
    /// What is left of the memory's present round. In pre-copy only the source knows that, and the next three.
    pub remaining_bytes: u64,
    /// Those that have begun.
    pub rounds: u32,
    /// The most of their time for which the vCPUs have been held back.
    pub throttle_percent: u8,
    /// From the guest's last pause until the destination has said that it runs.
    pub downtime_us: Option<u64>,
    /// Why it has failed, or has no connection.
    pub error: Option<String>,
}

pub(crate) struct State {
    pub(crate) custody: Custody,
    /// How many control streams work.
    pub(crate) lines: usize,
    /// Nothing is left to send or to say.
    pub(crate) is_over: bool,
    /// All that is known of a failure is that a stream was closed.
    is_cause_vague: bool,
    pub(crate) status: Status,
}

impl State {
    pub(crate) fn lacks_memory(&self) -> bool {
        self.status.mode == Mode::PostCopy && self.status.remaining_bytes > 0
    }

    /// Whether the guest may run on the other side, and some of its memory is only here.
    fn has_memory_for_the_other(&self) -> bool {
        matches!(self.custody, Custody::Promised | Custody::Released) && self.lacks_memory()
    }

    fn phase(&self) -> Phase {
        match (self.custody, self.lines > 0) {
            (Custody::Sending | Custody::Receiving, true) => Phase::Copying,
            (Custody::Sending | Custody::Receiving, false) => Phase::Waiting,
            (Custody::Promised | Custody::Ready, true) => Phase::HandingOver,
            (Custody::Promised | Custody::Ready, false) => Phase::InDoubt,
            (Custody::Kept | Custody::Dropped, _) => Phase::Failed,
            _ if !self.lacks_memory() => Phase::Done,
            (_, true) => Phase::PostCopy,
            (_, false) => Phase::Interrupted,
        }
    }
}

/// Its clones are the same migration.
#[derive(Clone)]
pub struct Migration(Arc<(Mutex<State>, Condvar)>);

impl Migration {
    fn new(custody: Custody) -> Self {
        Self(Arc::new((
            Mutex::new(State { custody, lines: 0, is_over: false, is_cause_vague: false, status: Status::default() }),
            Condvar::new(),
        )))
    }

    /// For a [`Sender`](crate::Sender).
    pub fn outgoing() -> Self {
        Self::new(Custody::Sending)
    }

    /// For a [`Receiver`](crate::Receiver).
    pub fn incoming() -> Self {
        Self::new(Custody::Receiving)
    }

    /// It waits for nothing.
    pub fn status(&self) -> Status {
        let state = self.lock();
        Status { state: state.phase(), ..state.status.clone() }
    }

    /// Whether the VM on this side must be left as it is, since it is not known to be this side's.
    pub fn holds_the_vm(&self) -> bool {
        let state = self.lock();
        !matches!(state.custody, Custody::Sending | Custody::Kept | Custody::Taken)
    }

    /// Whether the guest may run on the other side, and would be lost without this side's memory.
    pub fn is_needed_there(&self) -> bool {
        let state = self.lock();
        state.has_memory_for_the_other() && !state.is_over
    }

    /// Whether all that is known of its failure is that the other side has closed a stream.
    pub fn has_lost_its_peer(&self) -> bool {
        self.lock().is_cause_vague
    }

    /// Waits until it is known who runs the guest, or that is in doubt.
    pub fn await_handover(&self) {
        self.wait(|state| {
            state.is_over || !matches!(state.phase(), Phase::Waiting | Phase::Copying | Phase::HandingOver)
        });
    }

    /// Leaves the guest with the source.
    ///
    /// # Errors
    /// If it is too late for that.
    pub fn cancel(&self, cause: &str) -> Result<()> {
        ensure!(!self.lock().custody.has_failed(), "the migration has ended already");
        ensure!(
            self.fail(&anyhow!("{cause}")).has_failed(),
            "it is too late to cancel: the guest is being handed over, or has moved"
        );
        Ok(())
    }

    /// Says where a guest is to run that is in doubt. `Here` also takes one back whose post-copy is interrupted, as it was at the hand-over.
    ///
    /// # Errors
    /// If the monitors can decide by themselves.
    pub fn settle(&self, side: Side) -> Result<()> {
        self.change(|state| {
            state.custody = match (state.phase(), state.custody, side) {
                (Phase::InDoubt | Phase::Interrupted, Custody::Ready | Custody::Taken, Side::Here) if state.lacks_memory() => {
                    bail!("the source still has this guest's memory: bring the connection back, or stop this side and settle it there")
                }
                (Phase::InDoubt | Phase::Interrupted, _, Side::There) if state.has_memory_for_the_other() => {
                    bail!("the destination still needs this side's memory: bring the connection back, or kill both")
                }
                (Phase::InDoubt, custody, _) => custody.after(Event::Told(side)),
                (Phase::Interrupted, Custody::Released, Side::Here) => Custody::Kept,
                (Phase::Interrupted, ..) => bail!("the guest has run here: stop it, and then settle it at the source"),
                (phase, ..) => bail!("the migration is in no doubt: its state is {phase:?}"),
            };
            state.status.error = state.custody.has_failed().then(|| "an operator has left the guest with the source".into());
            Ok(())
        })
    }

    /// Counts so many bytes of a disk.
    pub fn count_disk(&self, bytes: usize) {
        self.lock().status.disk_bytes += bytes as u64;
    }

    /// Ends all waits, for a side that is done or whose VM has been stopped.
    pub fn end(&self) {
        self.fail(&anyhow!("the VM has been stopped"));
        self.change(|state| state.is_over = true);
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.0.1.notify_all();
        result
    }

    pub(crate) fn on(&self, event: Event) -> Custody {
        self.change(|state| {
            state.custody = state.custody.after(event);
            state.custody
        })
    }

    /// The first cause stays, unless the other side's own words say more.
    pub(crate) fn fail(&self, error: &Error) -> Custody {
        self.change(|state| {
            if matches!(state.custody, Custody::Sending | Custody::Receiving)
                || state.is_cause_vague && error.is::<Refusal>()
            {
                (state.status.error, state.is_cause_vague) = (Some(format!("{error:#}")), error.is::<Closed>());
            }
            state.custody = state.custody.after(Event::Trouble);
            state.custody
        })
    }

    pub(crate) fn cause(&self) -> Error {
        anyhow!(self.lock().status.error.clone().unwrap_or("the other side has given the migration up".into()))
    }

    pub(crate) fn is_halted(&self) -> bool {
        let state = self.lock();
        state.is_over || state.custody.has_failed()
    }

    pub(crate) fn halt(&self) -> Halt {
        let migration = self.clone();
        Arc::new(move || migration.is_halted())
    }

    /// Waits until `holds`, but for no longer than `time`, and says which.
    pub(crate) fn wait_for(&self, time: Duration, holds: impl Fn(&State) -> bool) -> bool {
        let mut state = self.lock();
        self.0.1.wait_while_for(&mut state, |state| !holds(state), time);
        holds(&state)
    }

    pub(crate) fn wait(&self, holds: impl Fn(&State) -> bool) {
        self.0.1.wait_while(&mut self.lock(), |state| !holds(state));
    }

    /// Fails it, and tells the other side why on the `control` stream, unless that has failed first. Returns the cause.
    pub(crate) fn give_up(&self, control: &mut Stream, error: &Error) -> Error {
        self.fail(error);
        let is_vague = self.lock().is_cause_vague;
        match is_vague.then(|| control.last_words()).flatten() {
            Some(refusal) => _ = self.fail(&refusal),
            None if error.is::<Refusal>() => {}
            None => control.refuse(&self.cause().to_string()),
        }
        self.cause()
    }

    /// Counts a control stream for as long as the result lives.
    pub(crate) fn line(&self) -> Line {
        self.change(|state| {
            state.lines += 1;
            state.status.error.take_if(|_| !state.custody.has_failed());
        });
        Line(self.clone())
    }
}

pub(crate) struct Line(Migration);

impl Line {
    /// Ends it, and says why.
    pub(crate) fn fail(self, error: &Error) {
        self.0.fail(error);
        let mut state = self.0.lock();
        let needs_it = state.custody.is_undecided() || !state.custody.has_failed() && state.lacks_memory();
        if needs_it && state.lines == 1 && !state.is_over {
            state.status.error = Some(format!("{error:#}"));
            drop(state);
            tracing::warn!(
                "the migration has lost its connection ({error:#}), and goes on when that is back; see `bellows migrate --settle`"
            );
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.0.change(|state| state.lines -= 1);
    }
}
