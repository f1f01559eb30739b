//! How the cost of an operation grows with the number of extents.

use anyhow::Result;
use guest_mm_traced::trace::Trace;

use super::contest::against_the_clock;
use super::structures::{CONTENDERS, Structure, TracedSkiplist, Work};
use super::{Better, Contender, Row, Sample, Settings, contest};
use crate::Kind;

const SIZES: [u64; 4] = [1_000, 10_000, 100_000, 1_000_000];
/// The logarithm of the last size, over that of the first.
const LOGARITHMIC: f64 = 2.0;
const TRACED_STEPS: u32 = 2000;

type Step = for<'s> fn(Work<'s>) -> Box<dyn FnMut() + 's>;

/// Each with the operations in one step.
const OPERATIONS: [(&str, f64, Step); 3] = [
    ("query", 1.0, |work| Box::new(work.query())),
    ("map", 2.0, |work| Box::new(work.map())),
    ("alloc", 3.0, |work| Box::new(work.alloc_past_holes())),
];

fn filled(structure: &dyn Structure, extents: u64) -> Work<'_> {
    Work { structure, thread: 0, section: 0, extents }.populate()
}

/// The cache lines that a step of each operation touches.
fn lines(extents: u64) -> [f64; 3] {
    let list = TracedSkiplist::new(1);
    let work = filled(&list, extents);
    OPERATIONS.map(|(_, _, step)| {
        let (mut step, trace) = (step(work), Trace::begin());
        for _ in 0..TRACED_STEPS {
            trace.play(0);
            step();
        }
        trace.take().touched as f64 / f64::from(TRACED_STEPS)
    })
}

/// The nanoseconds that each operation takes.
fn times(settings: &Settings, structure: &dyn Structure, extents: u64) -> Result<[f64; 3]> {
    let (work, mut times) = (filled(structure, extents), [0.0; 3]);
    for (time, (_, operations, step)) in times.iter_mut().zip(OPERATIONS) {
        *time = 1e9 / operations / against_the_clock(settings, 1, |_| step(work))?[0];
    }
    Ok(times)
}

pub(super) fn rows(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let [(_, ours), (baseline, theirs), ..] = CONTENDERS;
    let mut curves = Vec::new();
    for extents in SIZES {
        let timed = |make: super::structures::Maker| -> Contender<'_, _> {
            Box::new(move || times(settings, &*make(1), extents))
        };
        let runs = contest(settings.repeat, vec![timed(ours), timed(theirs), Box::new(|| Ok(lines(extents)))])?;
        for (position, (operation, ..)) in OPERATIONS.into_iter().enumerate() {
            let [ours, theirs, lines] =
                [0, 1, 2].map(|who| runs[who].iter().map(|run| Sample::from(run[position])).collect::<Vec<_>>());
            let name = format!("{name}/{operation}");
            let timed =
                Row::new(&name, settings.host_kind, 1, ("ns", Better::Lower), &ours).against([(baseline, &theirs)]);
            for mut row in [timed, Row::new(&name, Kind::Traced, 1, ("lines/step", Better::Lower), &lines)] {
                row.details.insert("extents".into(), extents as f64);
                curves.push(row);
            }
        }
    }
    curves.sort_by_key(|row| (row.kind == Kind::Traced, row.name.clone()));
    // The operation that grows most, from the first size to the last.
    let steepest = |kind, name: &str| {
        let factor = |curve: &[Row]| {
            let pairs = curve[0].samples.iter().zip(&curve[SIZES.len() - 1].samples);
            let factors: Vec<Sample> = pairs.map(|(first, last)| (last / first).into()).collect();
            Row::new(name, kind, 1, ("times", Better::Lower), &factors)
        };
        let factors = curves.chunks(SIZES.len()).filter(|curve| curve[0].kind == kind).map(factor);
        let row = factors.max_by(|a, b| a.value.total_cmp(&b.value)).expect("there are operations");
        row.against([("the logarithm", &vec![LOGARITHMIC.into()])])
    };
    let summary =
        [steepest(Kind::Traced, name).at_most(LOGARITHMIC), steepest(settings.host_kind, &format!("{name}/time"))];
    Ok(summary.into_iter().chain(curves).collect())
}
