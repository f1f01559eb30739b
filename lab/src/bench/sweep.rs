//! A workload over the vCPU counts, on each index and with each mechanism switched off in turn.

use anyhow::{Context, Result};
use guest_mm::index::Design;

use super::index::RATE;
use super::{Contender, Row, Settings, contest, rounds};
use crate::Kind;
use crate::program::Script;
use crate::vcpus::{Setup, VcpuSet, kernel, native};

/// The variant that has a baseline of its own, and so lies on no curve.
pub(super) const SPEEDUP: &str = "speedup";

/// A script, and the steps in a round of it.
#[derive(Clone, Copy, Debug)]
pub struct Sweep(pub(super) Script, pub(super) u64);

type StartVcpus<'a> = &'a dyn Fn(usize, Setup) -> Result<VcpuSet>;

impl Sweep {
    /// Whether the built-in guest can run it, which has no balloon.
    pub fn fits_a_guest(self) -> bool {
        self.0 != Script::Balloon
    }

    /// On host threads, beside the same work on the host kernel's own `mmap` and `munmap`.
    pub fn on_threads(self, settings: &Settings, name: &str, vcpus: usize) -> Result<Vec<Row>> {
        let baseline = ("the host kernel's mmap", &(|vcpus, _| kernel::vcpu_set(vcpus)) as StartVcpus<'_>);
        let mut rows = self.rows(settings, name, (settings.host_kind, vcpus), &native::vcpu_set, baseline)?;
        let target = match self.0 {
            Script::FaultLow | Script::FaultHigh if vcpus <= 2 => Some(0.9),
            Script::MapFaultLow | Script::MapFaultHigh if vcpus <= 2 => Some(1.1),
            _ => None,
        };
        if let Some(ratio) = target {
            rows[0] = rows[0].clone().at_least(ratio).of(settings.indexes()[0]);
        }
        if vcpus == 2 && matches!(self.0, Script::Hotplug | Script::Balloon) {
            rows.push(self.speedup(settings, name, settings.indexes()[0])?);
        }
        Ok(rows)
    }

    /// Two vCPUs beside one.
    fn speedup(self, settings: &Settings, name: &str, index: Design) -> Result<Row> {
        let run = |vcpus| rounds::run(settings, native::vcpu_set(vcpus, index.into())?, self.0, self.1);
        let samples = contest(settings.repeat, vec![Box::new(|| run(2)), Box::new(|| run(1))])?;
        let row = Row::new(&format!("{name}/{SPEEDUP}"), settings.host_kind, 2, RATE, &samples[0]);
        Ok(row.against([("Bellows on 1 vCPU", &samples[1])]).at_least(1.3).of(index))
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
        let steps = if kind == Kind::Emulated { (self.1 / 16).next_multiple_of(3).max(6) } else { self.1 };
        let baseline = ("a global lock", &(|vcpus, _| start_vcpus(vcpus, Setup::GLOBAL_LOCK)) as StartVcpus<'_>);
        Self(self.0, steps).rows(settings, name, (kind, vcpus), start_vcpus, baseline)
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
        // All vCPUs together stay below the 65,530 mappings that Linux allows the baseline's process.
        let steps = if self.0 == Script::Global { self.1 } else { self.1.min(32_768 / vcpus as u64) };
        let contenders = vcpu_sets.map(|(start_vcpus, setup, name)| -> Contender<'_> {
            Box::new(move || {
                start_vcpus(vcpus, setup)
                    .and_then(|vcpu_set| rounds::run(settings, vcpu_set, self.0, steps))
                    .context(name.clone())
            })
        });
        let samples = contest(settings.repeat, contenders.collect())?;
        let row = |(setup, ours): (&Setup, &Vec<_>)| {
            let row = Row::new(&setup.row_name(name), kind, vcpus, RATE, ours).of(setup.index);
            let row = row.against([(baseline.0, &samples[setups.len()])]);
            let busy = |name: &str| usize::from(row.details.get(name).is_some_and(|&share| share > 0.01));
            let threads = vcpus + busy("faults_per_op") * vcpus.min(crate::cores()) + busy("reclaimer_load");
            row.with_threads(threads)
        };
        Ok(setups.iter().zip(&samples).map(row).collect())
    }
}

/// Two arenas of one space, beside two spaces.
pub(super) fn scaling(settings: &Settings, name: &str, index: Design) -> Result<Row> {
    let run = |vcpu_set| rounds::run(settings, vcpu_set, Script::Cycle, 1024);
    let samples = contest(
        settings.repeat,
        vec![Box::new(|| run(native::vcpu_set(2, index.into())?)), Box::new(|| run(native::apart(2, index.into())?))],
    )?;
    Ok(Row::new(name, settings.host_kind, 2, RATE, &samples[0]).against([("two separate spaces", &samples[1])]))
}
