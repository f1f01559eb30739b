//! Cache lines that move between vCPUs, for more vCPUs than there are cores.

use anyhow::Result;
use guest_mm::index::Design;

use super::{Better, Row, Sample, Settings, Variant};
use crate::Kind;
use crate::vcpus::Setup;
use crate::vcpus::traced::play;

/// Enough for several epochs of memory reclamation in each round.
const STEPS: u64 = 1024;
/// A contended variant shows at once, and without separators it takes long.
const FEW_STEPS: u64 = 64;

/// The full design beside the global lock, and each variant that this work can tell apart: it has
/// no faults and so no shootdowns.
pub(super) fn shared_lines(settings: &Settings, name: &str, index: Design, vcpus: usize) -> Result<Vec<Row>> {
    let samples = |setup, steps| {
        let rounds = play(vcpus, setup, steps, settings.repeat)?.into_iter();
        anyhow::Ok(Vec::from_iter(rounds.map(|(operations, counts)| {
            Sample::from(counts.shared as f64 / operations as f64).with("operations", operations as f64)
        })))
    };
    let locked = samples(Setup::GLOBAL_LOCK, FEW_STEPS)?;
    let row = |name: &str, samples: &[Sample]| {
        Row::new(name, Kind::Traced, vcpus, ("lines/op", Better::Lower), samples).against([("a global lock", &locked)])
    };
    let mut rows = Vec::new();
    for setup in settings.setups(index) {
        let name = setup.row_name(name);
        match setup.variant {
            Some(Variant::NoLockFreeFaults | Variant::NoLazyShootdowns | Variant::NoDelegation) => {}
            _ if setup == Setup::GLOBAL_LOCK => rows.push(row(&name, &locked)),
            variant => rows.push(row(&name, &samples(setup, if variant.is_some() { FEW_STEPS } else { STEPS })?)),
        }
    }
    Ok(rows)
}
