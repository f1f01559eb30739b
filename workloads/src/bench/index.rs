//! The index alone, beside a tree under a lock.

use anyhow::Result;

use super::contest::against_the_clock;
use super::structures::{CONTENDERS, Structure, Work};
use super::{Better, Contender, Row, Sample, Settings, contest};

pub(super) const RATE: (&str, Better) = ("ops/s", Better::Higher);

/// `run` gets an empty structure each time.
fn race(
    settings: &Settings,
    name: &str,
    threads: usize,
    run: impl Fn(&dyn Structure) -> Result<Sample>,
) -> Result<Row> {
    let run = &run;
    let contenders = CONTENDERS.map(|(_, make)| -> Contender<'_> { Box::new(move || run(&*make(threads))) });
    let samples = contest(settings.repeat, contenders.into())?;
    let baselines = CONTENDERS.iter().map(|contender| contender.0).zip(&samples).skip(1);
    Ok(Row::new(name, settings.host_kind, threads, RATE, &samples[0]).against(baselines))
}

/// For steps of two operations.
fn total(rates: Vec<f64>) -> Sample {
    (2.0 * rates.iter().sum::<f64>()).into()
}

pub(super) fn map(settings: &Settings, name: &str, threads: usize) -> Result<Row> {
    race(settings, name, threads, |structure| {
        let step = |thread| Work::own(structure, thread, 1000).populate().map();
        against_the_clock(settings, threads, step).map(total)
    })
}

pub(super) fn alloc(settings: &Settings, name: &str) -> Result<Row> {
    race(settings, name, 2, |structure| {
        against_the_clock(settings, 2, |thread| Work::own(structure, thread, 0).alloc()).map(total)
    })
}

pub(super) fn query(settings: &Settings, name: &str) -> Result<Row> {
    race(settings, name, 2, |structure| {
        let writer = Work::own(structure, 0, 100_000).populate();
        let rates = against_the_clock(settings, 2, |thread| -> Box<dyn FnMut()> {
            if thread == 0 { Box::new(writer.map()) } else { Box::new(Work { thread, ..writer }.query()) }
        })?;
        Ok(Sample::from(rates[1]).with("writer_ops_per_s", 2.0 * rates[0]))
    })
}
