//! Refcache beside a shared atomic, and LDU beside a locked map: timed, and then traced.

use anyhow::Result;

use super::{LINES, Steps, TRACED_VCPUS, native, shared_lines, timed, traced};
use crate::Kind;
use crate::bench::index::RATE;
use crate::bench::{Contender, Row, Settings, contest};

/// Each vCPU's steps between two epochs, or two reads of the map.
const PERIOD: u64 = 4096;

/// What follows the benchmark's name, and the native and the traced steps for so many threads.
type Subject = (&'static str, [fn(usize) -> Steps; 2]);

/// The baseline's own name takes the place of a suffix.
pub(super) fn timed_rows(
    settings: &Settings,
    name: &str,
    subjects: &[(&str, &dyn Fn(usize) -> Steps)],
) -> Result<Vec<Row>> {
    let at = |&threads: &usize| {
        let contenders = subjects
            .iter()
            .map(|(_, steps)| -> Contender<'_> { Box::new(move || timed(settings, (threads, 1.0), steps(threads))) });
        let samples = contest(settings.repeat, contenders.collect())?;
        let row = |((suffix, _), ours): (&(&str, _), &Vec<_>)| {
            Row::new(&format!("{name}{suffix}"), settings.host_kind, threads, RATE, ours)
                .against([(subjects[0].0, &samples[0])])
        };
        Ok(subjects.iter().zip(&samples).skip(1).map(row).collect::<Vec<_>>())
    };
    Ok(settings.vcpus.iter().map(at).collect::<Result<Vec<_>>>()?.concat())
}

/// The first subject is the baseline.
fn rows(settings: &Settings, name: &str, subjects: &[Subject]) -> Result<Vec<Row>> {
    let native = subjects.iter().map(|(suffix, [steps, _])| (*suffix, steps as &dyn Fn(usize) -> Steps));
    let mut rows = timed_rows(settings, name, &Vec::from_iter(native))?;
    for vcpus in TRACED_VCPUS {
        let lines = |(_, [_, steps]): &Subject| vec![shared_lines((vcpus, 1.0), PERIOD, steps(vcpus))];
        let baseline = lines(&subjects[0]);
        rows.extend(subjects[1..].iter().map(|subject| {
            Row::new(&format!("{name}{}", subject.0), Kind::Traced, vcpus, LINES, &lines(subject))
                .against([(subjects[0].0, &baseline)])
        }));
    }
    Ok(rows)
}

/// The same expression on both builds.
macro_rules! both {
    (|$threads:pat_param| $function:ident($($argument:expr),*)) => {
        [|$threads| native::$function($($argument),*), |$threads| traced::$function($($argument),*)]
    };
}

pub(in crate::bench) fn refcache(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    rows(
        settings,
        name,
        &[("a shared atomic", both!(|_| shared_atomic())), ("", both!(|threads| refcache(threads, PERIOD)))],
    )
}

const LOCKED_MAP: &str = "a B-tree under a mutex";

pub(in crate::bench) fn ldu(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let subjects: [Subject; 3] = [
        (LOCKED_MAP, both!(|_| locked_map(PERIOD))),
        ("", both!(|threads| ldu(Some(threads), PERIOD))),
        ("/global-log", both!(|_| ldu(None, PERIOD))),
    ];
    rows(settings, name, &subjects)
}

pub(in crate::bench) fn ldu_read_often(settings: &Settings, name: &str) -> Result<Vec<Row>> {
    let (locked, per_arena) = (|_| native::locked_map(4), |threads| native::ldu(Some(threads), 4));
    timed_rows(settings, name, &[(LOCKED_MAP, &locked), ("", &per_arena), ("/global-log", &|_| native::ldu(None, 4))])
}
