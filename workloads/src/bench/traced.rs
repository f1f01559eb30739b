//! Cache lines that move between vCPUs, for more vCPUs than there are cores.

use anyhow::Result;
use guest_mm::Mechanisms;

use super::{Better, Row, Sample, Settings, Variant};
use crate::Kind;
use crate::crew::traced::play;

/// Enough for several epochs of memory reclamation in each round.
const STEPS: u64 = 1024;
/// A contended variant shows at once, and without separators it takes long.
const FEW_STEPS: u64 = 64;

/// The full design beside the global lock, and each variant that this work can tell apart: it has
/// no faults and so no shootdowns.
pub(super) fn shared_lines(settings: &Settings, name: &str, vcpus: usize) -> Result<Vec<Row>> {
    let samples = |on, steps| {
        let rounds = play(vcpus, on, steps, settings.repeat)?.into_iter();
        anyhow::Ok(Vec::from_iter(rounds.map(|(operations, counts)| {
            Sample::from(counts.shared as f64 / operations as f64).with("operations", operations as f64)
        })))
    };
    let locked = samples(Variant::GlobalLock.mechanisms(), FEW_STEPS)?;
    let row = |name: &str, samples: &[Sample]| {
        Row::new(name, Kind::Traced, vcpus, ("lines/op", Better::Lower), samples).against([("a global lock", &locked)])
    };
    let mut rows = vec![row(name, &samples(Mechanisms::ALL, STEPS)?)];
    for &variant in &settings.variants {
        let name = format!("{name}/{}", variant.name());
        match variant {
            Variant::NoLockFreeFaults | Variant::NoLazyShootdowns => {}
            Variant::GlobalLock => rows.push(row(&name, &locked)),
            _ => rows.push(row(&name, &samples(variant.mechanisms(), FEW_STEPS)?)),
        }
    }
    Ok(rows)
}
