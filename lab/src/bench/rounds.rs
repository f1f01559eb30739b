//! One timed run of a script on a vCPU set.
//!
//! A run is rounds of three phases, of which the first round only warms up. The vCPUs start the
//! measured phase together, and it lasts from the first one's start to the last one's end.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use guest_mm::AddressSpace;
use parking_lot::Mutex;

use super::{Sample, Settings, host};
use crate::program::{Call, Order, OrderError, Phase, Round, Script, Span};
use crate::vcpus::{UnboundVcpu, VcpuSet};

/// The counts that a sample reports for each operation, in the order of [`Referee::counts`].
const COUNTS: [&str; 5] =
    ["host_faults_per_op", "faults_per_op", "pages_freed_per_op", "kvm_shootdowns_per_op", "ept_faults_per_op"];

/// How long the clock runs in each round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Until {
    /// Until the last vCPU is done.
    Answered,
    /// And then until every discard is.
    Freed,
}

#[derive(Default)]
struct Score {
    rounds: u64,
    over: bool,
    error: Option<Error>,
    /// Of the current round.
    window: Option<(Instant, Instant)>,
    before: [f64; 6],
    /// Of all rounds that count.
    began: Option<Instant>,
    time: Duration,
    counts: [f64; 6],
}

struct Referee<'a> {
    settings: &'a Settings,
    round: Round,
    until: Until,
    space: Option<&'a AddressSpace>,
    kvm_counts: Option<&'a (dyn Fn() -> [u64; 2] + Send + Sync)>,
    barrier: Barrier,
    on_their_marks: AtomicU64,
    score: Mutex<Score>,
}

impl Referee<'_> {
    /// The counts, and the seconds spent in drains.
    fn counts(&self) -> Result<[f64; 6]> {
        let stats = self.space.map(AddressSpace::stats).transpose()?.unwrap_or_default();
        let [shootdowns, ept_faults] = self.kvm_counts.map_or([0; 2], |read| read());
        let faults = host::page_faults()? as f64;
        Ok([
            faults,
            stats.faults as f64,
            stats.freed.pages() as f64,
            shootdowns as f64,
            ept_faults as f64,
            stats.drain_time.as_secs_f64(),
        ])
    }

    /// Keeps the first real cause. Everybody still goes on to the end of the round, to meet the others.
    fn note<T>(&self, result: Result<T>) -> Option<T> {
        let real = |error: &Error| error.downcast_ref() != Some(&OrderError::Abandoned);
        let keep = |error| {
            let mut score = self.score.lock();
            score.error = score.error.take().filter(real).or(Some(error));
        };
        result.map_err(keep).ok()
    }

    /// All wait while one does `work`.
    fn meet(&self, work: impl FnOnce(&mut Score) -> Result<()>) {
        if self.barrier.wait().is_leader() {
            let result = work(&mut self.score.lock());
            self.note(result);
        }
        self.barrier.wait();
    }

    fn reclaim(&self) -> Result<()> {
        Ok(self.space.map(AddressSpace::reclaim).transpose().map(drop)?)
    }

    fn take_part(&self, number: usize, vcpu_to_bind: UnboundVcpu) {
        self.note(host::pin(self.settings, number));
        let mut vcpu = vcpu_to_bind();
        let mut execute = |order| self.note(vcpu.execute(order).and_then(|reply| Ok(reply?)));
        let pool = execute(Order::Call(Call::Pool, Span::default())).unwrap_or_default().start;
        let mut run = |phase| execute(Order::Run(Round { phase, pool, ..self.round }));
        for rounds in 1.. {
            run(Phase::Prepare);
            self.meet(|score| self.counts().map(|counts| (score.before, score.window) = (counts, None)));
            // A barrier wakes its threads one by one, which would take longer than a short phase.
            self.on_their_marks.fetch_add(1, Relaxed);
            let backoff = crossbeam_utils::Backoff::new();
            while self.on_their_marks.load(Relaxed) < rounds * self.round.vcpus {
                backoff.snooze();
            }
            let (start, _, end) = (Instant::now(), run(Phase::Measure), Instant::now());
            {
                let window = &mut self.score.lock().window;
                *window = Some(window.map_or((start, end), |(first, last)| (first.min(start), last.max(end))));
            }
            self.meet(|score| self.add_up(score));
            run(Phase::Clear);
            self.meet(|score| {
                let enough =
                    score.began.is_some_and(|began| score.rounds > 1 && began.elapsed() >= self.settings.duration());
                score.over = enough || score.error.is_some();
                score.began.get_or_insert_with(Instant::now);
                if self.round.script.starts_empty() { self.reclaim() } else { Ok(()) }
            });
            if self.score.lock().over {
                return;
            }
        }
    }

    fn add_up(&self, score: &mut Score) -> Result<()> {
        let reclaiming = Instant::now();
        if self.round.script.starts_empty() || self.until == Until::Freed {
            // What the phase has deferred is its load on the reclaimer.
            self.reclaim()?;
        }
        let deferred = if self.until == Until::Freed { reclaiming.elapsed() } else { Duration::ZERO };
        score.rounds += 1;
        if let (Some((start, end)), 2..) = (score.window, score.rounds) {
            score.time += end - start + deferred;
            for ((sum, now), before) in score.counts.iter_mut().zip(self.counts()?).zip(score.before) {
                *sum += now - before;
            }
        }
        Ok(())
    }
}

impl Script {
    /// Whether each round must find no page backed. The others run on in a steady state, where
    /// taking memory back may absorb its discard, and so the next fault.
    fn starts_empty(self) -> bool {
        use Script::*;
        matches!(self, MapFaultLow | MapFaultHigh | UnmapLow | UnmapHigh | FaultLow | FaultHigh)
    }
}

/// Returns operations per second.
pub(super) fn run(
    settings: &Settings,
    vcpu_set: VcpuSet,
    (script, steps): (Script, u64),
    until: Until,
) -> Result<Sample> {
    let VcpuSet { unbound, space, kvm_counts } = vcpu_set;
    let referee = Referee {
        settings,
        round: Round { script, phase: Phase::Measure, steps, vcpus: unbound.len() as u64, pool: 0 },
        until,
        space: space.as_deref(),
        kvm_counts: kvm_counts.as_deref(),
        barrier: Barrier::new(unbound.len()),
        on_their_marks: AtomicU64::new(0),
        score: Mutex::default(),
    };
    std::thread::scope(|scope| {
        for (number, vcpu_to_bind) in unbound.into_iter().enumerate() {
            let referee = &referee;
            scope.spawn(move || referee.take_part(number, vcpu_to_bind));
        }
    });
    let Score { rounds, error, time, counts, .. } = referee.score.into_inner();
    if let Some(error) = error {
        return Err(error);
    }
    let operations = ((rounds - 1) * referee.round.operations()) as f64;
    let known = 1 + 2 * usize::from(space.is_some()) + 2 * usize::from(kvm_counts.is_some());
    let mut sample = Sample::from(operations / time.as_secs_f64());
    sample
        .details
        .extend(COUNTS.into_iter().zip(counts).take(known).map(|(name, count)| (name.into(), count / operations)));
    Ok(if space.is_some() { sample.with("reclaimer_load", counts[5] / time.as_secs_f64()) } else { sample })
}
