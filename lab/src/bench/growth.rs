//! How the cost of an operation grows with the number of extents.

use anyhow::Result;
use guest_mm::index::Design;
use guest_mm_traced::trace::Trace;

use super::contest::against_the_clock;
use super::rivals::traced;
use super::structures::{self, BASELINES, Step, Structure, Work};
use super::{Better, Contender, Row, Sample, Settings, contest};
use crate::Kind;

const SIZES: [u64; 4] = [1_000, 10_000, 100_000, 1_000_000];
/// The logarithm of the last size, over that of the first.
const LOGARITHMIC: f64 = 2.0;
/// So few extents that their nodes stay in the cache, however many others there are.
const CACHED: u64 = 250;
const TRACED_STEPS: u32 = 2000;

/// Each with the operations in one step.
const OPERATIONS: [(&str, f64, Step); 3] = [
    ("query", 1.0, |work| Box::new(work.query())),
    ("map", 2.0, |work| Box::new(work.map())),
    ("alloc", 3.0, |work| Box::new(work.alloc_past_holes())),
];

fn filled(structure: &dyn Structure, extents: u64) -> Work<'_> {
    Work::own(structure, 0, extents).populate()
}

/// For each operation.
type Costs = [f64; 3];

/// The cache lines that a step touches.
fn lines(index: Design, extents: u64) -> Costs {
    let list = traced::index(index, 1);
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

fn nanoseconds(settings: &Settings, work: Work<'_>) -> Result<Costs> {
    let mut times = Costs::default();
    for (time, (_, operations, step)) in times.iter_mut().zip(OPERATIONS) {
        *time = 1e9 / operations / against_the_clock(settings, 1, |_| step(work))?[0];
    }
    Ok(times)
}

/// The samples of one size.
struct Runs {
    lines: Vec<Costs>,
    cached: Vec<Costs>,
    anywhere: Vec<Costs>,
    baseline: Vec<Costs>,
}

fn measure(settings: &Settings, index: Design, extents: u64) -> Result<Runs> {
    let (mut cached, [(_, theirs), ..]) = (Vec::new(), BASELINES);
    let ours = || {
        let list = structures::index(index, 1);
        let work = filled(&*list, extents);
        let anywhere = nanoseconds(settings, work);
        cached.push(nanoseconds(settings, Work { used: CACHED, ..work })?);
        anywhere
    };
    let theirs = || nanoseconds(settings, filled(&*theirs(1), extents));
    let contenders: Vec<Contender<'_, _>> =
        vec![Box::new(ours), Box::new(theirs), Box::new(|| Ok(lines(index, extents)))];
    let [anywhere, baseline, lines] = contest(settings.repeat, contenders)?.try_into().expect("there are three");
    Ok(Runs { lines, cached, anywhere, baseline })
}

pub(super) fn rows(settings: &Settings, name: &str, index: Design) -> Result<Vec<Row>> {
    let sizes = SIZES.into_iter().map(|extents| measure(settings, index, extents)).collect::<Result<Vec<_>>>()?;
    // The operation that grows most, from the first size to the last.
    let steepest = |suffix: &str, kind, of: fn(&Runs) -> &Vec<Costs>| {
        let factor = |operation: usize| {
            let pairs = of(&sizes[0]).iter().zip(of(&sizes[SIZES.len() - 1]));
            let factors: Vec<Sample> = pairs.map(|(first, last)| (last[operation] / first[operation]).into()).collect();
            Row::new(&format!("{name}{suffix}"), kind, 1, ("times", Better::Lower), &factors)
        };
        let row = (0..OPERATIONS.len()).map(factor).max_by(|a, b| a.value.total_cmp(&b.value));
        row.expect("there are operations").against([("the logarithm", &vec![LOGARITHMIC.into()])])
    };
    let mut rows = vec![
        steepest("", Kind::Traced, |runs| &runs.lines).at_most(LOGARITHMIC),
        steepest("/time-cached", settings.host_kind, |runs| &runs.cached),
        steepest("/time-anywhere", settings.host_kind, |runs| &runs.anywhere),
    ];
    for (position, (operation, ..)) in OPERATIONS.into_iter().enumerate() {
        let samples = |runs: &[Costs]| Vec::from_iter(runs.iter().map(|costs| Sample::from(costs[position])));
        let row = |kind, unit, runs: &[Costs], extents: u64| {
            let mut row = Row::new(&format!("{name}/{operation}"), kind, 1, (unit, Better::Lower), &samples(runs));
            row.details.insert("extents".into(), extents as f64);
            row
        };
        rows.extend(sizes.iter().zip(SIZES).map(|(runs, extents)| {
            row(settings.host_kind, "ns", &runs.anywhere, extents).against([(BASELINES[0].0, &samples(&runs.baseline))])
        }));
        rows.extend(
            sizes.iter().zip(SIZES).map(|(runs, extents)| row(Kind::Traced, "lines/step", &runs.lines, extents)),
        );
    }
    Ok(rows)
}
