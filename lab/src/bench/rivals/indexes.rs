//! Each index alone, beside the one under a global lock.

use anyhow::{Error, Result};
use guest_mm::index::{Design, Index, IntervalSkiplist};

use super::native::{self, Indexed};
use super::{LINES, TRACED_VCPUS, shared_lines, timed, traced};
use crate::Kind;
use crate::bench::index::{RATE, contended_queries};
use crate::bench::structures::{PITCH, Step, Structure, Work};
use crate::bench::{Better, Contender, Row, Sample, Settings, contest};

const BASELINE: &str = "the index under a global lock";

/// A row for each chosen design, and for each of `more`, which only the default design has.
fn side_by_side<'a>(
    (repeat, designs): (usize, &[Design]),
    row: impl Fn(&[Sample]) -> Row,
    run: &'a impl Fn(Design) -> Result<Sample>,
    more: Option<(&str, Contender<'a>)>,
) -> Result<Vec<Row>> {
    let (suffix, more) = more.filter(|_| designs.contains(&Design::default())).unzip();
    let others = Vec::from_iter(designs.iter().copied().filter(|&design| design != Design::Global));
    let contenders =
        [Design::Global].iter().chain(&others).map(|&design| -> Contender<'a> { Box::new(move || run(design)) });
    let samples = contest(repeat, contenders.chain(more).collect())?;
    let rated = |position: usize| row(&samples[position]).against([(BASELINE, &samples[0])]);
    let position = |design| others.iter().position(|&other| other == design).map_or(0, |position| position + 1);
    let mut rows = Vec::from_iter(designs.iter().map(|&design| rated(position(design)).of(design)));
    rows.extend(suffix.map(|suffix| {
        let row = rated(samples.len() - 1).of(Design::default());
        Row { name: format!("{}/{suffix}", row.name), ..row }
    }));
    Ok(rows)
}

/// `run` gets an empty structure each time.
fn race(
    settings: &Settings,
    name: &str,
    counts: &[usize],
    run: impl Fn(&dyn Structure, usize) -> Result<Sample>,
) -> Result<Vec<Row>> {
    let at = |&threads: &usize| {
        let plain = || run(&Indexed::new(threads, IntervalSkiplist::without_shortcuts), threads);
        side_by_side(
            (settings.repeat, settings.rivals()),
            |samples| Row::new(name, settings.host_kind, threads, RATE, samples),
            &|design| run(&native::index(design, threads), threads),
            Some(("no-shortcuts", Box::new(plain))),
        )
    };
    Ok(counts.iter().map(at).collect::<Result<Vec<_>>>()?.concat())
}

/// Each thread takes steps of two operations among so many extents of its own.
pub(in crate::bench) fn changes(settings: &Settings, name: &str, extents: u64, step: Step) -> Result<Vec<Row>> {
    race(settings, name, &settings.vcpus, |structure, threads| {
        timed(settings, (threads, 2.0), |thread| step(Work::own(structure, thread, extents).populate()))
    })
}

pub(in crate::bench) fn queries(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    race(settings, name, &settings.vcpus, |structure, threads| {
        let work = Work::own(structure, 0, 100_000).populate();
        timed(settings, (threads, 1.0), |thread| Work { thread, ..work }.query())
    })
}

pub(in crate::bench) fn contended(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    race(settings, name, &[2], |structure, _| contended_queries(settings, structure))
}

/// What 10,000 extents take: close together, or one in each 2 MiB.
pub(in crate::bench) fn size(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let with = |(name, pitch): (String, u64)| {
        let size = |design| {
            let index = native::index(design, 1);
            (0..10_000).for_each(|number| index.map(0, number * pitch..number * pitch + 2, Some(0)));
            Ok(Sample::from(index.0.check().map_err(Error::msg)?.size.bytes() as f64 / f64::from(1 << 20)))
        };
        let row = |samples: &[Sample]| Row::new(&name, settings.host_kind, 1, ("MiB", Better::Lower), samples);
        side_by_side((1, settings.rivals()), row, &size, None)
    };
    Ok([with((name.into(), PITCH))?, with((format!("{name}/sparse"), 512))?].concat())
}

/// Where the vCPUs of a traced run work.
#[derive(Clone, Copy)]
pub(in crate::bench) enum Pattern {
    /// Each maps and unmaps in its own section.
    Apart,
    /// All do so in one section.
    Together,
    /// All but one query there, while that one maps and unmaps other pages.
    Readers,
}

pub(in crate::bench) fn lines(settings: &Settings, name: &str, pattern: Pattern) -> Result<Vec<Row>> {
    let at = |vcpus: usize| {
        let run = |design| {
            let index = traced::index(design, vcpus);
            let own = |thread, extents| Work::own(&index, thread, extents).populate();
            // At any count the skiplist goes through an epoch, and at the lower ones Refcache does.
            let steps = (1 << 18) / vcpus.max(16) as u64;
            Ok(if let Pattern::Apart = pattern {
                shared_lines((vcpus, 2.0), steps, |thread| own(thread, 16).map())
            } else {
                let shared = own(0, 1000);
                shared_lines((vcpus, 2.0), steps / 16, |thread| -> Box<dyn FnMut()> {
                    let (work, mut query) = (Work { thread, ..shared }, Work { thread, ..shared }.query());
                    match pattern {
                        Pattern::Readers if thread > 0 => Box::new(move || (0..2).for_each(|_| query())),
                        _ => Box::new(work.map()),
                    }
                })
            })
        };
        // A trace has no noise.
        side_by_side((1, settings.rivals()), |samples| Row::new(name, Kind::Traced, vcpus, LINES, samples), &run, None)
    };
    Ok(TRACED_VCPUS.map(at).into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// The default index through the choice, beside the same one called directly.
pub(in crate::bench) fn choice(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let steps: [(&str, u64, f64, Step); 3] = [
        ("map", 1000, 2.0, |work| Box::new(work.map())),
        ("alloc", 0, 2.0, |work| Box::new(work.alloc())),
        ("query", 1000, 1.0, |work| Box::new(work.query())),
    ];
    let row = |(suffix, extents, operations, step): (&str, u64, f64, Step)| {
        let run = |structure: &dyn Structure| {
            timed(settings, (1, operations), |_| step(Work::own(structure, 0, extents).populate()))
        };
        let chosen = || run(&native::index(Design::default(), 1));
        let direct = || run(&Indexed::new(1, IntervalSkiplist::new));
        let samples = contest(settings.repeat, vec![Box::new(chosen), Box::new(direct)])?;
        let row = Row::new(&format!("{name}/{suffix}"), settings.host_kind, 1, RATE, &samples[0]);
        Ok(row.against([("the skiplist, called directly", &samples[1])]).of(Design::default()))
    };
    steps.into_iter().map(row).collect()
}
