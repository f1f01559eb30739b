//! Simulated vCPUs, on the traced build of the address space.

#[path = "direct.rs"]
#[allow(clippy::duplicate_mod, reason = "the same source on another crate")]
mod direct;

use anyhow::Result;
use direct::Direct;
pub(crate) use direct::{config, range};
use guest_mm_traced::trace::{Counts, Trace};
use guest_mm_traced::{self as mm};

use super::Setup;
use crate::program::{Call, Cpu, OrderError, Phase, Round, Script, Span};

/// Plays [`Script::Cycle`] on this thread, a step of each vCPU in turn, which shows sharing at its
/// worst. Returns the operations and counts of each round but the first, which warms the caches.
pub(crate) fn play(vcpus: usize, setup: Setup, steps: u64, rounds: usize) -> Result<Vec<(u64, Counts)>> {
    let space = direct::space(&direct::machine(vcpus, setup))?;
    let mut cpus: Vec<_> = (0..vcpus).map(|number| Direct { space: space.clone(), number }).collect();
    let pool = cpus[0].call(Call::Pool, Span::default()).expect("this call cannot fail").start;
    let (trace, mut results) = (Trace::begin(), Vec::new());
    for phase in Phase::ALL.repeat(rounds + 1) {
        let round = Round { script: Script::Cycle, phase, steps, vcpus: vcpus as u64, pool };
        (0..steps).try_for_each(|index| {
            cpus.iter_mut().try_for_each(|cpu| -> Result<(), OrderError> {
                trace.play(cpu.number);
                round.step(cpu, index)
            })
        })?;
        let counts = trace.take();
        results.extend((phase == Phase::Measure).then_some((round.operations(), counts)));
    }
    Ok(results.split_off(1))
}
