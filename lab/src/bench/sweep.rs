//! A workload over the vCPU counts, on each index and with each mechanism switched off in turn.

use anyhow::{Context, Result};
use guest_mm::ByteSize;
use guest_mm::index::Design;

use super::index::RATE;
use super::rounds::Until;
use super::{Contender, Row, Sample, Settings, contest, rounds};
use crate::Kind;
use crate::program::Script;
use crate::vcpus::{Setup, VcpuSet, kernel, native};

const PLAIN: &str = "the host kernel's mmap";
const HUGE: &str = "the host kernel's mmap with huge pages";
const SPEEDUP: &str = "speedup";
const FINISHED: &str = "finished";
/// Targets are set for so many vCPUs at most.
const TARGET_VCPUS: usize = 2;

/// A script, and what is measured of it.
#[derive(Clone, Copy, Debug)]
pub struct Sweep {
    script: Script,
    /// In a round.
    steps: u64,
    /// How much it frees at a time.
    frees: Option<ByteSize>,
    target: Option<f64>,
    speedup: Option<f64>,
}

type StartVcpus<'a> = &'a dyn Fn(usize, Setup) -> Result<VcpuSet>;

impl Sweep {
    pub(super) const fn new(script: Script, steps: u64) -> Self {
        Self { script, steps, frees: None, target: None, speedup: None }
    }

    /// It gives so much backed memory back at a time while it is timed, so a further row times their discards too.
    pub(super) const fn frees(self, size: ByteSize) -> Self {
        Self { frees: Some(size), ..self }
    }

    /// Demands a ratio to the host kernel.
    pub(super) const fn at_least(self, ratio: f64) -> Self {
        Self { target: Some(ratio), ..self }
    }

    /// Adds a row that demands a ratio of two vCPUs to one.
    pub(super) const fn speeds_up(self, ratio: f64) -> Self {
        Self { speedup: Some(ratio), ..self }
    }

    /// The others have baselines of their own.
    pub(super) fn is_on_the_curve(row: &Row) -> bool {
        ![SPEEDUP, FINISHED].iter().any(|variant| row.name.ends_with(variant))
    }

    /// Whether the built-in guest can run it, which has no balloon.
    pub fn fits_a_guest(self) -> bool {
        self.script != Script::Balloon
    }

    /// On host threads, beside the same work on the host kernel's own `mmap` and `munmap`.
    pub fn on_threads(self, settings: &Settings, name: &str, vcpus: usize) -> Result<Vec<Row>> {
        let baseline = (PLAIN, &(|vcpus, _| kernel::vcpu_set(vcpus, false)) as StartVcpus<'_>);
        let mut rows = self.rows(settings, name, (settings.host_kind, vcpus), &native::vcpu_set, baseline)?;
        let index = settings.indexes()[0];
        if let Some(ratio) = self.target.filter(|_| vcpus <= TARGET_VCPUS) {
            rows[0] = rows[0].clone().at_least(ratio).of(index);
        }
        if self.frees.is_some() {
            rows.push(self.finished(settings, name, index, vcpus)?.of(index));
        }
        if let Some(ratio) = self.speedup.filter(|_| vcpus == TARGET_VCPUS) {
            rows.push(self.speedup(settings, name, index)?.at_least(ratio).of(index));
        }
        Ok(rows)
    }

    fn run(self, settings: &Settings, vcpu_set: Result<VcpuSet>, until: Until) -> Result<Sample> {
        let vcpu_set = vcpu_set?;
        // All vCPUs together stay below the 65,530 mappings that Linux allows the baseline's process.
        let most = if self.script == Script::Global { u64::MAX } else { 32_768 / vcpu_set.unbound.len() as u64 };
        rounds::run(settings, vcpu_set, (self.script, self.steps.min(most)), until)
    }

    /// Until the host has the memory back, beside the kernel with the same size of page.
    fn finished(self, settings: &Settings, name: &str, index: Design, vcpus: usize) -> Result<Row> {
        let kernel = |huge_pages| -> Contender<'_> {
            Box::new(move || self.run(settings, kernel::vcpu_set(vcpus, huge_pages), Until::Freed))
        };
        let ours = || self.run(settings, native::vcpu_set(vcpus, index.into()), Until::Freed);
        let mut contenders = vec![Box::new(ours), kernel(false)];
        contenders.extend((self.frees >= Some(ByteSize::BLOCK)).then(|| kernel(true)));
        let samples = contest(settings.repeat, contenders)?;
        let row = Row::new(&format!("{name}/{FINISHED}"), settings.host_kind, vcpus, RATE, &samples[0]);
        Ok(with_helpers(row.against([PLAIN, HUGE].into_iter().zip(&samples[1..]))))
    }

    /// Two vCPUs beside one.
    fn speedup(self, settings: &Settings, name: &str, index: Design) -> Result<Row> {
        let run = |vcpus| self.run(settings, native::vcpu_set(vcpus, index.into()), Until::Answered);
        let samples = contest(settings.repeat, vec![Box::new(|| run(2)), Box::new(|| run(1))])?;
        let row = Row::new(&format!("{name}/{SPEEDUP}"), settings.host_kind, 2, RATE, &samples[0]);
        Ok(row.against([("Bellows on 1 vCPU", &samples[1])]))
    }

    /// On the vCPU sets that `start_vcpus` starts, beside one with a global lock.
    pub fn in_a_guest(
        self,
        settings: &Settings,
        name: &str,
        kind: Kind,
        vcpus: usize,
        start_vcpus: StartVcpus<'_>,
    ) -> Result<Vec<Row>> {
        // An emulator takes a hundred times as long. Three steps make one turn of `Script::Global`.
        let steps = if kind == Kind::Emulated { (self.steps / 16).next_multiple_of(3).max(6) } else { self.steps };
        let baseline = ("a global lock", &(|vcpus, _| start_vcpus(vcpus, Setup::GLOBAL_LOCK)) as StartVcpus<'_>);
        Self { steps, ..self }.rows(settings, name, (kind, vcpus), start_vcpus, baseline)
    }

    fn rows(
        self,
        settings: &Settings,
        name: &str,
        (kind, vcpus): (Kind, usize),
        start_vcpus: StartVcpus<'_>,
        baseline: (&str, StartVcpus<'_>),
    ) -> Result<Vec<Row>> {
        let setups = Vec::from_iter(settings.indexes().iter().flat_map(|&index| settings.setups(index)));
        let vcpu_sets =
            setups.iter().map(|&setup| (start_vcpus, setup, format!("{} on {}", setup.row_name(name), setup.index)));
        let vcpu_sets = vcpu_sets.chain([(baseline.1, Setup::default(), format!("the baseline, {}", baseline.0))]);
        let contenders = vcpu_sets.map(|(start_vcpus, setup, name)| -> Contender<'_> {
            Box::new(move || self.run(settings, start_vcpus(vcpus, setup), Until::Answered).context(name.clone()))
        });
        let samples = contest(settings.repeat, contenders.collect())?;
        let row = |(setup, ours): (&Setup, &Vec<_>)| {
            let row = Row::new(&setup.row_name(name), kind, vcpus, RATE, ours).of(setup.index);
            with_helpers(row.against([(baseline.0, &samples[setups.len()])]))
        };
        Ok(setups.iter().zip(&samples).map(row).collect())
    }
}

/// Counts the pagers and the reclaimer among its threads, if they had work.
fn with_helpers(row: Row) -> Row {
    let busy = |name: &str| usize::from(row.details.get(name).is_some_and(|&share| share > 0.01));
    let threads = row.vcpus + busy("faults_per_op") * row.vcpus.min(crate::cores()) + busy("reclaimer_load");
    row.with_threads(threads)
}

/// Two arenas of one space, beside two spaces.
pub(super) fn scaling(settings: &Settings, name: &str, index: Design) -> Result<Row> {
    let run = |vcpu_set| rounds::run(settings, vcpu_set, (Script::Cycle, 1024), Until::Answered);
    let samples = contest(
        settings.repeat,
        vec![Box::new(|| run(native::vcpu_set(2, index.into())?)), Box::new(|| run(native::apart(2, index.into())?))],
    )?;
    Ok(Row::new(name, settings.host_kind, 2, RATE, &samples[0]).against([("two separate spaces", &samples[1])]))
}
