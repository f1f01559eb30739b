//! The source's side, step by step.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{Builder, scope};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use guest_mm::{AddressSpace, PageSet};

use crate::custody::{Custody, Event};
use crate::dialler::{Dial, Dialler, REDIAL};
use crate::message::{LAPSE, Order, Purpose, Word};
use crate::migration::Line;
use crate::pace::Pace;
use crate::rounds::Rounds;
use crate::stream::Refusal;
use crate::{Disks, Guest, Halt, Migration, Mode, Phase, Security, Status, Stream, supplier};

/// The guest is paused while the destination builds its VM. That is given up after so long, or after the downtime if that is longer.
const BUILDING: Duration = Duration::from_secs(10);

/// How a guest is to move.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// When its memory does.
    pub mode: Mode,
    /// The longest that it should be paused. A copy that takes more than half of that is not waited for.
    pub downtime: Duration,
    /// For memory: from 1 to [`MOST_STREAMS`](crate::MOST_STREAMS).
    pub streams: usize,
    /// For the faults of post-copy. Without any, those take turns with the rest.
    pub express_streams: usize,
    /// A stream breaks only with the destination's process, so one that has not said that it runs the guest never will.
    pub is_local: bool,
}

impl Plan {
    /// The default for [`Self::downtime`].
    pub const DOWNTIME_MS: u32 = 300;

    /// The default on a host with so many `cores`.
    pub fn new(mode: Mode, cores: usize) -> Self {
        let (downtime, streams) = (Duration::from_millis(Self::DOWNTIME_MS.into()), cores.clamp(2, 8));
        Self { mode, downtime, streams, express_streams: streams, is_local: false }
    }
}

/// What is to become of the source's paused VM.
#[derive(Debug)]
pub enum Outcome {
    /// It must never run again.
    Moved,
    /// It has been resumed.
    Stayed(Error),
    /// It has been stopped while the destination still needed it.
    Abandoned(Error),
}

/// After an error of any step the guest is the source's, and the destination has been told as far as it can be.
pub struct Sender<'a> {
    dialler: Dialler<'a>,
    plan: Plan,
    control: Stream,
    line: Line,
    lanes: Vec<(Stream, Purpose)>,
    parcels: AtomicU64,
}

impl<'a> Sender<'a> {
    /// Connects, and has the destination judge the `machine`. Also returns its answer.
    pub fn offer(
        migration: &Migration,
        link: (Dial<'a>, Security),
        plan: Plan,
        machine: &[u8],
    ) -> Result<(Self, Vec<u8>)> {
        migration.lock().status.mode = plan.mode;
        let connect = || {
            let dialler = Dialler::new(migration, link, plan.mode)?;
            anyhow::Ok((dialler.open(Purpose::Control)?, dialler))
        };
        let (control, dialler) =
            connect().inspect_err(|error| _ = migration.fail(error)).map_err(|_| migration.cause())?;
        let mut sender = Self { dialler, plan, control, line: migration.line(), lanes: Vec::new(), parcels: 0.into() };
        let answer = sender.step(|Self { control, .. }| {
            // The destination may have whole disks to read before it answers. A host that is gone ends the connection.
            control.wait_for(Duration::MAX);
            control.send(&Order::Offer { mode: plan.mode }, machine)?;
            Ok(control.receive::<()>()?.1.into())
        })?;
        Ok((sender, answer))
    }

    /// Lets the monitor talk to the other before any memory moves.
    pub fn converse<T>(&mut self, talk: impl FnOnce(&mut Stream) -> Result<T>) -> Result<T> {
        self.step(|sender| talk(&mut sender.control))
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        work(self).map_err(|error| self.give_up(&error))
    }

    /// For a migration whose destination has yet to get the state. Returns the cause.
    pub fn give_up(&mut self, error: &Error) -> Error {
        self.dialler.migration.give_up(&mut self.control, error)
    }

    /// Copies until the guest can be paused within the downtime, and then the rest. After an error it has been resumed.
    pub fn copy(&mut self, space: &AddressSpace, guest: &mut dyn Guest, disks: &mut dyn Disks) -> Result<()> {
        self.step(|Self { dialler, plan, control, lanes, parcels, .. }| {
            // It comes once the destination has an address space.
            let stocked = PageSet::from_bytes(control.receive::<()>()?.1)
                .context("the destination has named impossible pages")?;
            let express = if plan.mode == Mode::PostCopy { plan.express_streams } else { 0 };
            for purpose in [vec![Purpose::Bulk; plan.streams], vec![Purpose::Express; express]].concat() {
                lanes.push((dialler.open(purpose)?, purpose));
            }
            let lanes =
                lanes.iter_mut().filter(|_| plan.mode == Mode::PreCopy).map(|lane| (&mut lane.0, space.packer()));
            let (migration, pace) = (&dialler.migration, Pace::new(plan.downtime));
            let copied =
                Rounds { migration, control, lanes: lanes.collect(), disks, pace, stocked, parcels }.run(space, guest);
            copied.inspect_err(|_| guest.resume())
        })
    }

    /// Sends the paused guest's `state`, and waits until it is known who runs it. In post-copy it also waits until the destination has
    /// all memory. While the connection is broken, that lasts until it is back or the migration is [settled](Migration::settle).
    pub fn hand_over(self, space: &AddressSpace, guest: &mut dyn Guest, state: &[u8]) -> Outcome {
        let Self { dialler, plan, mut control, line, lanes, parcels } = self;
        let (migration, witness) = (&dialler.migration, guest.witness());
        let send_state = |control: &mut Stream| {
            control.wait_for(plan.downtime.max(BUILDING));
            if plan.mode == Mode::PostCopy {
                let awaited = space.occupied()?;
                migration.lock().status.remaining_bytes = awaited.size().bytes();
                control.send(&Order::Awaited, &awaited.to_bytes())?;
            }
            control.send(&Order::State { parcels: parcels.load(Relaxed) }, state)
        };
        // In pre-copy they stay open and idle, since the destination takes their end for a failure.
        let (_idle, lanes) = if plan.mode == Mode::PreCopy { (lanes, Vec::new()) } else { (Vec::new(), lanes) };
        let is_told = scope(|scope| {
            for lane in lanes {
                let started = Builder::new()
                    .name("migration".into())
                    .spawn_scoped(scope, || supplier::supply((space, &witness), lane, &dialler));
                let _ = started.context("cannot start a thread").map_err(|error| migration.fail(&error));
            }
            let heard = send_state(&mut control).and_then(|()| exchange(&mut control, migration, guest, plan));
            let is_told = heard.as_ref().is_err_and(|error| error.is::<Refusal>());
            if let Err(error) = heard {
                line.fail(&error);
                if plan.is_local {
                    migration.on(Event::Heard(Word::Dropped));
                }
                if !migration.is_halted() {
                    // Its end may be the only way for the destination to learn that it must wait for another.
                    control.refuse("the connection has failed");
                    persist(&dialler, guest, plan);
                }
            }
            if migration.lock().custody == Custody::Kept {
                guest.resume();
            }
            migration.change(|state| state.is_over = true);
            is_told
        });
        match migration.status() {
            Status { state: Phase::Failed, .. } => {}
            Status { state: Phase::Done, .. } => return Outcome::Moved,
            // Only its end can keep a local destination from hearing the word.
            _ if plan.is_local => return Outcome::Moved,
            Status { mode: Mode::PostCopy, remaining_bytes, .. } => {
                let lacking = remaining_bytes.div_ceil(1 << 20);
                let loss =
                    anyhow!("the VM has been stopped while the destination lacked {lacking} MiB, so the guest is lost");
                return Outcome::Abandoned(loss);
            }
            _ => {
                let doubt = "the VM has been stopped before the destination said that it runs the guest: see `bellows migrate --status` there";
                return Outcome::Abandoned(anyhow!(doubt));
            }
        }
        if !is_told {
            tell_of_staying(control, &dialler);
        }
        Outcome::Stayed(migration.cause())
    }
}

/// Answers the destination's words on one stream, until nothing is left to say.
fn exchange(control: &mut Stream, migration: &Migration, guest: &dyn Guest, plan: Plan) -> Result<()> {
    loop {
        let word = control.receive()?.0;
        let custody = migration.change(|state| {
            if let (Word::Running { lacking }, false) = (word, state.custody.has_failed()) {
                state.status.downtime_us.get_or_insert(guest.paused_for().as_micros() as u64);
                state.status.remaining_bytes = lacking;
            }
            state.custody = state.custody.after(Event::Heard(word));
            state.custody
        });
        match word {
            _ if custody == Custody::Kept => return Err(migration.cause()),
            Word::Running { lacking: 0 } if custody == Custody::Released => {
                // It only spares the destination a wait.
                let _ = control.send(&Word::Bye, &[]);
                return Ok(());
            }
            Word::Running { .. } if custody == Custody::Released => {}
            Word::Ready => {
                control.wait_for(if plan.is_local { Duration::MAX } else { LAPSE });
                control.send(&custody.word(0), &[])?;
            }
            _ => return Err(anyhow!("the destination breaks the protocol, with {word:?}")),
        }
    }
}

/// Dials until the exchange has come to its end, or an operator has decided.
fn persist(dialler: &Dialler<'_>, guest: &dyn Guest, plan: Plan) {
    let migration = &dialler.migration;
    loop {
        let is_settled = |state: &crate::migration::State| {
            state.is_over
                || state.custody == Custody::Kept
                || state.custody == Custody::Released && !state.lacks_memory()
        };
        if migration.wait_for(REDIAL, is_settled) {
            return;
        }
        let Ok(mut control) = dialler.open(Purpose::Verdict) else { continue };
        let line = migration.line();
        match exchange(&mut control, migration, guest, plan) {
            Ok(()) => return,
            Err(error) => line.fail(&error),
        }
    }
}

/// Spares a destination that may be ready its doubt, if it can be reached soon.
fn tell_of_staying(mut control: Stream, dialler: &Dialler<'_>) {
    let start = Instant::now();
    let halt: Halt = Arc::new(move || start.elapsed() > LAPSE);
    let tell = |control: &mut Stream| {
        control.wait_until(halt.clone());
        control.wait_for(LAPSE / 2);
        control.send(&Word::Stay, &[])?;
        loop {
            match control.receive()?.0 {
                Word::Ready => {}
                Word::Running { .. } => {
                    break tracing::error!(
                        "the guest has been settled here, and runs at the destination too: stop one"
                    );
                }
                _ => break,
            }
        }
        anyhow::Ok(())
    };
    let mut told = tell(&mut control);
    drop(control);
    while told.as_ref().is_err_and(|error| !error.is::<Refusal>()) && !halt() {
        std::thread::sleep(REDIAL);
        told = dialler.open_until(Purpose::Verdict, halt.clone()).and_then(|mut control| tell(&mut control));
    }
}
