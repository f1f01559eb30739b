//! One figure, with all that is needed to judge it.

use std::collections::BTreeMap;

use guest_mm::index::Design;
use serde::{Deserialize, Serialize};

use super::contest::{Sample, median};
use crate::Kind;

/// Which way a figure improves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Better {
    /// As a rate does.
    Higher,
    /// As a time or a size does.
    Lower,
}

/// A row of the table and of the JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Row {
    /// The benchmark, and after a slash the variant.
    pub name: String,
    /// Where the figure comes from.
    pub kind: Kind,
    /// The median of `samples`.
    pub value: f64,
    /// Of the value and the baseline.
    pub unit: String,
    /// The median of `baseline_samples`.
    pub baseline: Option<f64>,
    /// Above 1 where the value is better than the baseline. Absent without a baseline, or where it would be infinite.
    pub ratio: Option<f64>,
    /// What the baseline is.
    pub baseline_name: Option<String>,
    /// Which way the value improves.
    pub better: Better,
    /// The vCPUs, or the threads that stand for them.
    pub vcpus: usize,
    /// Whether more threads wanted to run than there are cores.
    pub oversubscribed: bool,
    /// The structure that maps guest-physical ranges, if the work has one.
    pub index: Option<Design>,
    /// What the project demands of this row, if anything.
    pub target: Option<String>,
    /// Whether that holds.
    pub met: Option<bool>,
    /// In the order of the runs.
    pub samples: Vec<f64>,
    /// The same.
    pub baseline_samples: Vec<f64>,
    /// The medians of further figures, such as `faults_per_op` and `reclaimer_load`.
    #[serde(flatten)]
    pub details: BTreeMap<String, f64>,
}

fn values(samples: &[Sample]) -> Vec<f64> {
    samples.iter().map(|sample| sample.value).collect()
}

fn details(samples: &[Sample]) -> impl Iterator<Item = (String, f64)> {
    let of_all = |name: &String| median(samples.iter().filter_map(|sample| sample.details.get(name).copied()));
    samples[0].details.keys().map(move |name| (name.clone(), of_all(name)))
}

impl Row {
    /// A row without a baseline, from at least one sample.
    pub fn new(name: &str, kind: Kind, vcpus: usize, (unit, better): (&str, Better), samples: &[Sample]) -> Self {
        Self {
            name: name.into(),
            kind,
            value: median(values(samples)),
            unit: unit.into(),
            baseline: None,
            ratio: None,
            baseline_name: None,
            better,
            vcpus,
            oversubscribed: kind != Kind::Traced && vcpus > crate::cores(),
            index: None,
            target: None,
            met: None,
            samples: values(samples),
            baseline_samples: Vec::new(),
            details: details(samples).collect(),
        }
    }

    /// Takes the best of these baselines, if there are any.
    pub fn against<'a>(mut self, baselines: impl IntoIterator<Item = (&'a str, &'a Vec<Sample>)>) -> Self {
        let ratio =
            |baseline: f64| if self.better == Better::Higher { self.value / baseline } else { baseline / self.value };
        let rated = baselines.into_iter().map(|(name, samples)| (ratio(median(values(samples))), name, samples));
        if let Some((ratio, name, samples)) = rated.min_by(|a, b| a.0.total_cmp(&b.0)) {
            (self.baseline, self.ratio) =
                (Some(median(values(samples))), Some(ratio).filter(|ratio| ratio.is_finite()));
            (self.baseline_name, self.baseline_samples) = (Some(name.into()), values(samples));
            self.details.extend(details(samples).map(|(name, value)| (format!("baseline_{name}"), value)));
        }
        self
    }

    /// Notes its index. Only the default one has targets.
    pub fn of(self, index: Design) -> Self {
        let is_default = index == Design::default();
        Self {
            index: Some(index),
            target: self.target.filter(|_| is_default),
            met: self.met.filter(|_| is_default),
            ..self
        }
    }

    /// Demands a ratio.
    pub fn at_least(self, ratio: f64) -> Self {
        Self { target: Some(format!("≥ {ratio}×")), met: Some(self.ratio.is_some_and(|have| have >= ratio)), ..self }
    }

    /// Demands this value or more.
    pub fn reaching(self, value: f64) -> Self {
        Self { target: Some(format!("≥ {value}")), met: Some(self.value >= value), ..self }
    }

    /// Demands this value or less.
    pub fn at_most(self, value: f64) -> Self {
        Self { target: Some(format!("≤ {value}")), met: Some(self.value <= value), ..self }
    }

    /// Notes that so many threads ran, beside or instead of the vCPUs.
    pub fn with_threads(self, threads: usize) -> Self {
        Self { oversubscribed: threads > crate::cores(), ..self }
    }

    /// The name up to its slash.
    pub fn benchmark(&self) -> &str {
        self.name.split_once('/').map_or(&self.name, |parts| parts.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_baseline_counts_and_a_ratio_above_1_is_a_win() {
        let samples = |values: &[f64]| values.iter().map(|&value| Sample::from(value)).collect::<Vec<_>>();
        let (ours, low, high) = (samples(&[4.0, 100.0, 3.0]), samples(&[2.0]), samples(&[16.0]));
        let row =
            |better| Row::new("x", Kind::Native, 1, ("", better), &ours).against([("low", &low), ("high", &high)]);
        let seen = |row: Row| (row.baseline_name.unwrap(), row.ratio.unwrap(), row.met.unwrap());
        assert_eq!(seen(row(Better::Higher).at_least(0.3)), ("high".into(), 0.25, false));
        assert_eq!(seen(row(Better::Lower).at_most(4.0)), ("low".into(), 0.5, true));
    }
}
