//! The outcome of a run, as text and as JSON.

use std::fmt;
use std::time::Duration;

use guest_mm::index::Design;
use guest_mm::{ByteSize, Gpa};
use serde::{Serialize, Serializer};

use super::{Action, Run};
use crate::Kind;
use crate::program::OrderError;

/// Why a run has failed.
#[derive(Clone, Debug, Serialize)]
pub struct Failure {
    /// What was seen.
    pub cause: String,
    /// The guest-physical address concerned, if there is one.
    #[serde(serialize_with = "in_hex")]
    pub address: Option<Gpa>,
    /// The latest operations on its page.
    pub history: Vec<String>,
}

fn in_hex<S: Serializer>(address: &Option<Gpa>, serializer: S) -> Result<S::Ok, S::Error> {
    address.map(|address| address.to_string()).serialize(serializer)
}

impl Failure {
    /// The history is added when the run ends.
    pub fn new(address: Option<Gpa>, cause: String) -> Self {
        Self { cause, address, history: Vec::new() }
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let address = match error.downcast_ref() {
            Some(&OrderError::Changed { address, .. }) => Some(address),
            Some(OrderError::Refused(_, span, _)) => Some(span.start).filter(|&start| start != 0),
            _ => None,
        };
        Self::new(address.map(Gpa::new), format!("{error:#}"))
    }
}

/// One operation's rate and latencies. For a device these are the times that the monitor took, and for
/// a save or a fork the pauses.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Figures {
    pub name: String,
    pub count: u64,
    pub per_second: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

/// What `bellows stress` prints.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Report {
    pub passed: bool,
    pub guest: &'static str,
    pub index: Design,
    pub kind: Kind,
    pub cpus: usize,
    /// Whether there were more threads than cores, with a pager for each vCPU.
    pub oversubscribed: bool,
    pub seed: u64,
    pub saves: bool,
    pub forks: bool,
    pub limit_mib: Option<u64>,
    pub seconds_asked: f64,
    pub seconds: f64,
    pub operations: Vec<Figures>,
    /// How often the books were found equal to the host's.
    pub audits: u64,
    /// These are as of the last audit.
    pub faults: u64,
    pub delegations: u64,
    pub recalls: u64,
    pub shootdowns_cancelled: u64,
    pub freed_bytes: u64,
    pub evicted_bytes: u64,
    pub refaults: u64,
    pub starved_faults: u64,
    pub failure: Option<Failure>,
}

impl Report {
    pub(super) fn new(
        guest: &'static str,
        run: &Run,
        took: Duration,
        shown: &[Action],
        failure: Option<Failure>,
    ) -> Self {
        let (seconds, (audits, stats)) = (took.as_secs_f64(), run.recorder.audits());
        let figures = |&action: &Action| {
            let all = run.recorder.latencies(action);
            let [p50_us, p99_us, max_us] = [0.5, 0.99, 1.0].map(|part| all.value_at_quantile(part) as f64 / 1e3);
            Figures {
                name: action.to_string(),
                count: all.len(),
                per_second: all.len() as f64 / seconds,
                p50_us,
                p99_us,
                max_us,
            }
        };
        let history = |failure: Failure| Failure {
            history: failure.address.map_or(Vec::new(), |at| run.recorder.history(at)),
            ..failure
        };
        Self {
            passed: failure.is_none(),
            guest,
            index: run.settings.index,
            kind: run.settings.kind,
            cpus: run.settings.cpus,
            oversubscribed: 2 * run.settings.cpus > crate::cores(),
            seed: run.settings.seed,
            saves: run.settings.saves,
            forks: run.settings.forks,
            limit_mib: run.settings.limit.map(ByteSize::mib),
            seconds_asked: run.settings.duration.as_secs_f64(),
            seconds,
            failure: failure.map(history),
            operations: shown.iter().map(figures).collect(),
            audits,
            faults: stats.faults,
            delegations: stats.delegations,
            recalls: stats.recalls,
            shootdowns_cancelled: stats.shootdowns_cancelled,
            freed_bytes: stats.freed.bytes(),
            evicted_bytes: stats.evicted.bytes(),
            refaults: stats.refaults,
            starved_faults: stats.starved_faults,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { guest, index, kind, cpus, seed, seconds, audits, faults, shootdowns_cancelled, .. } = self;
        let crowded = if self.oversubscribed { ", with more threads than cores" } else { "" };
        writeln!(
            f,
            "Guest: {guest}. Index: {index}. vCPUs: {cpus}. Seed: {seed}. Figures: {kind}, over {seconds:.1} s{crowded}.\n"
        )?;
        writeln!(
            f,
            "{:<10}{:>11}{:>12}{:>12}{:>12}{:>12}",
            "operation", "count", "per second", "p50 µs", "p99 µs", "max µs"
        )?;
        for Figures { name, count, per_second, p50_us, p99_us, max_us } in &self.operations {
            writeln!(f, "{name:<10}{count:>11}{per_second:>12.1}{p50_us:>12.1}{p99_us:>12.1}{max_us:>12.1}")?;
        }
        let Some(Failure { cause, address, history }) = &self.failure else {
            let freed = self.freed_bytes >> 20;
            writeln!(f, "\nFaults: {faults}. Discards cancelled: {shootdowns_cancelled}. Freed: {freed} MiB.")?;
            writeln!(f, "Blocks left to the host kernel: {}. Taken back: {}.", self.delegations, self.recalls)?;
            if let Some(limit) = self.limit_mib {
                let (evicted, Self { refaults, starved_faults, .. }) = (self.evicted_bytes >> 20, self);
                writeln!(
                    f,
                    "Evicted: {evicted} MiB. Refaults: {refaults}. Faults that waited for room: {starved_faults}."
                )?;
                writeln!(f, "No count of the host's was over the limit of {limit} MiB.")?;
            }
            if self.saves || self.forks {
                writeln!(f, "Every copy was restored, and had the map and the pages of its moment.")?;
            }
            return write!(
                f,
                "Passed: no page changed, nothing stalled, and {audits} audits at rest agreed with the host."
            );
        };
        writeln!(f, "\nFAILED: {cause}")?;
        if let Some(address) = address {
            let none = if history.is_empty() { " none" } else { "" };
            writeln!(f, "Address: {address}. Recent operations on its page:{none}")?;
            history.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        }
        let (asked, flag) = (self.seconds_asked, |is_on, flag| if is_on { flag } else { "" });
        let limit = self.limit_mib.map(|mib| format!(" --limit {mib}M")).unwrap_or_default();
        let mixed = [flag(self.saves, " --saves"), flag(self.forks, " --forks"), &limit].concat();
        write!(
            f,
            "The same choices again: bellows stress --guest {guest} --index {index} --cpus {cpus} --seconds {asked} --seed {seed}{mixed}"
        )
    }
}
