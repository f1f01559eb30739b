//! The index alone, beside a tree under a lock.

use anyhow::Result;

use guest_mm::index::Design;

use super::contest::{against_the_clock, timed};
use super::structures::{self, BASELINES, Structure, Work};
use super::{Better, Contender, Row, Sample, Settings, contest};

pub(super) const RATE: (&str, Better) = ("ops/s", Better::Higher);

/// `run` gets an empty structure each time.
fn race(
    settings: &Settings,
    name: &str,
    (index, threads): (Design, usize),
    run: impl Fn(&dyn Structure) -> Result<Sample>,
) -> Result<Row> {
    let run = &run;
    let mut contenders: Vec<Contender<'_>> = vec![Box::new(|| run(&*structures::index(index, threads)))];
    contenders.extend(BASELINES.map(|(_, make)| -> Contender<'_> { Box::new(move || run(&*make(threads))) }));
    let samples = contest(settings.repeat, contenders)?;
    let baselines = BASELINES.iter().map(|baseline| baseline.0).zip(&samples[1..]);
    Ok(Row::new(name, settings.host_kind, threads, RATE, &samples[0]).against(baselines))
}

pub(super) fn map(settings: &Settings, name: &str, index: Design, threads: usize) -> Result<Row> {
    race(settings, name, (index, threads), |structure| {
        let step = |thread| Work::own(structure, thread, 1000).populate().map();
        timed(settings, (threads, 2.0), step)
    })
}

pub(super) fn alloc(settings: &Settings, name: &str, index: Design) -> Result<Row> {
    race(settings, name, (index, 2), |structure| {
        timed(settings, (2, 2.0), |thread| Work::own(structure, thread, 0).alloc())
    })
}

pub(super) fn query(settings: &Settings, name: &str, index: Design) -> Result<Row> {
    race(settings, name, (index, 2), |structure| contended_queries(settings, structure))
}

pub(super) fn query_alone(settings: &Settings, name: &str, index: Design) -> Result<Row> {
    race(settings, name, (index, 1), |structure| {
        timed(settings, (1, 1.0), |thread| Work::own(structure, thread, 100_000).populate().query())
    })
}

/// One thread's rate, beside a second one that writes.
pub(super) fn contended_queries(settings: &Settings, structure: &dyn Structure) -> Result<Sample> {
    let writer = Work::own(structure, 0, 100_000).populate();
    let rates = against_the_clock(settings, 2, |thread| -> Box<dyn FnMut()> {
        if thread == 0 { Box::new(writer.map()) } else { Box::new(Work { thread, ..writer }.query()) }
    })?;
    Ok(Sample::from(rates[1]).with("writer_ops_per_s", 2.0 * rates[0]))
}
