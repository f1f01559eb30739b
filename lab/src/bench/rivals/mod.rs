//! The designs side by side, and the parts that their papers measure alone.

pub(super) mod arrbench;
pub(super) mod indexes;
pub(super) mod native;
pub(super) mod parts;
pub(super) mod traced;

use guest_mm_traced::trace::Trace;

use super::contest::timed;
use super::{Better, MAX_VCPUS, Sample};

/// Makes each thread's step.
pub(crate) type Steps = Box<dyn Fn(usize) -> Box<dyn FnMut()> + Sync>;

const LINES: (&str, Better) = ("lines/op", Better::Lower);
const TRACED_VCPUS: [usize; 3] = [2, 32, MAX_VCPUS];

/// The cache lines that move for each operation, when vCPUs take so many steps each, in turn. As many
/// steps before that warm the caches.
fn shared_lines<Step: FnMut()>(
    (vcpus, operations): (usize, f64),
    steps: u64,
    prepare: impl Fn(usize) -> Step,
) -> Sample {
    let (mut all, trace) = (Vec::from_iter((0..vcpus).map(prepare)), Trace::begin());
    let [_, counts] = [(); 2].map(|()| {
        for _ in 0..steps {
            for (vcpu, step) in all.iter_mut().enumerate() {
                trace.play(vcpu);
                step();
            }
        }
        trace.take()
    });
    (counts.shared as f64 / (steps * vcpus as u64) as f64 / operations).into()
}
